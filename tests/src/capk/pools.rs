//! Cluster API's controllers of MachineDeployments, MachineSets and KubeadmControlPlanes.
//!
//! A pool counts a Machine until it is gone, so a successor comes only after that. The successor of
//! `NAME` is `NAME-next`, on the second host.

use std::collections::{BTreeSet, VecDeque};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Capk, annotation};
use crate::{
    Object,
    cluster::object::{now, set_condition},
    kind::{self, Kind},
    kubevirt::Vm,
    secs,
};

pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const DELETE_FIRST: &str = "cluster.x-k8s.io/delete-machine";
const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";

/// What stands above the guest's Machines. There is one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Cluster,
    Deployment,
    Set,
    ControlPlane,
}

#[derive(Default)]
pub(super) struct Memory {
    /// The VMs whose Machines have gone and have no successor yet, each with its pool.
    pub gone: VecDeque<(Owner, String)>,
    /// The workers that a rollout has yet to replace.
    outdated: VecDeque<String>,
    /// Successors that have a Machine and no VM yet.
    unprovisioned: Vec<Vm>,
    dead_etcd: BTreeSet<String>,
}

pub(super) fn pool_of(machine: &Value) -> Option<Owner> {
    match machine.text("/metadata/ownerReferences/0/kind") {
        "MachineSet" => Some(Owner::Deployment),
        "KubeadmControlPlane" => Some(Owner::ControlPlane),
        _ => None,
    }
}

pub(super) fn is_detached(machine: &Value) -> bool {
    pool_of(machine).is_none() && annotation(machine, "decant.dev/detached").is_some()
}

pub(super) fn vm_of(machine: &Value) -> &str {
    machine.text("/spec/infrastructureRef/name")
}

