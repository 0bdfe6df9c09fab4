//! A thousand tenants: 10,000 VMs on a real API server, the real decider and infra actuator, and
//! a load generator for each guest.

mod fleet;
mod guests;
pub mod large;
mod latency;
mod planning;

use std::{collections::BTreeMap, sync::atomic::Ordering, time::Duration};

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{AgentState, ListAgentsRequest};
use decant_runtime::{Process, link};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::fleet::{ELSEWHERE, GUESTS, Member, NODES, for_all};
use super::Row;
use crate::{
    Cluster, Object, eventually,
    harness::{INFRA, Install, Service},
    kind,
    process::Signal,
    repository, secs,
};

const IDLE: Duration = secs(60);

pub(super) async fn run() -> Result<Vec<Row>> {
    let cluster = Cluster::start("fleet").await?;
    cluster
        .install_crds(&[&repository().join("tests/crds")])
        .await?;
    latency::add_probes(&cluster).await?;
    let install = Install::new(&cluster, "decant-system").await?;
    let (first, second) = (install.decider().await?, install.decider().await?);
    let deciders = format!("{},{}", first.addr(), second.addr());
    let mut leader = first.start()?;
    let actuator = install
        .cluster_wide_actuator(INFRA, &cluster, leader.addr())
        .await?;
    // KubeVirt's limits are lifted, so that a thousand evacuations can be under way.
    let mut actuator = actuator
        .flag("--decider", &deciders)
        .flag("--migrations-per-cluster", GUESTS.to_string())
        .start()?;
    actuator.ready().await?;
    let mut follower = second.start()?;
    follower.ready().await?;

    eprintln!("measuring the idle latency");
    let idle = latency::measure(&cluster).await?;
    eprintln!("creating the fleet");
    fleet::populate(&cluster).await?;
    // Its peak memory is to include a list of the whole fleet.
    actuator.restart().await?;
    let (process, drained) = (Process::default(), CancellationToken::new());
    let _guests = process.shutdown.clone().drop_guard();
    let flags = link::Flags {
        decider: deciders.split(',').flat_map(str::parse).collect(),
        tls_secret: None,
    };
    guests::connect(&install, &flags, &process, &drained)?;
    all_synced(&install, &leader).await?;

    eprintln!("idling");
    let idling = idle_minute(&install, [&leader, &follower, &actuator]).await?;
    eprintln!("measuring the latency with the fleet");
    let loaded = latency::measure(&cluster).await?;
    eprintln!("planning a roll");
    let planning = planning::measure(&cluster, &install, &leader, loaded.decant.0).await?;
    eprintln!("evacuating");
    let evacuating = evacuate(&install, &drained).await?;

    let first_peak = leader.peak_memory()?;
    let start = Instant::now();
    leader.signal(Signal::TERM)?;
    leader.wait().await?;
    all_synced(&install, &follower).await?;
    let reconnect = start.elapsed();
    let (decider, actuator) = (
        first_peak.max(follower.peak_memory()?),
        actuator.peak_memory()?,
    );

    eprintln!("measuring the latency beside a flood");
    let cut_off = guests::flood(&install, &flags, &process)?;
    let flooded = latency::measure(&cluster).await?;
    let cut_off = cut_off.load(Ordering::Relaxed);
    ensure!(cut_off > 0, "the flooding guest was never cut off");
    let slowing = flooded.decant.0.div_duration_f64(loaded.decant.0);

    let (median, p99) = (
        idle.decant.0.div_duration_f64(idle.bare.0),
        idle.decant.1.div_duration_f64(idle.bare.1),
    );
    let growth = loaded.decant.0.div_duration_f64(idle.decant.0);
    Ok(vec![
        Row::new(
            "mark to VMIM created",
            format!(
                "median {:.1?}, {median:.2}× of a bare watcher's {:.1?}; p99 {:.1?}, {p99:.2}× of its {:.1?}",
                idle.decant.0, idle.bare.0, idle.decant.1, idle.bare.1
            ),
            "2.5× and 5×",
            median <= 2.5 && p99 <= 5.0,
        ),
        Row::new(
            "the same with 10,000 VMIs and 1,000 guests",
            format!(
                "median {:.1?}, {growth:.2}× of the idle figure (the bare watcher: {:.1?})",
                loaded.decant.0, loaded.bare.0
            ),
            "1.5×",
            growth <= 1.5,
        ),
        Row::new(
            "the same beside a guest that sends as fast as it can",
            format!(
                "median {:.1?}, {slowing:.2}× of the figure without it, p99 {:.1?} (the bare watcher: {:.1?} and {:.1?}); it was cut off {cut_off} times",
                flooded.decant.0, flooded.decant.1, flooded.bare.0, flooded.bare.1
            ),
            "1.5×",
            slowing <= 1.5,
        ),
        planning,
        evacuating,
        Row::new(
            "1,000 guests and the infra actuator synced after the leader's SIGTERM",
            format!("{reconnect:.2?}"),
            "5 s",
            reconnect <= secs(5),
        ),
        Row::new(
            "the decider's peak memory",
            format!("{decider:.0} MiB"),
            "128 MiB",
            decider <= 128.0,
        ),
        Row::new(
            "actuator-infra's peak memory",
            format!("{actuator:.0} MiB"),
            "150 MiB",
            actuator <= 150.0,
        ),
        idling,
    ])
}

