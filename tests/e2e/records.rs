//! Evacuation objects are the decider's only state.

use anyhow::{Result, ensure};
use decant_tests::{
    Object, Scenario, eventually,
    harness::Program,
    kind,
    kubevirt::{Boot, Migration},
    run, secs,
};
use serde_json::json;

use crate::support::*;

/// Kills the decider in a state, and checks that its successor keeps that state and its deadline.
async fn survives(s: &mut Scenario, state: &str) -> Result<()> {
    let before = s.reaches("a", state).await?;
    s.decider.restart().await?;
    s.synced().await?;
    let after = s.rests_in("a", state).await?;
    assert_eq!(
        (after.uid(), deadline(&after)?),
        (before.uid(), deadline(&before)?),
        "{state}"
    );
    Ok(())
}

/// A successor waits out the lease of the one that was killed.
const SHORT_LEASE: &[&str] = &["--lease-duration=8s"];

#[test]
fn the_decider_is_killed_in_each_phase_of_a_migration() {
    run(async {
        let setup = Scenario::setup()
            .guests(0)
            .args(Program::Decider, SHORT_LEASE);
        let mut s = setup
            .args(Program::InfraActuator, &["--migrations-per-host=1"])
            .start()
            .await?;
        s.add([
            s.vm("ahead").migration(Migration::HANGS),
            s.vm("a").migration(Migration::NEVER_STARTS),
        ])
        .await?;
        s.evict("ahead").await?;
        s.reaches("ahead", "Migrating").await?;
        s.mark_host(0).await?;
        survives(&mut s, "Queued").await?;
        let_migrate(&s, "ahead");
        survives(&mut s, "Submitted").await?;
        s.change("a", |vm| vm.migration = Migration::HANGS);
        survives(&mut s, "Migrating").await?;
        let_migrate(&s, "a");
        s.reaches("a", "Migrated/Migrated").await?;
        assert_eq!(
            s.journal()
                .migrations
                .iter()
                .filter(|m| m.vm == "a")
                .count(),
            1
        );
        Ok(())
    });
}

#[test]
fn the_decider_is_killed_in_each_phase_of_a_fallback() {
    run(async {
        let mut s = Scenario::setup()
            .args(Program::Decider, SHORT_LEASE)
            .start()
            .await?;
        let held = json!({"metadata": {"annotations": {"decant.dev/hold": "backup"}}});
        s.add([s
            .vm("a")
            .migration(Migration::FAILS)
            .boot(Boot::NEVER)
            .with_node(held)])
            .await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        survives(&mut s, "Waiting/Held").await?;
        s.guest().set_hold("a", false).await?;
        survives(&mut s, "Draining").await?;
        s.guest().unblock_drain("a").await?;
        survives(&mut s, "Restarting/AwaitingNode").await?;
        let_boot(&s, "a");
        let ended = s.reaches("a", "Restarted/Recovered").await?;
        // Two attempts and the try after the drain, and one more if the hold lasted long enough.
        let looks = ended["status"]["attempts"]["secondLooks"].as_u64().unwrap();
        assert_eq!(s.journal().migrations.len() as u64, 3 + looks);
        assert_drained_first(&s, "a");
        Ok(())
    });
}

async fn spoil_deadline(s: &mut Scenario) -> Result<()> {
    s.decider.terminate().await?;
    let name = s.evacuation("a").await?.name().to_owned();
    let garbage = json!({"status": {"deadline": "next Tuesday"}});
    s.install
        .management
        .patch(kind::EVACUATION, &s.install.namespace, &name, garbage)
        .await?;
    s.decider.restart().await
}

#[test]
fn a_garbage_deadline_ends_a_migration_and_gives_a_drain_a_fresh_window() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrating").await?;
        spoil_deadline(&mut s).await?;
        let draining = s.reaches("a", "Draining/PodsBlocked").await?;
        assert_eq!(
            (cause(&draining), window(&draining)?),
            ("DeadlineUnreadable", secs(600))
        );

        let spoilt = jiff::Timestamp::now();
        spoil_deadline(&mut s).await?;
        let repaired = s.wait_for("a", |e| deadline(e).is_ok()).await?;
        assert!(deadline(&repaired)? >= spoilt + secs(599));
        s.rests_in("a", "Draining").await?;
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}

async fn left_after_three_migrations(retention: &str, expected: usize) -> Result<()> {
    let s = Scenario::setup()
        .guests(0)
        .args(Program::Decider, &[retention])
        .start()
        .await?;
    s.add(["a", "b", "c"].map(|name| s.vm(name))).await?;
    s.mark_host(0).await?;
    s.wait_empty(0).await?;
    eventually("old records are removed", async || {
        let all = s.evacuations().await?;
        ensure!(
            all.len() == expected && all.iter().all(|e| e.phase() == "Migrated"),
            "{}",
            json!(all)
        );
        Ok(())
    })
    .await
}

#[test]
fn finished_records_are_removed_after_their_time() {
    run(left_after_three_migrations("--retention=2s", 0));
}

#[test]
fn finished_records_are_removed_beyond_their_count() {
    run(left_after_three_migrations("--retention-count=1", 1));
}
