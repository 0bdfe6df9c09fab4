//! What several subjects' scenarios share.

use std::time::Duration;

use anyhow::Result;
use decant_tests::{
    Object, Scenario,
    kubevirt::{Boot, Migration, Vm},
};
use jiff::Timestamp;
use serde_json::Value;

pub const NONE: [&str; 0] = [];

pub fn cause(evacuation: &Value) -> &str {
    evacuation.text("/status/fallback/cause")
}

pub fn deadline(evacuation: &Value) -> Result<Timestamp> {
    evacuation.time("/status/deadline")
}

/// The length of the present phase's window, to the second.
pub fn window(evacuation: &Value) -> Result<Duration> {
    let since = evacuation.time("/status/phaseSince")?;
    let seconds = deadline(evacuation)?.duration_since(since).as_secs_f64();
    Ok(Duration::from_secs(seconds.round() as u64))
}

pub async fn sleep_until(time: Timestamp) {
    let left = time.duration_since(Timestamp::now());
    tokio::time::sleep(left.try_into().unwrap_or_default()).await;
}

/// Lets a held migration run to its end.
pub fn let_migrate(s: &Scenario, vm: &str) {
    s.change(vm, |vm| vm.migration = Migration::QUICK);
}

/// Lets a held node come back.
pub fn let_boot(s: &Scenario, vm: &str) {
    s.change(vm, |vm| vm.boot = Boot::QUICK);
}

/// A VM that cannot migrate, and whose node stays down until [`let_boot`].
pub fn slow_to_return(s: &Scenario, vm: &str) -> Vm {
    s.vm(vm).not_migratable().boot(Boot::NEVER)
}

/// Checks that the infra actuator deleted the VMI once, with its node cordoned and empty.
#[track_caller]
pub fn assert_drained_first(s: &Scenario, vm: &str) {
    let mut deletions = s.journal().deletions;
    deletions.retain(|deletion| deletion.vm == vm);
    assert!(
        matches!(&deletions[..], [d] if d.cordoned && d.pods.is_empty() && d.by.contains("infra")),
        "{deletions:?}"
    );
}
