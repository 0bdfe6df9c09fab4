//! Drains nodes full of pods that exit at once: by Decant, from the mark to the VMI's delete; by
//! `kubectl drain`; and by bare evictions, which wait for nothing but their answers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::{Row, percentile};
use crate::{Guest, Object, cluster::unique, eventually, harness::Scenario, kind, patience};

const PODS: usize = 110;
const MANY: usize = 1100;
/// A round takes half a second, and one differs from the next by a third.
const ROUNDS: usize = 25;
const BARE_AT_ONCE: usize = 16;
pub(super) const KUBECTL_DRAIN: [&str; 4] = [
    "drain",
    "--force",
    "--ignore-daemonsets",
    "--delete-emptydir-data",
];

/// Returns the names of the pods, once all are Ready.
async fn fill(guest: &Guest, node: &str, count: usize) -> Result<Vec<String>> {
    let names: Vec<_> = (0..count).map(|index| format!("{node}-{index}")).collect();
    let creations = stream::iter(&names).map(|name| guest.add_pod(name, node, json!({})));
    creations
        .buffer_unordered(BARE_AT_ONCE)
        .map_ok(drop)
        .try_collect::<()>()
        .await?;
    eventually("the pods are Ready", async || {
        ensure!(guest.pods_on(node).await?.iter().all(|pod| pod.is("Ready")));
        Ok(())
    })
    .await?;
    Ok(names)
}

async fn ensure_empty(guest: &Guest, node: &str) -> Result<()> {
    eventually("the node is empty", async || {
        ensure!(guest.pods_on(node).await?.is_empty());
        Ok(())
    })
    .await
}

async fn by_decant(s: &Scenario, count: usize) -> Result<Duration> {
    let vm = unique("vm-");
    s.add([s.vm(&vm).not_migratable()]).await?;
    fill(s.guest(), &vm, count).await?;
    let mark = json!({"status": {"evacuationNodeName": s.hosts[0]}});
    let marked = Timestamp::now();
    s.infra.patch(kind::VMI, &s.namespace, &vm, mark).await?;
    // Asking the API servers meanwhile would load what is being measured.
    let deletion = eventually("the VMI is deleted", async || {
        s.journal()
            .deletions
            .into_iter()
            .find(|deletion| deletion.vm == vm)
            .context("not yet")
    });
    let deletion = deletion.await?;
    ensure!(
        deletion.pods.is_empty(),
        "{vm} was deleted with {:?}",
        deletion.pods
    );
    s.reaches(&vm, "Restarted").await?;
    Ok(deletion.at.duration_since(marked).try_into()?)
}

/// Until the last answer, and until the last pod has gone.
async fn by_bare_evictions(guest: &Guest) -> Result<(Duration, Duration)> {
    let names = fill(guest, "bare", PODS).await?;
    let start = Instant::now();
    let evictions = stream::iter(&names).map(async |name| {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let path = kind::POD.path(&guest.namespace, &format!("{name}/eviction"));
        guest.call("POST", &path, &eviction).await.map(drop)
    });
    evictions
        .buffer_unordered(BARE_AT_ONCE)
        .try_collect::<()>()
        .await?;
    let answered = start.elapsed();
    while !guest.pods_on("bare").await?.is_empty() {
        ensure!(start.elapsed() < patience(), "the pods do not go");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok((answered, start.elapsed()))
}

async fn by_kubectl(guest: &Guest) -> Result<Duration> {
    fill(guest, "bare", PODS).await?;
    let start = Instant::now();
    guest
        .kubectl(&[&KUBECTL_DRAIN[..], &["bare"]].concat())
        .await?
        .success()?;
    let took = start.elapsed();
    ensure_empty(guest, "bare").await.map(|()| took)
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let s = Scenario::setup().start().await?;
    let (guest, agent) = (s.guest(), &s.guest_agents[0]);
    guest.add_node("bare").await?;
    let idle = agent.peak_memory()?;
    let (mut ours, mut bare) = (vec![by_decant(&s, PODS).await?], vec![]);
    let peak = agent.peak_memory()?;
    bare.push(by_bare_evictions(guest).await?);
    for _ in 1..ROUNDS {
        ours.push(by_decant(&s, PODS).await?);
        bare.push(by_bare_evictions(guest).await?);
    }
    let many = by_decant(&s, MANY).await?;
    let many_peak = agent.peak_memory()?;
    let kubectl = by_kubectl(guest).await?;

    let (bare, gone): (Vec<_>, Vec<_>) = bare.into_iter().unzip();
    let gone = percentile(&gone, 0.5);
    let (ours, bare) = (percentile(&ours, 0.5), percentile(&bare, 0.5));
    let (lead, lag) = (kubectl.div_duration_f64(ours), ours.div_duration_f64(bare));
    let (time, memory) = (
        many.div_duration_f64(ours),
        (many_peak - idle) / (peak - idle),
    );
    let growth = (MANY / PODS) as f64;
    Ok(vec![
        Row::new(
            format!("{PODS} pods, from the mark to the VMI's delete (median of {ROUNDS})"),
            format!("{ours:.2?}, {lead:.1}× faster than `kubectl drain` at {kubectl:.1?}"),
            "at least 20×",
            lead >= 20.0,
        ),
        Row::new(
            format!("the same, beside bare evictions sent {BARE_AT_ONCE} at a time"),
            format!("{lag:.2}× of {bare:.2?}"),
            "within 1.25×",
            lag <= 1.25,
        ),
        Row::new(
            "the same, beside bare evictions and the wait for their pods to go",
            format!("{:.2}× of {gone:.2?}", ours.div_duration_f64(gone)),
            "within 1.25×",
            ours.div_duration_f64(gone) <= 1.25,
        ),
        Row::new(
            format!("{MANY} pods on one node: time"),
            format!("{many:.2?}, {time:.1}× that of {PODS}"),
            format!("within {growth}×"),
            time <= growth,
        ),
        Row::new(
            format!("{MANY} pods on one node: memory above idle"),
            format!("{:.1} MiB, {memory:.1}× that of {PODS}", many_peak - idle),
            format!("within {growth}×"),
            memory <= growth,
        ),
        Row::new(
            "actuator-guest's peak memory for one guest, in those drains",
            format!("{peak:.1} MiB with {PODS} pods, {many_peak:.1} MiB with {MANY}"),
            "24 MiB",
            many_peak <= 24.0,
        ),
    ])
}
