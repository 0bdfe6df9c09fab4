//! A VM is restarted only after migrating it has been tried properly.

use anyhow::{Result, ensure};
use decant_proto::v1::DiagnoseRequest;
use decant_tests::{
    Object, Scenario, eventually,
    kubevirt::{Migration, Vm},
    run, secs,
};
use serde_json::{Value, json};

use crate::support::*;

/// Checks that the VM left in its first VMI, and that its node is in service.
async fn was_never_restarted(s: &Scenario, before: &Value) -> Result<()> {
    s.reaches(before.name(), "Migrated").await?;
    s.guest().wait_in_service(before.name()).await?;
    let after = s.vmi(before.name()).await?;
    assert_eq!(
        (after.uid(), after.text("/status/nodeName")),
        (before.uid(), &*s.hosts[1])
    );
    assert_eq!(s.deleted(), NONE);
    Ok(())
}

#[test]
fn a_failed_migration_is_tried_again_under_a_new_name() {
    run(async {
        let s = Scenario::setup().start().await?;
        let before = s.add([s.vm("a").migration(Migration::FAILS_ONCE)]).await?;
        s.mark_host(0).await?;
        was_never_restarted(&s, &before[0]).await?;
        let tried = s.journal().migrations;
        assert!(
            matches!(&tried[..], [first, second] if first.name != second.name),
            "{tried:?}"
        );
        assert_eq!(cause(&s.evacuation("a").await?), "");
        Ok(())
    });
}

#[test]
fn the_policy_says_how_many_attempts_there_are() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"migrationAttempts": 3}))
            .start()
            .await?;
        s.add([s.vm("a").migration(Migration::FAILS)]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        assert_eq!(cause(&s.reaches("a", "Draining").await?), "MigrationFailed");
        assert_eq!(s.journal().migrations.len(), 3);
        Ok(())
    });
}

#[test]
fn a_migration_gets_kubevirts_own_timeout_unless_the_policy_sets_a_window() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let large = |name| s.vm(name).memory("64G").migration(Migration::HANGS);
        s.add([large("a"), large("b")]).await?;
        let warns = async || {
            let findings = s
                .api()
                .await?
                .diagnose(DiagnoseRequest {})
                .await?
                .into_inner()
                .findings;
            anyhow::Ok(
                findings
                    .iter()
                    .any(|it| !it.error && it.message.contains("KubeVirt's own timeout")),
            )
        };
        s.evict("a").await?;
        assert!(window(&s.reaches("a", "Migrating").await?)? > secs(64 * 150));
        assert!(!warns().await?);

        s.change_policy(json!({"timeouts": {"migration": "20m"}}))
            .await?;
        eventually("doctor warns of the short window", async || {
            ensure!(warns().await?);
            Ok(())
        })
        .await?;
        s.evict("b").await?;
        assert_eq!(window(&s.reaches("b", "Migrating").await?)?, secs(1200));
        Ok(())
    });
}

#[test]
fn a_drain_that_has_waited_is_preceded_by_another_attempt() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"migrationAttempts": 1}))
            .start()
            .await?;
        let before = s.add([s.vm("a").migration(Migration::FAILS_ONCE)]).await?;
        s.guest().block_drain("a").await?;
        s.guest().set_hold("a", true).await?;
        s.mark_host(0).await?;
        let fell_back = s
            .reaches("a", "Waiting")
            .await?
            .time("/status/fallback/at")?;
        // A wait of under 15 s does not count.
        sleep_until(fell_back + secs(16)).await;
        s.guest().set_hold("a", false).await?;
        was_never_restarted(&s, &before[0]).await
    });
}

async fn migrates_after_its_drain(policy: Value, vm: fn(Vm) -> Vm) -> Result<()> {
    let s = Scenario::setup().policy(policy).start().await?;
    let before = s.add([vm(s.vm("a"))]).await?;
    s.guest().block_drain("a").await?;
    s.mark_host(0).await?;
    s.reaches("a", "Draining/PodsBlocked").await?;
    s.wait_no_migration().await?;
    let_migrate(&s, "a");
    s.guest().unblock_drain("a").await?;
    was_never_restarted(&s, &before[0]).await
}

#[test]
fn a_vm_whose_hotplugged_volume_detaches_in_the_drain_is_migrated() {
    run(migrates_after_its_drain(json!({}), |vm| {
        vm.with_hotplugged_volume(secs(1))
    }));
}

#[test]
fn a_vm_whose_memory_is_quiet_after_the_drain_is_migrated() {
    let policy = json!({"timeouts": {"migration": "6s"}});
    run(migrates_after_its_drain(policy, |vm| {
        vm.migration(Migration::HANGS)
    }));
}
