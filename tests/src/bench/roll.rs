//! Twenty hosts with 200 VMs of 30 guests are rebooted, four at a time: by a maintenance, and by a
//! script that runs `kubectl drain` in name order. Decant evacuates the VMs in both.
//!
//! A second stands for a minute. The guests have no agents, so each has a budget of one, and a drain
//! lasts its whole window. The script goes on as soon as a host is empty, without kubectl's last poll.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Row;
use crate::{
    Object, Scenario, eventually,
    harness::Program,
    kubevirt::{Boot, Infra, Migration, Pool, Settings, Vm},
    secs,
};

const HOSTS: usize = 20;
const VMS: usize = 200;
const GUESTS: usize = 30;
const AT_ONCE: usize = 4;
/// Twice the mean load.
const PLACES: usize = 20;
const SEEDS: [u64; 3] = [1, 2, 3];
const MIGRATION: Duration = secs(1);
const DRAIN: &str = "2s";
const BOOT: Duration = secs(3);
const REBOOT: Duration = secs(5);

struct Member {
    host: usize,
    guest: usize,
    migratable: bool,
}

#[derive(Default)]
struct Outcome {
    moves: usize,
    restarted_twice: usize,
    over_budget: usize,
    took: Duration,
    /// What its migrations would take if none of KubeVirt's slots were ever idle.
    migrating: Duration,
}

fn fleet(seed: u64) -> Vec<Member> {
    let (mut rng, mut load) = (fastrand::Rng::with_seed(seed), [0; HOSTS]);
    let member = |index| {
        let mut hosts = std::iter::repeat_with(|| rng.usize(..HOSTS));
        let host = hosts.find(|host| load[*host] < PLACES).unwrap_or_default();
        load[host] += 1;
        Member {
            host,
            guest: rng.usize(..GUESTS),
            migratable: index % 5 != 0,
        }
    };
    (0..VMS).map(member).collect()
}

/// Every VM moves, and those of the first host can only go to hosts that are still to be emptied.
/// Returns the least restarts that must be repeated, and the least moves with no more than those.
fn lower_bounds(fleet: &[Member]) -> (usize, usize) {
    let cost = |host| {
        let on_it = fleet.iter().filter(move |it| it.host == host);
        (
            on_it.clone().filter(|it| !it.migratable).count(),
            VMS + on_it.count(),
        )
    };
    (0..HOSTS).map(cost).min().unwrap_or_default()
}

async fn start(fleet: &[Member]) -> Result<Scenario> {
    let hosts = (0..HOSTS).map(|host| format!("host-{host:02}")).collect();
    let pool = Pool::named(&Infra::start().await?, "tenants", hosts).await?;
    for host in 0..HOSTS {
        pool.set_memory(host, &format!("{PLACES}Gi")).await?;
    }
    let vms = fleet.iter().enumerate().map(|(index, it)| {
        let vm = Vm::new(&format!("vm-{index:03}")).labelled(&format!("guest-{}", it.guest));
        let vm = vm
            .on(it.host)
            .memory("1Gi")
            .migration(Migration::taking(MIGRATION))
            .boot(Boot::taking(BOOT));
        if it.migratable {
            vm
        } else {
            vm.not_migratable()
        }
    });
    pool.add_vms(vms).await?;
    let setup = Scenario::setup()
        .guests(0)
        .with_pool(pool)
        .policy(json!({"timeouts": {"drain": DRAIN}}));
    setup
        .args(Program::Decider, &["--agent-grace=1s"])
        .start()
        .await
}

async fn by_maintenance(s: &Scenario) -> Result<()> {
    let at_once = AT_ONCE.to_string();
    let start = [
        "maintenance",
        "start",
        "roll",
        "--all",
        "--reason",
        "bench",
        "--max-parallel",
        &at_once,
    ];
    s.decant(&start).await?.success()?;
    let mut follow = s.install.cli(s.decider.addr())?;
    follow
        .args(["maintenance", "status", "roll", "--watch"])
        .stdout(std::process::Stdio::null());
    let rolled = async {
        ensure!(follow.status().await?.success(), "the roll did not end");
        Ok(())
    };
    let rebooted = s.rebooting(REBOOT, rolled).await?;
    ensure!(rebooted.len() == HOSTS, "rebooted: {rebooted:?}");
    Ok(())
}

async fn by_script(s: &Scenario) -> Result<()> {
    let roll = async |host: usize| {
        let (name, mut drain) = (&s.hosts[host], s.drain(host)?);
        s.infra.set_cordon(name, true).await?;
        // A migration that was under way at the cordon may still bring a VM.
        while s.vmis_on(std::slice::from_ref(name)) > 0
            || s.infra.pods_on(name).await?.iter().any(|it| !it.finished())
        {
            if drain.ensure_running().is_err() {
                drain = s.drain(host)?;
            }
            sleep(Duration::from_millis(200)).await;
        }
        drop(drain);
        s.take_down(host).await?;
        sleep(REBOOT).await;
        s.bring_back(host).await?;
        s.infra.set_cordon(name, false).await
    };
    stream::iter(0..HOSTS)
        .map(roll)
        .buffer_unordered(AT_ONCE)
        .try_collect::<Vec<_>>()
        .await?;
    eventually("every guest has recovered", async || {
        let all = s.evacuations().await?;
        ensure!(all.iter().all(|it| it.time("/status/finishedAt").is_ok()));
        Ok(())
    })
    .await
}

