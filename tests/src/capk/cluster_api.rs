//! Cluster API's controllers of Machines, MachineSets and MachineHealthChecks.

use anyhow::Result;
use serde_json::Value;

use super::{Capk, SKIP_REMEDIATION, annotation, release};
use crate::{Object, kind, kubevirt::Vm, secs};

impl Capk<'_> {
    pub(super) async fn reconcile_machines(&self) -> Result<()> {
        let (infra, namespace) = (&self.pool.infra, &self.pool.namespace);
        for machine in infra.list(self.machine_kind, namespace).await? {
            let name = machine.text("/spec/infrastructureRef/name");
            let Some(own) = infra.find(kind::KUBEVIRT_MACHINE, namespace, name).await? else {
                if machine.terminating() {
                    self.guest.delete(kind::NODE, "", name).await?;
                    release(infra, self.machine_kind, &machine).await?;
                    self.succeed(name).await?;
                }
                continue;
            };
            if machine.terminating() {
                infra
                    .delete(kind::KUBEVIRT_MACHINE, namespace, name)
                    .await?;
            } else if self.health_check && self.is_unhealthy(&machine, &own).await? {
                self.remediated.lock().unwrap().push(name.into());
                infra
                    .delete(self.machine_kind, namespace, machine.name())
                    .await?;
            }
        }
        Ok(())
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

    /// Makes the Machine `NAME-next` on the pool's second host.
    async fn succeed(&self, name: &str) -> Result<()> {
        // Creation times are whole seconds, and no real Machine is replaced in its first.
        tokio::time::sleep(secs(1)).await;
        self.add(Vm::new(&format!("{name}-next")).on(1)).await
    }
}
