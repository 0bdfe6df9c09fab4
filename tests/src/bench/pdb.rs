//! Decant and `kubectl drain` each face pods that their PDBs block. One pod stays blocked for a
//! minute, while the others are freed one by one.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::StreamExt;
use jiff::Timestamp;
use kube::runtime::watcher::Event;
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Row, drain::KUBECTL_DRAIN, percentile};
use crate::{
    Guest, Object, harness::Scenario, kind, log_dir, patience, process::Process, secs, tools::Tool,
};

const BLOCKED: Duration = secs(60);
const FREED: u32 = 9;
/// Not a multiple of kubectl's 5 s, so that the samples spread over its cycle.
const PACE: Duration = Duration::from_millis(5550);

async fn add_protected_pods(guest: &Guest, node: &str) -> Result<()> {
    for index in 0..=FREED {
        let name = format!("{node}-{index}");
        guest.add_pod(&name, node, json!({})).await?;
        guest.add_pdb(&name, 1).await?;
    }
    Ok(())
}

/// The time from sending the patch that opens a PDB to a watch showing the pod evicted. That
/// includes the disruption controller's own work, so it is an upper bound.
async fn free(guest: &Guest, name: String) -> Result<Duration> {
    let mut events = guest.watch(kind::POD, &guest.namespace);
    // The watch opens only once its list has been read, and while it is polled.
    while !matches!(events.next().await, Some(Event::InitDone)) {}
    let _ = timeout(Duration::from_millis(200), events.next()).await;
    let (open, start) = (json!({"spec": {"minAvailable": 0}}), Instant::now());
    let observe = async {
        while let Some(event) = timeout(patience(), events.next()).await? {
            if matches!(event, Event::Apply(pod) if pod.name() == name && pod.terminating()) {
                return Ok(start.elapsed());
            }
        }
        bail!("the watch has ended")
    };
    let patch = guest.patch(kind::PDB, &guest.namespace, &name, open);
    Ok(tokio::try_join!(patch, observe)?.1)
}

async fn free_all(guest: &Guest, node: &str, start: Instant) -> Result<Vec<Duration>> {
    let mut delays = vec![];
    for index in 1..=FREED {
        sleep_until(start + PACE * index).await;
        delays.push(free(guest, format!("{node}-{index}")).await?);
    }
    Ok(delays)
}

/// The evictions of a pod in the minute from the first.
fn calls(guest: &Guest, pod: &str) -> Result<usize> {
    let mut requests = guest.requests(&guest.namespace)?;
    requests.retain(|request| request.resource == "pods/eviction" && request.name == pod);
    ensure!(!requests.is_empty() && requests.iter().all(|request| request.code == 429));
    let end: Timestamp = requests[0].at + BLOCKED;
    Ok(requests.iter().filter(|request| request.at < end).count())
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let s = Scenario::setup().start().await?;
    let guest = s.guest();
    guest.add_node("theirs").await?;
    s.add([s.vm("ours").not_migratable()]).await?;
    tokio::try_join!(
        add_protected_pods(guest, "ours"),
        add_protected_pods(guest, "theirs")
    )?;

    s.evict("ours").await?;
    s.reaches("ours", "Draining").await?;
    let mut kubectl = Tool::Kubectl.command()?;
    kubectl.env(
        "KUBECONFIG",
        guest
            .audited_kubeconfig(&guest.namespace, "kubectl")
            .await?,
    );
    kubectl.args(KUBECTL_DRAIN).arg("theirs");
    let _kubectl = Process::start(kubectl, log_dir().join("kubectl-drain.log"))?;
    let start = Instant::now();
    let (ours, theirs) = tokio::try_join!(
        free_all(guest, "ours", start),
        free_all(guest, "theirs", start + secs(1))
    )?;
    sleep_until(start + BLOCKED + secs(2)).await;

    let (our_calls, their_calls) = (calls(guest, "ours-0")?, calls(guest, "theirs-0")?);
    let (median, worst) = (percentile(&ours, 0.5), percentile(&ours, 1.0));
    Ok(vec![
        Row::new(
            format!("from the patch that opens a PDB to the eviction (median of {FREED})"),
            format!(
                "{median:.1?}, at worst {worst:.1?}; `kubectl drain`: {:.1?}",
                percentile(&theirs, 0.5)
            ),
            "under 100 ms",
            worst < Duration::from_millis(100),
        ),
        Row::new(
            "eviction calls for a pod blocked for a minute",
            format!("{our_calls}; `kubectl drain`: {their_calls}"),
            "fewer",
            our_calls < their_calls,
        ),
    ])
}
