//! A ReadWriteOnce volume that kubevirt-csi has plugged into a VMI for a pod of the guest. It keeps
//! the VMI from migrating until the node has been drained.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::state::Space;
use crate::{
    Object,
    cluster::object::{push, set_condition},
    kind,
};

const CLAIM: &str = "pvc-of-a-pod";
const POLL: Duration = Duration::from_millis(100);

pub(super) fn plug(vmi: &mut Value) {
    let volume = json!({"name": CLAIM, "dataVolume": {"name": CLAIM, "hotpluggable": true}});
    push(&mut vmi["spec"]["volumes"], volume);
    let refusal = json!({
        "status": "False", "reason": "DisksNotLiveMigratable",
        "message": format!("cannot migrate VMI: PVC {CLAIM} is not shared"),
    });
    set_condition(vmi, "LiveMigratable", Some(refusal));
}

/// The volume goes a while after the node's last pod, and the condition follows a while later.
pub(super) async fn unplug_once_drained(space: &Space, vmi: &Value) -> Result<()> {
    let knobs = |vm: &super::Vm| {
        (
            vm.unplugs_after,
            vm.guest.clone(),
            vm.node.name().to_owned(),
        )
    };
    let (Some(lag), Some(guest), node) = space.pool.knobs(vmi.name(), knobs) else {
        return Ok(());
    };
    while !guest.is_cordoned(&node).await.unwrap_or(false)
        || !guest.pods_on(&node).await?.is_empty()
    {
        tokio::time::sleep(POLL).await;
    }
    tokio::time::sleep(lag).await;
    let unplug = |vmi: &mut Value| {
        if let Some(volumes) = vmi["spec"]["volumes"].as_array_mut() {
            volumes.retain(|volume| volume["name"] != CLAIM);
        }
    };
    space.edit(kind::VMI, vmi, unplug).await?;
    space.pool.note(vmi, "its volume is unplugged");
    tokio::time::sleep(lag).await;
    let migratable =
        |vmi: &mut Value| set_condition(vmi, "LiveMigratable", Some(json!({"status": "True"})));
    space.edit(kind::VMI, vmi, migratable).await
}
