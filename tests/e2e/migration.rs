//! Migrating first, and each way in which that gives way to a fallback.

use anyhow::Result;
use decant_tests::{
    Object, Scenario,
    harness::Program,
    kind,
    kubevirt::{Infra, Migration, Pool, Settings, Vm},
    run, secs,
};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_migratable_vm_is_migrated_and_its_node_is_not_touched() {
    run(async {
        let s = Scenario::setup().start().await?;
        let before = s.add([s.vm("a")]).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        s.drain(0)?.succeeds().await?;

        let evacuation = s.reaches("a", "Migrated/Migrated").await?;
        assert_eq!(evacuation.text("/spec/host"), s.hosts[0]);
        let vmi = s.vmi("a").await?;
        assert_eq!(
            (vmi.uid(), vmi.text("/status/nodeName")),
            (before[0].uid(), &*s.hosts[1])
        );
        let vmims = s.infra.list(kind::VMIM, &s.namespace).await?;
        assert_eq!(vmims.len(), 1);
        assert_eq!(vmims[0]["spec"], json!({"vmiName": "a"}));
        let mut writes = s.guest().requests(&s.guest().namespace)?;
        // The tenant is told of the migration, and that is all.
        writes.retain(|request| request.is_write() && request.resource != "events");
        assert!(writes.is_empty(), "{writes:?}");
        Ok(())
    });
}

async fn falls_back(
    migration: Migration,
    timeouts: Value,
    expected: &str,
    vmims: usize,
) -> Result<()> {
    let s = Scenario::setup()
        .policy(json!({"timeouts": timeouts}))
        .start()
        .await?;
    s.add([s.vm("a").migration(migration)]).await?;
    s.guest().block_drain("a").await?;
    s.mark_host(0).await?;

    let draining = s.reaches("a", "Draining/PodsBlocked").await?;
    assert_eq!(
        (cause(&draining), window(&draining)?),
        (expected, secs(600))
    );
    s.wait_no_migration().await?;
    s.guest().unblock_drain("a").await?;
    s.reaches("a", "Restarted/Recovered").await?;
    assert_drained_first(&s, "a");
    assert_eq!(s.journal().migrations.len(), vmims);
    Ok(())
}

#[test]
fn a_migration_that_fails_twice_and_again_after_the_drain_ends_in_a_restart() {
    run(falls_back(
        Migration::FAILS,
        json!({}),
        "MigrationFailed",
        3,
    ));
}

#[test]
fn a_migration_that_never_starts_is_withdrawn_and_falls_back() {
    run(falls_back(
        Migration::NEVER_STARTS,
        json!({"submission": "5s"}),
        "SubmissionTimeout",
        1,
    ));
}

#[test]
fn a_migration_that_hangs_is_withdrawn_and_tried_only_once_more_after_the_drain() {
    run(falls_back(
        Migration::HANGS,
        json!({"migration": "2s"}),
        "MigrationTimeout",
        2,
    ));
}

#[test]
fn a_migration_that_starts_just_before_the_submission_deadline_gets_its_whole_window() {
    run(async {
        let policy = json!({"timeouts": {"submission": "20s", "migration": "7m"}});
        let s = Scenario::setup().guests(0).policy(policy).start().await?;
        s.add([s.vm("a").migration(Migration::NEVER_STARTS)])
            .await?;
        s.mark_host(0).await?;
        let submission_ends = deadline(&s.reaches("a", "Submitted").await?)?;

        sleep_until(submission_ends - secs(7)).await;
        s.change("a", |vm| vm.migration = Migration::HANGS);
        assert_eq!(window(&s.reaches("a", "Migrating").await?)?, secs(420));
        sleep_until(submission_ends).await;
        s.rests_in("a", "Migrating").await?;
        let_migrate(&s, "a");
        s.reaches("a", "Migrated/Migrated").await.map(drop)
    });
}

#[test]
fn a_migration_that_succeeds_during_the_drain_keeps_the_vmi_and_lifts_the_cordon() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"timeouts": {"migration": "2s"}}))
            .start()
            .await?;
        let stubborn = Migration {
            ignores_abort: true,
            ..Migration::HANGS
        };
        let before = s.add([s.vm("a").migration(stubborn)]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        assert_eq!(s.guest().cordoned().await?, ["a"]);

        s.change("a", |vm| vm.migration.takes = Some(secs(0)));
        s.reaches("a", "Migrated/LateSuccess").await?;
        s.guest().wait_in_service("a").await?;
        assert_eq!(s.vmi("a").await?.uid(), before[0].uid());
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}

