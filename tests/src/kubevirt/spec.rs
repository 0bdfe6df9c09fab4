//! What a test says about a VM: how it is defined, how it boots and how it migrates.

use std::time::Duration;

use serde_json::{Value, json};

use super::POOL;
use crate::{Cluster, Guest, cluster::object::merge};

/// How migrations of a VM go. A change through [`super::Pool::change`] also applies to one that is
/// under way, so a test can hold a migration and release it at the moment it wants.
#[derive(Clone, Copy, Debug)]
pub struct Migration {
    /// How long the VMIM stays Pending before it asks for a slot. `None` is for ever.
    pub starts_after: Option<Duration>,
    /// How long it stays Running. `None` is for ever.
    pub takes: Option<Duration>,
    pub fails: bool,
    /// So many of the VM's first migrations fail.
    pub fails_first: usize,
    /// It stays Pending with this condition, and takes no slot.
    pub held_up_by: Option<&'static str>,
    /// It runs in post-copy: it cannot be aborted, and a failure destroys the VMI.
    pub post_copy: bool,
    /// It carries on when its VMIM is deleted.
    pub ignores_abort: bool,
    /// It stays in PreparingTarget, where deleting the VMIM has no effect yet.
    pub stuck_preparing: bool,
    /// Its target pod gets a host and never runs, so it stays in Scheduling.
    pub target_never_runs: bool,
}

impl Migration {
    pub const QUICK: Self = Self {
        starts_after: Some(Duration::ZERO),
        takes: Some(Duration::from_millis(200)),
        fails: false,
        fails_first: 0,
        held_up_by: None,
        post_copy: false,
        ignores_abort: false,
        stuck_preparing: false,
        target_never_runs: false,
    };
    pub const FAILS: Self = Self {
        fails: true,
        ..Self::QUICK
    };
    pub const FAILS_ONCE: Self = Self {
        fails_first: 1,
        ..Self::QUICK
    };
    pub const OVER_QUOTA: Self = Self {
        held_up_by: Some("migrationRejectedByResourceQuota"),
        ..Self::QUICK
    };
    pub const HANGS: Self = Self {
        takes: None,
        ..Self::QUICK
    };
    pub const NEVER_STARTS: Self = Self {
        starts_after: None,
        ..Self::QUICK
    };

    pub const fn taking(time: Duration) -> Self {
        Self {
            takes: Some(time),
            ..Self::QUICK
        }
    }
}

/// How a VM's node comes back after a restart. Its first boot is always at once.
#[derive(Clone, Copy, Debug)]
pub struct Boot {
    /// From the VMI running to the node being Ready. `None` is never. It may be changed meanwhile.
    pub takes: Option<Duration>,
    pub while_down: WhileDown,
}

impl Boot {
    pub const QUICK: Self = Self::taking(Duration::from_millis(200));
    pub const NEVER: Self = Self {
        takes: None,
        ..Self::QUICK
    };

    pub const fn taking(time: Duration) -> Self {
        Self {
            takes: Some(time),
            while_down: WhileDown::NotReady,
        }
    }
}

/// What becomes of the Node object while its VM is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhileDown {
    NotReady,
    /// It still shows the old boot as Ready, as it does for most of a minute in a real cluster.
    Unnoticed,
    /// The cloud provider deletes it. It registers again with a new UID, and no cordon.
    Deleted,
}

/// A VM for [`super::Pool::add_vm`]. By default it is `External`, migratable, runs `Always`, starts
/// on the pool's first host and belongs to no guest.
#[derive(Clone)]
pub struct Vm {
    pub name: String,
    /// `None` is the pool's own.
    pub namespace: Option<String>,
    /// Which of the pool's hosts its first VMI runs on. The scheduler places later ones.
    pub host: usize,
    pub migratable: bool,
    pub migration: Migration,
    pub boot: Boot,
    /// How long it takes to shut down. `None` is for ever. It may be changed meanwhile.
    pub shutdown: Option<Duration>,
    /// It does not shut down by itself, so its VMI ends Failed.
    pub is_killed: bool,
    /// A VMI with no VirtualMachine.
    pub standalone: bool,
    /// Its first VMI has a hotplugged volume, which goes this long after its node is drained.
    pub(super) unplugs_after: Option<Duration>,
    pub(super) definition: Value,
    pub(super) node: Value,
    pub(super) guest: Option<Cluster>,
}

