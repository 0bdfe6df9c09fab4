//! What the core knows of Cluster API, and what it asks of it. Only CAPK's VMs have a Machine.

use std::sync::Arc;

use jiff::Timestamp;

use crate::GuestId;

/// A Machine goes by the name of its KubevirtMachine, which is what the VM's labels hold.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MachineId {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

/// A KubevirtMachine together with the Machine that owns it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// The Machine's UID.
    pub uid: String,
    /// Its Cluster.
    pub guest: GuestId,
    /// Names what will make a new Machine if this one is deleted: the MachineDeployment, else the
    /// MachineSet or control plane. `None` if nothing will.
    pub pool: Option<String>,
    /// It, its pool or its Cluster is paused, so that nothing is replaced for now.
    pub paused: bool,
    pub control_plane: bool,
    /// A KubeadmControlPlane owns it.
    pub kubeadm: bool,
    /// Whether its etcd member works, where its control plane reports that.
    pub etcd_healthy: Option<bool>,
    /// Cluster API will neither drain its node nor wait for its volumes.
    pub skips_drain: bool,
    /// Other people's pre-drain and pre-terminate hooks, which hold its deletion up.
    pub hooks: Vec<String>,
    /// It is a MachineDeployment's, which makes another at once when one is detached from it.
    pub detachable: bool,
    /// Present while it has our annotation that says how to put it back into its pool.
    pub detachment: Option<Detachment>,
    /// It is marked as the one that its MachineSet is to remove first.
    pub surplus: bool,
    /// The Machine's creation time. It is compared only with that of other Machines.
    pub created: Timestamp,
    pub deleting: bool,
    /// It has had no Node yet.
    pub joining: bool,
    /// What Cluster API says of why it is not Ready, or is not gone.
    pub trouble: Option<String>,
    pub remediation: Remediation,
    pub fence: Fence,
    /// Present while the KubevirtMachine has any of CAPK's eviction annotations.
    pub eviction: Option<CapkEviction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detachment {
    /// False if its MachineSet has put the labels or the owner back, which it does from a stale cache.
    pub complete: bool,
    /// The creation time of the pool's newest Machine before it was detached.
    pub newer_than: Timestamp,
}

/// Whether a MachineHealthCheck may replace the Machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Remediation {
    #[default]
    Allowed,
    /// It has `skip-remediation` together with our ownership mark.
    SkippedByUs,
    SkippedByOthers,
    /// It has only some of our annotations.
    Incomplete,
}

impl Remediation {
    pub(crate) fn is_possible(self) -> bool {
        matches!(self, Self::Allowed | Self::Incomplete)
    }
}

/// Whether CAPK is kept from evicting the Machine's VM itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fence {
    /// Not probed yet. A probe that merely fails to get an answer keeps the earlier value.
    #[default]
    Unknown,
    InForce,
    Absent,
}

/// CAPK's annotations, as written. The core reads them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CapkEviction {
    /// `vmi-deletion-grace-time`.
    pub deadline: Option<String>,
    /// `migration-submitted`.
    pub submitted: Option<String>,
    /// `node-cordoned` is present.
    pub cordoned: bool,
}

/// A change that a Machine still needs. It is retried until it is withdrawn, which happens as soon
/// as the observed Machine shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineCommand {
    /// Set `skip-remediation` and our ownership mark in one write, unless it is there already.
    SkipRemediation,
    /// Remove both, if our mark is there.
    AllowRemediation,
    /// Remove CAPK's eviction annotations from the KubevirtMachine.
    ClearEviction,
    /// Take it out of its MachineDeployment, and note on it how to put it back.
    Detach { uid: String, newer_than: Timestamp },
    /// Put it back. Its set then has one too many, and is to remove the Machine named here.
    Reattach { surplus: Option<Arc<str>> },
    /// Delete the Machine under this UID precondition, and have Cluster API skip its own drain.
    Delete { uid: String },
}
