//! Stand-ins for Cluster API Provider KubeVirt (CAPK) and for Cluster API, written from their source.
//!
//! CAPK makes its writes in its order under its ServiceAccount, so the fence meets what it would
//! meet. A test runs one [`Capk::reconcile`] at a time, or both stand-ins [`Capk::beside`] its body.
//!
//! Under `make conformance` the real ones run instead, all the time, and only workers can be added.

mod cluster_api;
mod pools;
mod provider;
mod upstream;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
pub use cluster_api::SKIP_DRAIN;
pub use pools::{DELETE_FIRST, Owner};
pub use provider::{CORDONED, DEADLINE, FINISHED, Release, SUBMITTED};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{
    Cluster, Guest, Object,
    cluster::unique,
    eventually,
    harness::render,
    kind::{self, Kind},
    kubevirt::{Infra, Pool, Vm},
};

pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
const MACHINE_FINALIZER: &str = "machine.cluster.x-k8s.io";
const CAPK_FINALIZER: &str = "kubevirtmachine.infrastructure.cluster.x-k8s.io";
/// Stands for CAPK's resync, which takes up to a minute.
const RESYNC: Duration = Duration::from_millis(250);

/// An infra cluster that has the chart's fence, shared by the tests that need one. It is not
/// [`Infra::shared`], because every decider probes every fenced namespace of its cluster.
pub async fn fenced_infra() -> Result<Infra> {
    static SHARED: OnceCell<Infra> = OnceCell::const_new();
    let start = async || {
        let infra = Infra::start().await?;
        install_fence(&infra).await.map(|()| infra)
    };
    SHARED.get_or_try_init(start).await.cloned()
}

/// Applies the fence of the chart's default values.
pub async fn install_fence(cluster: &Cluster) -> Result<()> {
    let mut objects = render("decant", "decant-system", "").await?;
    objects.retain(|object| {
        object
            .text("/kind")
            .starts_with("ValidatingAdmissionPolicy")
    });
    cluster
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
        .await
}

/// The value of an annotation.
pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// CAPK and Cluster API for one guest, in a pool's own namespace.
pub struct Capk<'a> {
    pub release: Release,
    /// The version of Machines that Cluster API writes.
    pub machine_kind: Kind,
    /// Whether a MachineHealthCheck replaces a Machine as soon as its node is not Ready.
    pub health_check: bool,
    /// The infra cluster, as CAPK's ServiceAccount.
    pub account: Cluster,
    pool: &'a Pool,
    guest: &'a Guest,
    remediated: Mutex<Vec<String>>,
    memory: Mutex<pools::Memory>,
    provisioning: Arc<Mutex<upstream::Provisioning>>,
    /// Held while a successor is made, since nothing would finish one that was dropped half way.
    succeeding: tokio::sync::Mutex<()>,
}

impl<'a> Capk<'a> {
    pub async fn new(pool: &'a Pool, guest: &'a Guest, release: Release) -> Result<Self> {
        Self::with_account(pool, guest, release, "capk-manager").await
    }

    /// Its calls show in `pool.infra.requests(&pool.namespace)`.
    pub async fn with_account(
        pool: &'a Pool,
        guest: &'a Guest,
        release: Release,
        account: &str,
    ) -> Result<Self> {
        let kubeconfig = pool
            .infra
            .audited_kubeconfig(&pool.namespace, account)
            .await?;
        let mut capk = Self {
            release,
            machine_kind: kind::MACHINE,
            health_check: false,
            pool,
            guest,
            account: pool.infra.using(&kubeconfig).await?,
            remediated: Mutex::default(),
            memory: Mutex::default(),
            provisioning: Arc::default(),
            succeeding: <_>::default(),
        };
        if let Some(real) = &pool.infra.upstream {
            real.ensure_cluster_api(&pool.infra).await?;
            capk.machine_kind = upstream::MACHINE;
            capk.create_real_cluster().await?;
        }
        Ok(capk)
    }