#[test]
fn a_migration_in_post_copy_is_awaited_past_its_window_with_an_alert() {
    run(async {
        let policy = json!({"timeouts": {"migration": "2s", "drain": "1s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").migration(Migration {
            post_copy: true,
            ..Migration::HANGS
        })])
        .await?;
        s.mark_host(0).await?;
        s.wait_for("a", |e| e["status"]["alert"] == true).await?;
        s.rests_in("a", "Migrating/PostCopy").await?;
        assert!(!s.infra.list(kind::VMIM, &s.namespace).await?[0].terminating());
        assert_eq!(s.guest().cordoned().await?, NONE);
        s.change("a", |vm| vm.migration.takes = Some(secs(0)));
        s.reaches("a", "Migrated").await.map(drop)
    });
}

#[test]
fn a_migration_that_someone_else_started_is_followed() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.migrate("a").await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Migrating/OtherMigration").await?;
        let_migrate(&s, "a");
        s.reaches("a", "Migrated").await?;
        assert_eq!(s.journal().migrations.len(), 1);
        Ok(())
    });
}

#[test]
fn the_state_left_by_an_earlier_failed_migration_is_ignored() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::FAILS)]).await?;
        s.migrate("a").await?;
        s.wait_no_migration().await?;
        s.change("a", |vm| vm.migration = Migration::NEVER_STARTS);
        s.mark_host(0).await?;
        s.rests_in("a", "Submitted/MigrationPending").await?;
        let_migrate(&s, "a");
        s.reaches("a", "Migrated/Migrated").await.map(drop)
    });
}

#[test]
fn a_vm_is_evacuated_again_from_another_host_and_from_the_same() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a")]).await?;
        for (round, host) in [0, 1, 0].into_iter().enumerate() {
            s.mark_host(host).await?;
            s.wait_count("a", round + 1).await?;
            assert_eq!(
                s.reaches("a", "Migrated/Migrated")
                    .await?
                    .text("/spec/host"),
                s.hosts[host]
            );
            s.wait_no_migration().await?;
            s.infra.set_cordon(&s.hosts[host], false).await?;
        }
        assert_eq!(s.journal().migrations.len(), 3);
        Ok(())
    });
}

/// Marks five VMs whose migrations hang, and checks that `slots` of them are submitted at a time.
async fn paced(s: Scenario, slots: usize) -> Result<()> {
    let names = ["a", "b", "c", "d", "e"];
    s.add(names.map(|name| s.vm(name).migration(Migration::HANGS)))
        .await?;
    s.mark_host(0).await?;
    s.first_to_reach(&names, "Migrating").await?;
    let queued = s.first_to_reach(&names, "Queued/MigrationSlot").await?;
    s.rests_in(queued, "Queued/MigrationSlot").await?;
    names.iter().for_each(|name| let_migrate(&s, name));
    for name in names {
        s.reaches(name, "Migrated/Migrated").await?;
    }
    assert_eq!(s.journal().most_in_flight, slots);
    Ok(())
}

#[test]
fn migrations_are_submitted_as_kubevirts_slots_free_up() {
    run(async { paced(Scenario::setup().guests(0).start().await?, 2).await });
}

#[test]
fn the_limits_in_kubevirts_cr_win_over_the_flags() {
    run(async {
        let pool = Pool::new(&Infra::start_without_schemas().await?, 2).await?;
        pool.configure(Settings {
            migrations_per_host: 3,
            ..Settings::default()
        });
        pool.publish_limits().await?;
        let setup = Scenario::setup().guests(0).with_pool(pool);
        paced(
            setup
                .args(Program::InfraActuator, &["--migrations-per-host=1"])
                .start()
                .await?,
            3,
        )
        .await
    });
}

#[test]
fn other_peoples_migrations_take_slots_too() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let others = ["x", "y"].map(|name| Vm::new(name).migration(Migration::HANGS));
        s.add(others.into_iter().chain([s.vm("a")])).await?;
        for other in ["x", "y"] {
            let vmim = s.migrate(other).await?;
            s.infra
                .wait(kind::VMIM, &s.namespace, vmim.name(), |m| {
                    m.phase() == "Running"
                })
                .await?;
        }
        s.evict("a").await?;
        s.rests_in("a", "Queued/MigrationSlot").await?;
        let_migrate(&s, "x");
        s.reaches("a", "Migrated/Migrated").await.map(drop)
    });
}
