//! The guest actuator under `--discover`, with the real decider over TLS: what each further guest
//! costs, and what they all cost when idle. The guests share one API server with ten Nodes, but
//! each has a client, a watch and a link of its own.

use std::{fs, ops::Range, time::Duration};

use anyhow::{Result, ensure};
use decant_proto::v1::{AgentState, ListAgentsRequest};
use jiff::Timestamp;
use serde_json::json;

use super::Row;
use crate::{eventually, harness::Scenario, kind, secs};

const GUESTS: usize = 201;
const NODES: u32 = 10;
/// As many as a kubelet reports. They are most of a real Node's size.
const IMAGES: usize = 50;
const IDLE: Duration = secs(60);

async fn add_guests(s: &Scenario, kubeconfig: &str, numbers: Range<usize>) -> Result<()> {
    for number in numbers.clone() {
        let name = format!("found-{number}-kubeconfig");
        let secret = json!({"metadata": {"name": name}, "stringData": {"value": kubeconfig}});
        s.install
            .management
            .create(kind::SECRET, &s.namespace, secret)
            .await?;
    }
    let mut api = s.api().await?;
    eventually("the decider knows every guest's Nodes", async || {
        let mut agents = api
            .list_agents(ListAgentsRequest {})
            .await?
            .into_inner()
            .agents;
        agents.retain(|a| {
            a.name.contains("/found-") && a.state() == AgentState::Synced && a.objects == NODES
        });
        ensure!(agents.len() == numbers.end, "{} guests", agents.len());
        Ok(())
    })
    .await
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let s = Scenario::setup().start().await?;
    let guest = s.guest();
    let image = |n| json!({"names": [format!("image-{n}@sha256:{n:064}"), format!("image-{n}:1")], "sizeBytes": 1});
    let images = json!({"status": {"images": (0..IMAGES).map(image).collect::<Vec<_>>()}});
    for node in (0..NODES).map(|number| format!("node-{number}")) {
        guest.add_node(&node).await?;
        guest
            .patch(kind::NODE, "", &format!("{node}/status"), images.clone())
            .await?;
    }
    let kubeconfig =
        fs::read_to_string(guest.audited_kubeconfig(&guest.namespace, "found").await?)?;
    let many = s
        .install
        .discovering_actuator(&s.namespace, s.decider.addr())
        .await?
        .start()?;
    add_guests(&s, &kubeconfig, 0..1).await?;
    let first = many.peak_memory()?;
    add_guests(&s, &kubeconfig, 1..GUESTS).await?;

    let one = &s.guest_agents[0];
    let (start, before) = (Timestamp::now(), (one.cpu_time()?, many.cpu_time()?));
    tokio::time::sleep(IDLE).await;
    let percent = |used: Duration| 100.0 * used.div_duration_f64(IDLE);
    let load = (
        percent(one.cpu_time()? - before.0),
        percent(many.cpu_time()? - before.1),
    );
    let mut requests = s.install.management.requests(&s.install.namespace)?;
    requests.retain(|request| request.user.ends_with("actuator-guest"));
    requests.extend(guest.requests(&guest.namespace)?);
    let writes = requests
        .iter()
        .filter(|request| request.at > start && request.is_write())
        .count();

    let all = many.peak_memory()?;
    let each = (all - first) / (GUESTS - 1) as f64;
    Ok(vec![
        Row::new(
            format!("actuator-guest's peak memory for each further guest of {NODES} nodes"),
            format!("{each:.2} MiB: {first:.1} MiB for one, {all:.1} MiB for {GUESTS}"),
            "24 MiB, and 0.5 MiB each",
            first <= 24.0 && each <= 0.5,
        ),
        Row::new(
            "actuator-guest idle for a minute",
            format!(
                "{:.2}% of a core for one guest, {:.2}% for {GUESTS}; {writes} writes",
                load.0, load.1
            ),
            "under 1%, no write",
            load.0.max(load.1) < 1.0 && writes == 0,
        ),
    ])
}
