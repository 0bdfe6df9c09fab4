//! Two hundred migratable VMs leave ten hosts among KubeVirt's own evacuations. A tenth of the first
//! attempts fail, a few migrations outlast `stall`, and the decider is down for longer than every
//! window. None of that is a reason to restart a VM.
//!
//! The last release then does the same work, in a pool of its own. The ideal time is
//! that in which KubeVirt's slots would do the same migrations if none were ever idle.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Row;
use crate::{
    harness::{Scenario, Setup},
    kubevirt::{Infra, Migration, Pool, Settings, Vm},
    secs,
};

const HOSTS: usize = 10;
const OURS_PER_HOST: usize = 20;
const KUBEVIRTS_PER_HOST: usize = 2;
const SPARE_HOSTS: usize = 4;
const VMS: usize = HOSTS * OURS_PER_HOST;
/// Each of these hosts has two long migrations, which fill its slots.
const HOSTS_WITH_LONG: usize = 2;

const MIGRATION: Duration = secs(2);
const LONG_MIGRATION: Duration = secs(14);
const OUTAGE: Duration = secs(25);
const LIMIT: Duration = secs(300);

struct Outcome {
    restarted: usize,
    migrations: usize,
    took: Duration,
    ideal: Duration,
}

fn vms(host: usize) -> impl Iterator<Item = Vm> {
    let ours = (0..OURS_PER_HOST).map(move |index| {
        let long = host < HOSTS_WITH_LONG && index < 2;
        let migration = Migration {
            fails_first: usize::from(index % 10 == 5),
            ..Migration::taking(if long { LONG_MIGRATION } else { MIGRATION })
        };
        // A guest each, so that no budget hides a restart.
        let name = format!("vm-{host}-{index:02}");
        Vm::new(&name).labelled(&name).migration(migration)
    });
    let others = (0..KUBEVIRTS_PER_HOST).map(move |index| {
        Vm::new(&format!("other-{host}-{index}"))
            .evacuated_by_kubevirt()
            .migration(Migration::taking(MIGRATION))
    });
    ours.chain(others).map(move |vm| vm.on(host))
}

async fn start(setup: Setup) -> Result<Scenario> {
    let pool = Pool::new(&Infra::shared().await?, HOSTS + SPARE_HOSTS).await?;
    pool.add_vms((0..HOSTS).flat_map(vms)).await?;
    let timeouts = json!({"submission": "10s", "migration": "22s", "stall": "8s", "drain": "5s"});
    setup
        .guests(0)
        .with_pool(pool)
        .policy(json!({"timeouts": timeouts}))
        .start()
        .await
}

/// Waits until no more than so many VMs are on the drained hosts.
async fn until_left(s: &Scenario, at_most: usize) -> Result<()> {
    let start = Instant::now();
    loop {
        let left = s.vmis_on(&s.hosts[..HOSTS]);
        if left <= at_most {
            return Ok(());
        }
        ensure!(
            start.elapsed() < LIMIT,
            "{left} VMs are still on their hosts"
        );
        sleep(Duration::from_millis(50)).await;
    }
}

async fn drain(mut s: Scenario) -> Result<Outcome> {
    for host in &s.hosts[..HOSTS] {
        s.infra.set_cordon(host, true).await?;
    }
    let start = Timestamp::now();
    try_join_all((0..HOSTS).map(|host| s.mark_host(host))).await?;
    until_left(&s, VMS / 2).await?;
    let down = Timestamp::now();
    s.decider.terminate().await?;
    sleep(OUTAGE).await;
    s.decider.restart().await?;
    s.synced().await?;
    let up = Timestamp::now();
    until_left(&s, 0).await?;
    let end = Timestamp::now();

    let outside_outage = |from: Timestamp, to: Timestamp| {
        let within = to
            .min(up)
            .duration_since(from.max(down))
            .max(SignedDuration::ZERO);
        (to.duration_since(from) - within).unsigned_abs()
    };
    let journal = s.journal();
    let busy: Duration = journal
        .slots
        .iter()
        .map(|held| outside_outage(held.start, held.end))
        .sum();
    Ok(Outcome {
        restarted: journal.deletions.len(),
        migrations: journal.migrations.len(),
        took: outside_outage(start, end),
        ideal: busy.div_f64(Settings::default().migrations_per_cluster as f64),
    })
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let new = drain(start(Scenario::setup()).await?).await?;
    let old = drain(start(Scenario::setup().released()).await?).await?;
    // More would mean wasted work, which the ideal must not include.
    let needed = VMS + VMS / 10 + HOSTS * KUBEVIRTS_PER_HOST;
    let ratio = new.took.div_duration_f64(new.ideal);
    Ok(vec![
        Row::new(
            format!(
                "restarts among {VMS} migratable VMs on {HOSTS} hosts, with failures, long migrations and an outage"
            ),
            format!("{}; the last release: {}", new.restarted, old.restarted),
            "none",
            new.restarted == 0,
        ),
        Row::new(
            "until those hosts are empty, the outage aside",
            format!(
                "{:.1?}, {ratio:.3}× of {:.1?} with no slot idle; {} VMIMs of {needed} needed",
                new.took, new.ideal, new.migrations
            ),
            "within 1.10×",
            ratio <= 1.10 && new.migrations == needed,
        ),
    ])
}
