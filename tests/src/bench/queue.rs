//! Forty migratable VMs leave one host through KubeVirt's two slots, a queue of several submission
//! windows.
//!
//! The baseline creates all forty VMIMs at the mark. That keeps both slots full, so it is the ideal
//! time, and it shows how many VMIMs start later than a window counted from the mark.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, future::try_join_all};
use jiff::Timestamp;
use kube::runtime::watcher::Event;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::Row;
use crate::{
    Object, eventually,
    harness::Scenario,
    kind,
    kubevirt::{Infra, Migration, Pool, Vm},
    secs,
};

const VMS: usize = 40;
const MIGRATION: Duration = secs(3);
const WINDOW: Duration = secs(15);

fn names() -> impl Iterator<Item = String> {
    (0..VMS).map(|index| format!("vm-{index:02}"))
}

async fn full_host() -> Result<Pool> {
    let pool = Pool::new(&Infra::shared().await?, 3).await?;
    let vms = names().enumerate().map(|(index, name)| {
        Vm::new(&name)
            .labelled(&format!("guest-{}", index % 4))
            .migration(Migration::taking(MIGRATION))
    });
    pool.add_vms(vms).await?;
    pool.infra.set_cordon(&pool.hosts[0], true).await?;
    Ok(pool)
}

/// Runs `request` for every VM, and times how long until the last has left the host.
async fn time_to_empty<T>(
    pool: &Pool,
    request: impl AsyncFn(&str) -> Result<T>,
) -> Result<Duration> {
    let mut left: Vec<_> = names().collect();
    let mut events = pool.infra.watch(kind::VMI, &pool.namespace);
    while !matches!(events.next().await, Some(Event::InitDone)) {}
    let start = Instant::now();
    try_join_all(left.iter().map(|name| request(name))).await?;
    while !left.is_empty() {
        if let Some(Event::Apply(vmi)) = timeout(crate::patience(), events.next()).await? {
            left.retain(|name| name != vmi.name() || vmi.text("/status/nodeName") == pool.hosts[0]);
        }
    }
    Ok(start.elapsed())
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let bare = full_host().await?;
    let marked = Timestamp::now();
    let ideal = time_to_empty(&bare, async |name| {
        bare.evict(name).await?;
        bare.migrate(name).await
    })
    .await?;
    let late = bare
        .journal()
        .migrations
        .iter()
        .filter(|m| m.started > Some(marked + WINDOW))
        .count();
    drop(bare);

    let policy = json!({"timeouts": {"submission": format!("{}s", WINDOW.as_secs())}});
    let s = Scenario::setup()
        .guests(0)
        .with_pool(full_host().await?)
        .policy(policy)
        .start()
        .await?;
    let took = time_to_empty(&s, async |name| s.evict(name).await).await?;
    let evacuations = eventually("every evacuation has ended", async || {
        let mut all = s.evacuations().await?;
        all.retain(|evacuation| evacuation["status"]["finishedAt"].is_string());
        ensure!(all.len() == VMS);
        Ok(all)
    })
    .await?;
    let fell_back = evacuations
        .iter()
        .filter(|e| e["status"]["fallback"].is_object())
        .count();

    let ratio = took.div_duration_f64(ideal);
    Ok(vec![
        Row::new(
            format!("{VMS} VMs off one host, {MIGRATION:?} each"),
            format!("{took:.1?}, {ratio:.3}× of {ideal:.1?} with every VMIM created at once"),
            "within 1.05×",
            ratio <= 1.05,
        ),
        Row::new(
            format!("restarts among them, with a submission window of {WINDOW:?}"),
            format!("{fell_back}; a window counted from the mark: {late}"),
            "none",
            fell_back == 0,
        ),
    ])
}
