//! Cluster API's controllers of Machines and MachineHealthChecks.

use anyhow::Result;
use serde_json::Value;

use super::{
    Capk, Owner, SKIP_REMEDIATION, annotation,
    pools::{PAUSED, pool_of, vm_of},
    release,
};
use crate::{Object, kind};

pub const SKIP_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
const OWNERS: &str = "/metadata/ownerReferences";
const SKIP_DETACH: &str = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";

impl Capk<'_> {
    pub(super) async fn reconcile_machines(&self) -> Result<()> {
        let (infra, namespace) = (&self.pool.infra, &self.pool.namespace);
        if self.is_paused(Owner::Cluster).await? {
            return Ok(());
        }
        for machine in infra.list(self.machine_kind, namespace).await? {
            let name = vm_of(&machine);
            if machine.items(OWNERS).is_empty() {
                self.give_to_cluster(&machine).await?;
            }
            match infra.find(kind::KUBEVIRT_MACHINE, namespace, name).await? {
                _ if annotation(&machine, PAUSED).is_some() => {}
                None if machine.terminating() => {
                    self.guest.delete(kind::NODE, "", name).await?;
                    release(infra, self.machine_kind, &machine).await?;
                    self.memory()
                        .gone
                        .extend(pool_of(&machine).map(|pool| (pool, name.into())));
                }
                Some(own) if machine.terminating() && self.may_go(&machine).await? => {
                    infra.remove(kind::KUBEVIRT_MACHINE, &own).await?;
                }
                Some(own)
                    if !machine.terminating()
                        && self.health_check
                        && self.is_unhealthy(&machine, &own).await? =>
                {
                    self.remediated.lock().unwrap().push(name.into());
                    infra.remove(self.machine_kind, &machine).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The Cluster owns a Machine that nothing else does, but is not its controller.
    async fn give_to_cluster(&self, machine: &Value) -> Result<()> {
        let mut owners = self.owned_by(Owner::Cluster).await?["ownerReferences"].take();
        owners[0]["controller"] = false.into();
        let adopt = |machine: &mut Value| {
            if machine.items(OWNERS).is_empty() {
                machine["metadata"]["ownerReferences"] = owners.clone();
            }
        };
        self.pool
            .infra
            .update(
                self.machine_kind,
                machine.namespace(),
                machine.name(),
                adopt,
            )
            .await
    }

    /// One round of what comes before a deleted Machine's VM goes: hooks, a drain within the PDBs,
    /// and the wait for volumes. None of them has a limit.
    async fn may_go(&self, machine: &Value) -> Result<bool> {
        let annotations = machine["metadata"]["annotations"].as_object();
        if annotations.is_some_and(|all| all.keys().any(|key| key.contains(".delete.hook."))) {
            return Ok(false);
        }
        let Some(node) = self.guest.find(kind::NODE, "", vm_of(machine)).await? else {
            return Ok(true);
        };
        let drained =
            annotation(machine, SKIP_DRAIN).is_some() || self.evict_pods(node.name()).await?;
        let detached = annotation(machine, SKIP_DETACH).is_some()
            || node.items("/status/volumesAttached").is_empty();
        Ok(drained && detached)
    }

    /// As in Cluster API v1.10, where a failure counts at once.
    async fn is_unhealthy(&self, machine: &Value, own: &Value) -> Result<bool> {
        let node = self.guest.find(kind::NODE, "", own.name()).await?;
        let failed = !own.text("/status/failureMessage").is_empty();
        // The node may have gone down after the Machines were listed.
        let machine = self
            .pool
            .infra
            .get(self.machine_kind, machine.namespace(), machine.name())
            .await?;
        Ok(annotation(&machine, SKIP_REMEDIATION).is_none()
            && (failed || node.is_some_and(|node| !node.is("Ready"))))
    }
}
