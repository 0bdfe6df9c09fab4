//! A stand-in for the DaemonSet of `deploy/examples/`, which reboots a host that Decant calls empty.

use std::{sync::Mutex, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;

use super::Pool;
use crate::{Object, kind};

const LOOK_EVERY: Duration = Duration::from_millis(200);

fn is_due(node: &Value) -> bool {
    let metadata = &node["metadata"];
    metadata["labels"]["decant.dev/maintenance"] == "empty"
        && metadata["annotations"]["decant.dev/maintenance-boot-id"]
            == node.text("/status/nodeInfo/bootID")
}

impl Pool {
    /// Reboots each host that is due, while `work` runs. Returns the hosts in the order of their
    /// reboots, and fails if a VM was on one.
    pub async fn rebooting(
        &self,
        takes: Duration,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Vec<String>> {
        let rebooted = Mutex::new(Vec::new());
        let patch = async |host: usize| -> Result<()> {
            let name = &self.hosts[host];
            loop {
                if is_due(&self.infra.get(kind::NODE, "", name).await?) {
                    let vms = self.vmis_on(std::slice::from_ref(name));
                    ensure!(vms == 0, "{name} is called empty, and has {vms} VMIs");
                    rebooted.lock().unwrap().push(name.clone());
                    self.take_down(host).await?;
                    tokio::time::sleep(takes).await;
                    self.bring_back(host).await?;
                }
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        tokio::select! {
            failed = try_join_all((0..self.hosts.len()).map(patch)) => drop(failed?),
            done = work => done?,
        }
        Ok(rebooted.into_inner().unwrap())
    }
}