impl Vm {
    pub fn new(name: &str) -> Self {
        let spec = json!({
            "evictionStrategy": "External",
            "domain": {"devices": {}, "memory": {"guest": "1Gi"}},
        });
        Self {
            name: name.into(),
            namespace: None,
            host: 0,
            migratable: true,
            migration: Migration::QUICK,
            boot: Boot::QUICK,
            shutdown: Some(Duration::ZERO),
            is_killed: false,
            standalone: false,
            unplugs_after: None,
            definition: json!({
                "metadata": {"name": name},
                "spec": {"runStrategy": "Always", "template": {"metadata": {}, "spec": spec}},
            }),
            node: json!({"metadata": {"name": name}, "spec": {"providerID": format!("kubevirt://{name}")}}),
            guest: None,
        }
    }

    /// Labels it as `guest`'s, and makes it a node there.
    pub fn of(self, guest: &Guest) -> Self {
        self.labelled(&guest.name).joining(guest)
    }

    /// Sets the label `decant.dev/guest`, and nothing else.
    pub fn labelled(self, guest: &str) -> Self {
        self.with_vmi(json!({"metadata": {"labels": {"decant.dev/guest": guest}}}))
    }

    /// Makes it a node of a cluster, and nothing else.
    pub fn joining(self, cluster: &Cluster) -> Self {
        Self {
            guest: Some(cluster.weak()),
            ..self
        }
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self
        }
    }

    pub fn on(self, host: usize) -> Self {
        Self { host, ..self }
    }

    pub fn not_migratable(self) -> Self {
        Self {
            migratable: false,
            ..self
        }
    }

    /// It cannot migrate until its node has been drained for `lag`, and says so only after twice that.
    pub fn with_hotplugged_volume(self, lag: Duration) -> Self {
        Self {
            unplugs_after: Some(lag),
            ..self
        }
    }

    pub fn evacuated_by_kubevirt(self) -> Self {
        self.with_vmi(json!({"spec": {"evictionStrategy": "LiveMigrate"}}))
    }

    /// Its pods request as much.
    pub fn memory(self, size: &str) -> Self {
        self.with_vmi(json!({"spec": {"domain": {"memory": {"guest": size}}}}))
    }

    pub fn migration(self, migration: Migration) -> Self {
        Self { migration, ..self }
    }

    pub fn boot(self, boot: Boot) -> Self {
        Self { boot, ..self }
    }

    pub fn standalone(self) -> Self {
        Self {
            standalone: true,
            ..self
        }
    }

    pub fn run_strategy(self, strategy: &str) -> Self {
        self.with_vm(json!({"spec": {"runStrategy": strategy}}))
    }

    /// Gives both the VMI and the Node the control-plane role.
    pub fn control_plane(self) -> Self {
        self.with_vmi(json!({"metadata": {"labels": {"cluster.x-k8s.io/role": "control-plane"}}}))
            .with_node(
                json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}),
            )
    }

    /// Merges a patch into the VirtualMachine.
    pub fn with_vm(mut self, patch: Value) -> Self {
        merge(&mut self.definition, &patch);
        self
    }

    /// Merges a patch into the template of its VMIs.
    pub fn with_vmi(self, patch: Value) -> Self {
        self.with_vm(json!({"spec": {"template": patch}}))
    }

    /// Merges a patch into the Node that it registers.
    pub fn with_node(mut self, patch: Value) -> Self {
        merge(&mut self.node, &patch);
        self
    }

    pub(super) fn in_pool(self, pool: &str) -> Self {
        self.with_vmi(json!({"spec": {"nodeSelector": {POOL: pool}}}))
    }
}
