//! Two of a full guest's three nodes are replaced, with and without `replaceFirst`, beside the
//! stand-in for Cluster API. Each node has room for one replica, and the PDB asks for two.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Row;
use crate::{
    Object,
    capk::{Capk, Release, fenced_infra},
    harness::Scenario,
    kind,
    kubevirt::{Pool, Vm},
    patience, secs,
};

const MIN_AVAILABLE: u32 = 2;
/// As in life, a new Machine takes longer than the drain window.
const PROVISIONING: Duration = secs(24);
const SHOWN_EVERY: u64 = 2;

async fn replace(first: bool) -> Result<Row> {
    let policy = json!({"fallback": "Replace", "replaceFirst": first, "maxUnavailable": 2, "timeouts": {"drain": "12s"}});
    let pool = Pool::new(&fenced_infra().await?, 2).await?;
    let s = Scenario::setup()
        .with_pool(pool)
        .policy(policy)
        .start()
        .await?;
    let (guest, capk) = (s.guest(), Capk::new(&s, s.guest(), Release::Main).await?);
    capk.fence_off().await?;
    for (name, host) in [("a", 0), ("b", 0), ("c", 1)] {
        capk.add(Vm::new(name).on(host).not_migratable()).await?;
    }
    let container = json!({"name": "main", "image": crate::nodes::IMAGE, "resources": {"requests": {"cpu": "40"}}});
    guest
        .add_deployment_with("web", 3, json!({"spec": {"containers": [container]}}))
        .await?;
    guest.add_pdb("web", MIN_AVAILABLE).await?;
    s.synced().await?;

    capk.stall_provisioning(true);
    s.infra.set_cordon(&s.hosts[0], true).await?;
    s.evict("a").await?;
    s.evict("b").await?;
    let (start, mut fewest) = (Instant::now(), Vec::<u64>::new());
    let records = capk.beside(async {
        loop {
            capk.stall_provisioning(start.elapsed() < PROVISIONING);
            let web = guest.get(kind::DEPLOYMENT, &guest.namespace, "web").await?;
            let ready = web["status"]["readyReplicas"].as_u64().unwrap_or(0);
            let step = (start.elapsed().as_secs() / SHOWN_EVERY) as usize;
            fewest.resize(step + 1, ready);
            fewest[step] = fewest[step].min(ready);
            let records = s.evacuations().await?;
            if records
                .iter()
                .filter(|it| it.text("/status/phase") == "Replaced")
                .count()
                == 2
            {
                return Ok(records);
            }
            anyhow::ensure!(
                start.elapsed() < patience(),
                "the Machines were not replaced"
            );
            sleep(Duration::from_millis(100)).await;
        }
    });
    let records = records.await?;
    let forced: u64 = records
        .iter()
        .filter_map(|it| it["status"]["drain"]["podsForced"].as_u64())
        .sum();
    let series: String = fewest.iter().map(u64::to_string).collect();
    let kept = fewest.iter().all(|ready| *ready >= MIN_AVAILABLE.into()) && forced == 0;
    Ok(Row::new(
        format!("`replaceFirst: {first}`: ready replicas of 3, the fewest in each {SHOWN_EVERY} s"),
        format!("`{series}`; pods forced: {forced}"),
        if first {
            "never under 2, none forced"
        } else {
            "the baseline, which falls short"
        },
        kept == first,
    ))
}

pub(super) async fn run() -> Result<Vec<Row>> {
    Ok(vec![replace(false).await?, replace(true).await?])
}
