//! `make test-upgrade`. The last release brings an evacuation into each phase, today's programs
//! take over, and the last release's CLI is used throughout.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Cluster, Object, Scenario,
    harness::{INFRA, Program, as_released, released_dir},
    kubevirt::{Boot, Infra, Migration},
    process::Output,
    repository,
};

/// Each VM, in the order of their evictions: where it is at the upgrade, and how it must end.
const VMS: [(&str, &str, &str); 8] = [
    ("finished", "Migrated", "Migrated"),
    ("migrating", "Migrating", "Migrated"),
    ("submitted", "Submitted", "Migrated"),
    ("queued", "Queued", "Migrated"),
    (
        "restarting",
        "Restarting/AwaitingNode",
        "Restarted/Recovered",
    ),
    ("draining", "Draining/PodsBlocked", "Restarted/Recovered"),
    ("waiting", "Waiting/Budget", "Restarted/Recovered"),
    ("cancelled", "Waiting/Budget", "Cancelled/Operator"),
];
const SLOTS: &str = "--migrations-per-host=2";

pub async fn run() -> Result<()> {
    for (actuators_too, what) in [
        (false, "the decider alone"),
        (true, "the decider, then the actuators"),
    ] {
        upgrade(actuators_too)
            .await
            .with_context(|| format!("upgrading {what}"))?;
        println!("ok: upgraded {what}, with {} evacuations", VMS.len());
    }
    Ok(())
}

async fn upgrade(actuators_too: bool) -> Result<()> {
    let mut s = start_in_each_phase().await?;
    let before = s.evacuations().await?;

    apply_crds(&s.infra, repository()).await?;
    let mut decider = s
        .install
        .decider()
        .await?
        .args(["--lease-duration=30s"])
        .start()?;
    decider.ready().await?;
    s.infra_link.retarget(decider.addr());
    s.guest_links[0].retarget(decider.addr());
    std::mem::replace(&mut s.decider, decider)
        .terminate()
        .await?;
    s.synced().await?;
    if actuators_too {
        upgrade_actuators(&mut s).await?;
    }

    let kept = |it: &Value| json!([it.uid(), it.phase(), it["status"]["deadline"]]);
    for ((vm, state, _), before) in VMS.iter().zip(&before) {
        let after = s.rests_in(vm, state).await?;
        ensure!(kept(before) == kept(&after), "{before} became {after}");
    }
    let status = old_cli(&s, &["status", &s.hosts[0]]).await?.success()?;
    for (vm, ..) in &VMS[1..] {
        ensure!(status.contains(vm), "{vm} is not in:\n{status}");
    }
    old_cli(&s, &["explain", "draining"]).await?.success()?;
    let plan = old_cli(&s, &["plan", &s.hosts[0]]).await?;
    ensure!(plan.stdout.contains("waiting"), "{plan:?}");
    old_cli(&s, &["cancel", "cancelled"]).await?.success()?;
    finish(&s).await
}

async fn start_in_each_phase() -> Result<Scenario> {
    apply_crds(&*Infra::shared().await?, &released_dir().join("source")).await?;
    let setup = Scenario::setup()
        .released()
        .policy(json!({"maxUnavailable": 2}));
    let s = setup.args(Program::InfraActuator, &[SLOTS]).start().await?;
    s.add([
        s.vm("finished"),
        s.vm("migrating").migration(Migration::HANGS),
        s.vm("submitted").migration(Migration::NEVER_STARTS),
        s.vm("queued"),
        s.vm("restarting").not_migratable().boot(Boot::NEVER),
        s.vm("draining").not_migratable(),
        s.vm("waiting").not_migratable(),
        s.vm("cancelled").not_migratable(),
    ])
    .await?;
    s.guest().block_drain("draining").await?;
    s.infra.set_cordon(&s.hosts[0], true).await?;
    for (vm, state, _) in VMS {
        s.evict(vm).await?;
        s.reaches(vm, state).await?;
    }
    Ok(s)
}

async fn upgrade_actuators(s: &mut Scenario) -> Result<()> {
    let decider = s.decider.addr();
    s.infra_agent.terminate().await?;
    let infra = s.install.infra_actuator(INFRA, &s.pool, decider).await?;
    s.infra_agent = infra.args([SLOTS]).start()?;
    s.guest_agents[0].terminate().await?;
    let guest = s
        .install
        .guest_actuator(&s.namespace, s.guest(), decider)
        .await?;
    s.guest_agents[0] = guest.start()?;
    s.synced().await
}

/// Lets everything go on. Nothing may be done twice, or undrained, and no node may stay cordoned.
async fn finish(s: &Scenario) -> Result<()> {
    for (vm, ..) in VMS {
        s.change(vm, |vm| {
            vm.migration = Migration::QUICK;
            vm.boot = Boot::QUICK;
        });
    }
    s.guest().unblock_drain("draining").await?;
    for (vm, _, end) in VMS {
        s.reaches(vm, end).await?;
        s.guest().wait_in_service(vm).await?;
    }
    let all = s.evacuations().await?;
    ensure!(all.len() == VMS.len(), "{}", json!(all));
    ensure!(
        all[1..]
            .iter()
            .all(|it| it["status"]["version"].is_number()),
        "today's decider did not end them: {}",
        json!(all)
    );
    let journal = s.journal();
    let mut deleted = s.deleted();
    deleted.sort();
    ensure!(
        deleted == ["draining", "restarting", "waiting"]
            && journal
                .deletions
                .iter()
                .all(|it| it.cordoned && it.pods.is_empty())
            && journal.migrations.len() == 4,
        "{journal:?}"
    );
    Ok(())
}

async fn apply_crds(cluster: &Cluster, source: &Path) -> Result<()> {
    let crds = source.join("deploy/crds").display().to_string();
    let apply = ["apply", "--server-side", "--force-conflicts", "-f", &crds];
    cluster.kubectl(&apply).await?.success()?;
    crate::eventually("the CRDs are served", async || {
        cluster.list(crate::kind::POLICY, "").await?;
        cluster.list(crate::kind::EVACUATION, "").await
    })
    .await
    .map(drop)
}

async fn old_cli(s: &Scenario, args: &[&str]) -> Result<Output> {
    let current = s.install.cli(s.decider.addr())?;
    Output::of(as_released(Program::Cli, &current)?.args(args)).await
}