async fn measure(fleet: &[Member], roll: impl AsyncFn(&Scenario) -> Result<()>) -> Result<Outcome> {
    let s = start(fleet).await?;
    let begun = Instant::now();
    roll(&s).await?;
    let took = begun.elapsed();
    let journal = s.journal();
    let mut restarts = BTreeMap::<_, usize>::new();
    journal
        .deletions
        .iter()
        .for_each(|it| *restarts.entry(&it.vm).or_default() += 1);

    // A VM is down from its delete until its evacuation has seen the next VMI Ready.
    let mut downs = Vec::new();
    for it in s.evacuations().await? {
        let deletion = journal
            .deletions
            .iter()
            .find(|deletion| deletion.uid == it.text("/spec/vmi/uid"));
        if let (Some(deletion), Ok(back)) = (deletion, it.time("/status/finishedAt")) {
            downs.push((it.text("/spec/guest").to_owned(), deletion.at..back));
        }
    }
    let beside = |(guest, down): &(String, std::ops::Range<_>)| {
        downs
            .iter()
            .filter(|(of, other)| of == guest && other.contains(&down.start))
            .count()
            > 1
    };
    let held = journal.slots.iter();
    let held: Duration = held
        .map(|it| it.end.duration_since(it.start).unsigned_abs())
        .sum();
    Ok(Outcome {
        migrating: held.div_f64(Settings::default().migrations_per_cluster as f64),
        moves: journal
            .migrations
            .iter()
            .filter(|it| it.started.is_some())
            .count()
            + journal.deletions.len(),
        restarted_twice: restarts.values().filter(|it| **it > 1).count(),
        over_budget: downs.iter().filter(|it| beside(it)).count(),
        took,
    })
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let (mut ours, mut scripts, mut bounds) = (Vec::new(), Vec::new(), Vec::new());
    for seed in SEEDS {
        let fleet = fleet(seed);
        // In turn: side by side, two control planes fill two cores and each roll sets the other's pace.
        let own = measure(&fleet, by_maintenance).await?;
        let script = measure(&fleet, by_script).await?;
        eprintln!(
            "fleet {seed}: {} moves in {:.0?}; the script: {} in {:.0?}",
            own.moves, own.took, script.moves, script.took
        );
        ours.push(own);
        scripts.push(script);
        bounds.push(lower_bounds(&fleet));
    }
    let sum = |all: &[Outcome], of: fn(&Outcome) -> usize| all.iter().map(of).sum::<usize>();
    let (least_twice, least_moves) = bounds
        .iter()
        .fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    let worst = ours
        .iter()
        .zip(&bounds)
        .map(|(it, bound)| it.moves as f64 / bound.1 as f64)
        .fold(0.0, f64::max);
    let (twice, over) = (
        sum(&ours, |it| it.restarted_twice),
        sum(&ours, |it| it.over_budget),
    );
    let [own_time, script_time] =
        [&ours, &scripts].map(|all| all.iter().map(|it| it.took).sum::<Duration>());
    // No VM may move while the first host reboots, or it would move twice. None is left for the last.
    let floor: Duration = ours.iter().map(|it| it.migrating + REBOOT * 2).sum();
    let ratio = own_time.div_duration_f64(script_time);
    Ok(vec![
        Row::new(
            format!(
                "moves in a roll of {HOSTS} hosts with {VMS} VMs, over {} fleets",
                SEEDS.len()
            ),
            format!(
                "{} of at least {least_moves}, {worst:.3}× in the worst fleet; the script: {}",
                sum(&ours, |it| it.moves),
                sum(&scripts, |it| it.moves)
            ),
            "1.02×",
            worst <= 1.02,
        ),
        Row::new(
            "VMs restarted twice",
            format!(
                "{twice}, of which no order spares {least_twice}; the script: {}",
                sum(&scripts, |it| it.restarted_twice)
            ),
            "no more",
            twice <= least_twice,
        ),
        Row::new(
            "restarts past a guest's budget",
            over.to_string(),
            "none",
            over == 0,
        ),
        Row::new(
            "the whole rolls",
            format!(
                "{own_time:.0?}, {ratio:.2}× of the script's {script_time:.0?}; its migrations and two reboots alone are {:.2}×",
                floor.div_duration_f64(script_time)
            ),
            "0.75×",
            ratio <= 0.75,
        ),
    ])
}