async fn all_synced(install: &Install, decider: &Service) -> Result<()> {
    let mut api = install.api(decider.addr()).await?;
    eventually("every agent is synced", async || {
        let agents = api
            .list_agents(ListAgentsRequest {})
            .await?
            .into_inner()
            .agents;
        let synced = agents
            .iter()
            .filter(|agent| agent.state() == AgentState::Synced && agent.objects as usize >= NODES)
            .count();
        ensure!(synced == GUESTS + 1, "{synced} are");
        Ok(())
    })
    .await
}

async fn idle_minute(install: &Install, services: [&Service; 3]) -> Result<Row> {
    sleep(secs(2)).await;
    let used = || {
        services
            .iter()
            .map(|service| service.cpu_time())
            .collect::<Result<Vec<_>>>()
    };
    let (start, before) = (Timestamp::now(), used()?);
    sleep(IDLE).await;
    let load: Vec<_> = used()?
        .iter()
        .zip(before)
        .map(|(after, before)| 100.0 * (*after - before).div_duration_f64(IDLE))
        .collect();
    let requests = install.management.requests(&install.namespace)?;
    let (leases, others): (Vec<_>, Vec<_>) = requests
        .iter()
        .filter(|request| request.at > start && request.is_write())
        .partition(|request| request.resource == "leases");
    ensure!(
        !leases.is_empty(),
        "the audit log shows no renewal of the Lease"
    );
    Ok(Row::new(
        "idle for a minute at that scale",
        format!(
            "of a core: leader {:.2}%, follower {:.2}%, actuator-infra {:.2}%; {} writes but the Lease's",
            load[0],
            load[1],
            load[2],
            others.len()
        ),
        "under 1% each, no write",
        load.iter().all(|load| *load < 1.0) && others.is_empty(),
    ))
}

/// Marks a VM of each guest, and lets none leave before all are migrating or draining.
async fn evacuate(install: &Install, drained: &CancellationToken) -> Result<Row> {
    let cluster = &install.management;
    let vms: BTreeMap<_, _> = (0..GUESTS)
        .map(|guest| Member::number(guest * NODES))
        .map(|vm| (vm.name.clone(), vm))
        .collect();
    let stuck: Vec<_> = vms.values().filter(|vm| !vm.migratable).collect();
    let all_reach = async |migratable: &str, other: &str| {
        let check = async || {
            sleep(secs(1)).await;
            let mut all = cluster.list(kind::EVACUATION, &install.namespace).await?;
            all.retain(|it| {
                vms.get(it.text("/spec/vmi/name"))
                    .is_some_and(|vm| it.phase() == if vm.migratable { migratable } else { other })
            });
            ensure!(all.len() == vms.len(), "{} have", all.len());
            Ok(all)
        };
        eventually(&format!("all reach {migratable} or {other}"), check).await
    };
    let start = Instant::now();
    for_all(vms.values(), async |vm| vm.mark(cluster).await).await?;
    all_reach("Submitted", "Draining").await?;
    let migrations = eventually("every VMIM exists", async || {
        let migrations = cluster.list(kind::VMIM, "").await?;
        ensure!(
            migrations.len() == vms.len() - stuck.len(),
            "{} do",
            migrations.len()
        );
        Ok(migrations)
    })
    .await?;
    let vm_of = |migration: &serde_json::Value| {
        vms.get(migration.text("/spec/vmiName"))
            .context("a VMIM for an unmarked VM")
    };
    for_all(&migrations, async |migration| {
        let state = json!({"migrationUid": migration.text("/metadata/uid"), "mode": "PreCopy"});
        vm_of(migration)?
            .set_status(cluster, json!({"migrationState": state}))
            .await
    })
    .await?;
    all_reach("Migrating", "Draining").await?;

    drained.cancel();
    for_all(&migrations, async |migration| {
        vm_of(migration)?
            .arrive(cluster, migration, ELSEWHERE)
            .await
    })
    .await?;
    for_all(&stuck, async |vm| {
        cluster
            .wait_gone(kind::VMI, &vm.namespace, &vm.name)
            .await?;
        let owner = cluster.get(kind::VM, &vm.namespace, &vm.name).await?;
        vm.start(cluster, owner.text("/metadata/uid"), ELSEWHERE)
            .await
    })
    .await?;
    let ended = all_reach("Migrated", "Restarted").await?;
    let took = start.elapsed();

    let mut writes: BTreeMap<_, _> = ended
        .iter()
        .filter(|it| it.phase() == "Migrated")
        .map(|it| (it.name(), 0))
        .collect();
    let requests = cluster.requests(&install.namespace)?;
    for request in requests
        .iter()
        .filter(|request| request.is_write() && request.resource == "evacuations")
    {
        writes.entry(&request.name).and_modify(|count| *count += 1);
    }
    let deleted = requests
        .iter()
        .filter(|request| {
            request.verb == "delete"
                && request.resource == "virtualmachineinstances"
                && request.code == 200
        })
        .count();
    ensure!(deleted == stuck.len(), "{deleted} VMIs were deleted");
    let most = *writes.values().max().context("none migrated")?;
    ensure!(
        writes.values().all(|count| *count > 0),
        "the audit log misses writes"
    );
    Ok(Row::new(
        "1,000 evacuations under way at once",
        format!(
            "{} migrated and {deleted} restarted in {took:.0?}; at most {most} writes for a migration",
            writes.len()
        ),
        "all correct, 8 writes",
        most <= 8,
    ))
}