    fn memory(&self) -> MutexGuard<'_, pools::Memory> {
        self.memory.lock().unwrap()
    }

    /// Gives the namespace the label `decant.dev/managed=true`, or takes it away.
    pub async fn set_managed(&self, managed: bool) -> Result<()> {
        let labels =
            json!({"metadata": {"labels": {"decant.dev/managed": managed.then_some("true")}}});
        self.pool
            .infra
            .patch(kind::NAMESPACE, "", &self.pool.namespace, labels)
            .await
            .map(drop)
    }

    /// Labels the namespace as managed, and waits until the fence refuses CAPK there.
    pub async fn fence_off(&self) -> Result<()> {
        self.set_managed(true).await?;
        let (infra, namespace) = (&self.pool.infra, &self.pool.namespace);
        let decoy = json!({"metadata": {"name": "decoy"}});
        infra
            .create(kind::KUBEVIRT_MACHINE, namespace, decoy)
            .await?;
        eventually("the fence refuses CAPK", async || {
            let answer = self.annotate("decoy", DEADLINE, unique("").into()).await;
            ensure!(answer.is_err_and(|error| format!("{error:#}").contains("Decant")));
            Ok(())
        })
        .await?;
        infra
            .delete(kind::KUBEVIRT_MACHINE, namespace, "decoy")
            .await
    }

    /// Makes `vm` a node of the guest: a Machine `m-NAME` of a MachineDeployment, a KubevirtMachine
    /// `NAME`, and the VM with CAPK's labels.
    pub async fn add(&self, vm: Vm) -> Result<()> {
        self.add_to(Owner::Deployment, vm).await
    }

    /// Like [`Self::add`], for a member of a KubeadmControlPlane.
    pub async fn add_member(&self, vm: Vm) -> Result<()> {
        let name = vm.name.clone();
        self.add_to(Owner::ControlPlane, vm).await?;
        self.report_etcd(&self.machine(&name, |_| true).await?)
            .await
    }

    async fn add_to(&self, pool: Owner, vm: Vm) -> Result<()> {
        if self.pool.infra.upstream.is_some() {
            ensure!(
                pool == Owner::Deployment,
                "no real KubeadmControlPlane runs"
            );
            return self.add_real(vm).await;
        }
        self.create_owners().await?;
        self.scale_by(pool, 1).await?;
        let vm = self.add_machine(pool, vm).await?;
        self.pool.add_vm(vm).await.map(drop)
    }

    /// Creates the Machine and the KubevirtMachine, and returns the VM as CAPK would make it.
    async fn add_machine(&self, pool: Owner, vm: Vm) -> Result<Vm> {
        let (infra, namespace, name) = (&self.pool.infra, &self.pool.namespace, vm.name.clone());
        let (group, _) = kind::KUBEVIRT_MACHINE
            .api_version
            .split_once('/')
            .unwrap_or_default();
        let mut reference = json!({"kind": "KubevirtMachine", "name": name});
        match self.machine_kind == kind::MACHINE {
            true => reference["apiGroup"] = group.into(),
            false => reference["apiVersion"] = kind::KUBEVIRT_MACHINE.api_version.into(),
        }
        let owner = |kind, name: &str, uid: &str| {
            let version = self.machine_kind.api_version;
            json!([{"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": true}])
        };
        let mut metadata = self.metadata_in(pool).await?;
        metadata["name"] = format!("m-{name}").into();
        metadata["finalizers"] = json!([MACHINE_FINALIZER]);
        let machine = json!({
            "metadata": metadata,
            "spec": {"clusterName": self.guest.name, "bootstrap": {"dataSecretName": name}, "infrastructureRef": reference},
        });
        let machine = infra.create(self.machine_kind, namespace, machine).await?;
        let metadata = json!({
            "name": name,
            "finalizers": [CAPK_FINALIZER],
            "ownerReferences": owner("Machine", machine.name(), machine.uid()),
        });
        infra
            .create(
                kind::KUBEVIRT_MACHINE,
                namespace,
                json!({"metadata": metadata}),
            )
            .await?;
        let mut labels = json!({"metadata": {"labels": {
            "cluster.x-k8s.io/cluster-name": self.guest.name,
            "cluster.x-k8s.io/role": "worker",
            "capk.cluster.x-k8s.io/kubevirt-machine-name": name,
            "capk.cluster.x-k8s.io/kubevirt-machine-namespace": namespace,
        }}});
        let vm = vm
            .joining(self.guest)
            .with_vm(labels.clone())
            .with_vmi(labels.take());
        Ok(if pool == Owner::ControlPlane {
            vm.control_plane()
        } else {
            vm
        })
    }

    /// The Machine of a VM, once it passes `check`.
    pub async fn machine(&self, vm: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(&format!("the Machine of {vm} gets there"), async || {
            let all = self
                .pool
                .infra
                .list(self.machine_kind, &self.pool.namespace)
                .await?;
            let machine = all.into_iter().find(|it| pools::vm_of(it) == vm);
            let machine = machine.context("there is none")?;
            ensure!(check(&machine), "{machine}");
            Ok(machine)
        })
        .await
    }

    /// Deletes a VM's Machine, as a person would.
    pub async fn delete_machine(&self, vm: &str) -> Result<()> {
        let machine = self.machine(vm, |_| true).await?;
        self.pool.infra.remove(self.machine_kind, &machine).await
    }

    /// The KubevirtMachine of a VM, once it passes `check`.
    pub async fn kubevirt_machine(
        &self,
        vm: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.pool
            .infra
            .wait(kind::KUBEVIRT_MACHINE, &self.pool.namespace, vm, check)
            .await
    }

    /// Merges a patch into the `metadata` of a VM's Machine, as a person would.
    pub async fn edit_machine(&self, vm: &str, metadata: Value) -> Result<()> {
        let (machine, patch) = (
            self.machine(vm, |_| true).await?,
            json!({"metadata": metadata}),
        );
        self.pool
            .infra
            .patch(
                self.machine_kind,
                &self.pool.namespace,
                machine.name(),
                patch,
            )
            .await
            .map(drop)
    }

    /// The Machines that the MachineHealthCheck has deleted.
    pub fn remediated(&self) -> Vec<String> {
        self.remediated.lock().unwrap().clone()
    }

    /// Runs both stand-ins for as long as `work` takes.
    pub async fn beside<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let controllers = async {
            if self.pool.infra.upstream.is_some() {
                return self.follow_real().await;
            }
            loop {
                for machine in self
                    .account
                    .list(kind::KUBEVIRT_MACHINE, &self.pool.namespace)
                    .await?
                {
                    // CAPK logs an error and tries again later.
                    let _ = self.reconcile(machine.name()).await;
                }
                self.reconcile_machines().await?;
                self.reconcile_pools().await?;
                tokio::time::sleep(RESYNC).await;
            }
        };
        let work = async {
            let result = work.await;
            let _at_rest = self.succeeding.lock().await;
            result
        };
        tokio::select! {
            result = work => result,
            failure = controllers => failure,
        }
    }
}

async fn release(cluster: &Cluster, kind: Kind, object: &Value) -> Result<()> {
    let strip = |object: &mut Value| object["metadata"]["finalizers"] = json!([]);
    cluster
        .update(kind, object.namespace(), object.name(), strip)
        .await
}