impl Capk<'_> {
    /// An owner's kind, in the version of the Machines, and its name.
    pub fn owner(&self, owner: Owner) -> (Kind, &str) {
        let core = self.machine_kind.api_version;
        match owner {
            Owner::Cluster => (kind::of(core, "Cluster", "clusters"), &self.guest.name),
            Owner::Deployment => (
                kind::of(core, "MachineDeployment", "machinedeployments"),
                "workers",
            ),
            Owner::Set => (kind::of(core, "MachineSet", "machinesets"), "workers-1"),
            Owner::ControlPlane => {
                let version = match self.machine_kind == kind::MACHINE {
                    true => "controlplane.cluster.x-k8s.io/v1beta2",
                    false => "controlplane.cluster.x-k8s.io/v1beta1",
                };
                (
                    kind::of(version, "KubeadmControlPlane", "kubeadmcontrolplanes"),
                    "members",
                )
            }
        }
    }

    async fn get_owner(&self, owner: Owner) -> Result<Value> {
        let (kind, name) = self.owner(owner);
        self.pool.infra.get(kind, &self.pool.namespace, name).await
    }

    /// Merges a patch into an owner, as a person would.
    pub async fn edit_owner(&self, owner: Owner, patch: Value) -> Result<()> {
        let (kind, name) = self.owner(owner);
        self.pool
            .infra
            .patch(kind, &self.pool.namespace, name, patch)
            .await
            .map(drop)
    }

    pub async fn set_paused(&self, owner: Owner, paused: bool) -> Result<()> {
        let patch = match owner {
            Owner::Cluster => json!({"spec": {"paused": paused}}),
            _ => json!({"metadata": {"annotations": {PAUSED: paused.then_some("")}}}),
        };
        self.edit_owner(owner, patch).await
    }

    pub(super) async fn is_paused(&self, owner: Owner) -> Result<bool> {
        let (cluster, object) = (
            self.get_owner(Owner::Cluster).await?,
            self.get_owner(owner).await?,
        );
        Ok(cluster["spec"]["paused"] == true || annotation(&object, PAUSED).is_some())
    }

    /// Changes how many Machines a pool asks for.
    pub async fn scale_by(&self, pool: Owner, change: i64) -> Result<()> {
        let replicas = self.get_owner(pool).await?["spec"]["replicas"].as_i64();
        let spec = json!({"spec": {"replicas": replicas.unwrap_or_default() + change}});
        self.edit_owner(pool, spec).await
    }

    /// Replaces these workers in this order, each after its successor is Ready. The real Cluster API
    /// replaces all, in an order of its own.
    pub fn roll_out(&self, vms: &[&str]) {
        if self.pool.infra.upstream.is_some() {
            self.change_real_template();
        }
        self.memory().outdated = vms.iter().map(|vm| (*vm).to_owned()).collect();
    }

    /// While it stalls, a new Machine gets no VM, as under a quota.
    pub fn stall_provisioning(&self, stalls: bool) {
        self.provisioning.lock().unwrap().stalls = stalls;
    }

    /// Stops or starts a member's etcd. Its Node stays Ready.
    pub fn set_etcd(&self, vm: &str, runs: bool) {
        let dead = &mut self.memory().dead_etcd;
        if runs {
            dead.remove(vm);
        } else {
            dead.insert(vm.to_owned());
        }
    }

    pub(super) async fn create_owners(&self) -> Result<()> {
        let create = async |owner, mut object: Value| {
            let (kind, name) = self.owner(owner);
            object["metadata"]["name"] = name.into();
            self.pool
                .infra
                .ensure(kind, &self.pool.namespace, object)
                .await
        };
        let cluster = &self.guest.name;
        create(Owner::Cluster, json!({"spec": {}})).await?;
        let spec = json!({"clusterName": cluster, "replicas": 0});
        create(Owner::Deployment, json!({"spec": spec})).await?;
        let metadata = json!({"labels": {DEPLOYMENT_NAME: "workers"}});
        create(Owner::Set, json!({"metadata": metadata, "spec": spec})).await?;
        let metadata = self.owned_by(Owner::Cluster).await?;
        create(
            Owner::ControlPlane,
            json!({"metadata": metadata, "spec": {"replicas": 0}}),
        )
        .await
    }

    pub(super) async fn owned_by(&self, owner: Owner) -> Result<Value> {
        let owner = self.get_owner(owner).await?;
        Ok(json!({"ownerReferences": [{
            "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(), "controller": true,
        }]}))
    }

    /// The labels and the owner of a pool's Machines.
    pub(super) async fn metadata_in(&self, pool: Owner) -> Result<Value> {
        let (labels, owner) = match pool {
            Owner::ControlPlane => (json!({"cluster.x-k8s.io/control-plane": ""}), pool),
            _ => (json!({DEPLOYMENT_NAME: "workers"}), Owner::Set),
        };
        let mut metadata = self.owned_by(owner).await?;
        metadata["labels"] = labels;
        Ok(metadata)
    }

    pub(super) async fn reconcile_pools(&self) -> Result<()> {
        let all = self
            .pool
            .infra
            .list(self.machine_kind, &self.pool.namespace)
            .await?;
        // The set replaces Machines even while its deployment is paused, which only stops a rollout.
        for (pool, replaces) in [
            (Owner::Deployment, Owner::Set),
            (Owner::ControlPlane, Owner::ControlPlane),
        ] {
            let machines: Vec<_> = all.iter().filter(|it| pool_of(it) == Some(pool)).collect();
            let unused = machines.is_empty()
                && self.memory().gone.is_empty()
                && !all.iter().any(is_detached);
            if unused || self.is_paused(replaces).await? {
                continue;
            }
            let outdated = self.memory().outdated.front().cloned();
            match outdated {
                Some(vm) if pool == Owner::Deployment => self.surge(&vm, &machines).await?,
                _ => self.scale(pool, &machines, &all).await?,
            }
            if pool == Owner::ControlPlane {
                for machine in machines {
                    self.report_etcd(machine).await?;
                }
            }
        }
        let due = {
            let mut memory = self.memory();
            if self.provisioning.lock().unwrap().stalls {
                vec![]
            } else {
                std::mem::take(&mut memory.unprovisioned)
            }
        };
        self.pool.add_vms(due).await.map(drop)
    }

    async fn scale(&self, pool: Owner, machines: &[&Value], all: &[Value]) -> Result<()> {
        let replicas = self.get_owner(pool).await?["spec"]["replicas"].as_u64();
        let replicas = usize::try_from(replicas.context("no replicas")?)?;
        if machines.len() < replicas {
            let mut gone = {
                let gone = &mut self.memory().gone;
                gone.iter()
                    .position(|(of, _)| *of == pool)
                    .and_then(|at| gone.remove(at))
            };
            // A Machine that has lost its labels and its owner no longer counts either.
            let has_successor = |vm: &str| all.iter().any(|it| vm_of(it) == format!("{vm}-next"));
            let mut detached = all.iter().filter(|it| {
                pool == Owner::Deployment && is_detached(it) && !has_successor(vm_of(it))
            });
            gone = gone.or_else(|| Some((pool, vm_of(detached.next()?).to_owned())));
            if let Some((_, vm)) = gone {
                self.succeed(pool, &vm).await?;
            }
        } else if machines.len() > replicas {
            let first = |it: &&&Value| {
                let created = it.time("/metadata/creationTimestamp").ok();
                (
                    it.terminating(),
                    annotation(it, DELETE_FIRST).is_some(),
                    created,
                )
            };
            let victim = machines.iter().max_by_key(first).context("no Machine")?;
            self.pool.infra.remove(self.machine_kind, victim).await?;
        }
        Ok(())
    }

    /// One step of replacing `vm` in a rollout.
    async fn surge(&self, vm: &str, machines: &[&Value]) -> Result<()> {
        let successor = format!("{vm}-next");
        let find = |vm: &str| machines.iter().find(|it| vm_of(it) == vm);
        if self.is_paused(Owner::Deployment).await? {
            return Ok(());
        }
        match (find(vm), find(&successor)) {
            (_, None) => self.succeed(Owner::Deployment, vm).await?,
            (Some(old), Some(_)) if self.is_ready(&successor).await? => {
                self.pool.infra.remove(self.machine_kind, old).await?;
            }
            (Some(_), Some(_)) => {}
            (None, Some(_)) => {
                let mut memory = self.memory();
                memory.outdated.pop_front();
                memory.gone.retain(|(_, gone)| gone != vm);
            }
        }
        Ok(())
    }

    async fn succeed(&self, pool: Owner, vm: &str) -> Result<()> {
        let _succeeding = self.succeeding.lock().await;
        // Creation times are whole seconds, and no real Machine is replaced in its first.
        tokio::time::sleep(secs(1)).await;
        let vm = self
            .add_machine(pool, Vm::new(&format!("{vm}-next")).on(1))
            .await?;
        self.memory().unprovisioned.push(vm);
        Ok(())
    }

    async fn is_ready(&self, node: &str) -> Result<bool> {
        let node = self.guest.find(kind::NODE, "", node).await?;
        Ok(node.is_some_and(|node| node.is("Ready")))
    }

    /// As in Cluster API v1.10, where a member that is not running still counts as healthy, and only
    /// its pod does not.
    pub(super) async fn report_etcd(&self, machine: &Value) -> Result<()> {
        let vm = vm_of(machine);
        let joined = !machine.terminating() && self.guest.find(kind::NODE, "", vm).await?.is_some();
        let runs = self.is_ready(vm).await? && !self.memory().dead_etcd.contains(vm);
        let mut wanted = machine.clone();
        for (name, holds) in [("EtcdMemberHealthy", joined), ("EtcdPodHealthy", runs)] {
            if machine.condition(name).is_none() || machine.is(name) != holds {
                let status = if holds { "True" } else { "False" };
                let condition = json!({"status": status, "reason": "Observed", "message": "", "lastTransitionTime": now()});
                set_condition(&mut wanted, name, Some(condition));
            }
        }
        if wanted != *machine {
            let (path, patch) = (
                format!("{}/status", machine.name()),
                json!({"status": wanted["status"]}),
            );
            self.pool
                .infra
                .patch(self.machine_kind, machine.namespace(), &path, patch)
                .await?;
        }
        Ok(())
    }
}
