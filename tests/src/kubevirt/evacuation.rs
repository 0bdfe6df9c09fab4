//! KubeVirt's own evacuation of a marked VMI whose strategy is `LiveMigrate`.

use anyhow::Result;
use serde_json::{Value, json};

use super::{state::Space, vmi::MARK};
use crate::{Object, kind, secs};

/// Only the stand-in sets this on a VMIM, so it also tells admission who is calling.
pub(super) const ANNOTATION: &str = "kubevirt.io/evacuationMigration";

/// As in KubeVirt, each VMI gets its VMIM at once, and they all overtake everybody else's.
pub(super) async fn run(space: &Space, vmi: &Value) -> Result<()> {
    if !vmi
        .text("/spec/evictionStrategy")
        .starts_with("LiveMigrate")
    {
        return Ok(());
    }
    loop {
        let marked = || {
            space
                .vmis
                .latest(vmi)
                .filter(|vmi| !vmi.text(MARK).is_empty())
        };
        let host = space.pool.until(marked).await.text(MARK).to_owned();
        let vmim = json!({
            "metadata": {"generateName": "kubevirt-evacuation-", "annotations": {ANNOTATION: host}},
            "spec": {"vmiName": vmi.name(), "priority": "system-critical"},
        });
        // Admission refuses it while another is in flight.
        if let Ok(vmim) = space
            .pool
            .cluster
            .create(kind::VMIM, &space.namespace, vmim)
            .await
        {
            let ended = || space.vmims.latest(&vmim).filter(|vmim| vmim.finished());
            space.pool.until(ended).await;
        }
        tokio::time::sleep(secs(1)).await;
    }
}
