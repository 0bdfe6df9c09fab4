//! Which marks Decant acts on.

use anyhow::Result;
use decant_tests::{
    Guest, Object, Scenario, kind,
    kubevirt::{Infra, Migration, Pool, Settings, Vm},
    run,
};
use serde_json::json;

use crate::support::*;

#[test]
fn a_vmi_that_is_not_external_not_marked_terminating_or_of_no_guest_is_left_alone() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let live = s
            .vm("live")
            .with_vmi(json!({"spec": {"evictionStrategy": "LiveMigrate"}}));
        s.add([
            live,
            s.vm("unmarked"),
            s.vm("ending"),
            Vm::new("foreign"),
            s.vm("ours"),
        ])
        .await?;
        s.change("ending", |vm| vm.shutdown = None);
        s.infra.delete(kind::VMI, &s.namespace, "ending").await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        for vm in ["live", "ending", "foreign", "ours"] {
            s.evict(vm).await?;
        }
        s.reaches("ours", "Migrated").await?;
        assert_eq!(s.evacuations().await?.len(), 1);
        Ok(())
    });
}

/// As when a migration ends between KubeVirt's read of the VMI and its write of the mark.
async fn mark_for_the_other_host(s: &Scenario) -> Result<()> {
    s.add([s.vm("a").not_migratable()]).await?;
    let mark = json!({"status": {"evacuationNodeName": s.hosts[1]}});
    s.infra
        .patch(kind::VMI, &s.namespace, "a", mark)
        .await
        .map(drop)
}

#[test]
fn a_mark_that_names_another_host_is_cleared() {
    run(async {
        let s = Scenario::setup().start().await?;
        mark_for_the_other_host(&s).await?;
        s.wait_unmarked("a").await?;
        s.leaves_alone("a").await
    });
}

#[test]
fn a_stray_mark_that_cannot_be_cleared_counts_once_the_real_host_is_cordoned() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.configure(Settings {
            evacuate_cancel: false,
            ..Settings::default()
        });
        mark_for_the_other_host(&s).await?;
        s.leaves_alone("a").await?;
        s.drain(0)?.succeeds().await?;
        assert_eq!(
            s.reaches("a", "Restarted/Recovered")
                .await?
                .text("/spec/host"),
            s.hosts[0]
        );
        Ok(())
    });
}

async fn restarts_only_once_cordoned(s: &Scenario) -> Result<()> {
    s.reaches("moves", "Migrated").await?;
    s.rests_in("fails", "Waiting/HostNotCordoned").await?;
    assert_eq!(s.guest().cordoned().await?, NONE);
    s.infra.set_cordon(&s.hosts[0], true).await?;
    s.reaches("fails", "Restarted/Recovered").await.map(drop)
}

#[test]
fn a_mark_from_before_decant_may_migrate_but_restarts_only_once_the_host_is_cordoned() {
    run(async {
        let pool = Pool::new(&Infra::shared().await?, 2).await?;
        let guest = Guest::lease().await?;
        pool.add_vms([
            Vm::new("moves").of(&guest),
            Vm::new("fails").of(&guest).migration(Migration::FAILS),
        ])
        .await?;
        for vm in ["moves", "fails"] {
            pool.evict(vm).await?;
        }
        let s = Scenario::setup()
            .with_pool(pool)
            .with_guests(vec![guest])
            .start()
            .await?;
        restarts_only_once_cordoned(&s).await
    });
}

#[test]
fn the_descheduler_may_migrate_a_vm_but_not_restart_one() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("moves"), s.vm("fails").migration(Migration::FAILS)])
            .await?;
        for vm in ["moves", "fails"] {
            s.evict_as_descheduler(vm).await?;
        }
        restarts_only_once_cordoned(&s).await
    });
}

#[test]
fn observing_changes_nothing_and_windows_start_when_acting_starts() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"mode": "Observe"}))
            .start()
            .await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        s.mark_host(0).await?;
        for vm in ["a", "b"] {
            assert_eq!(
                s.rests_in(vm, "Waiting/Observing")
                    .await?
                    .text("/status/deadline"),
                ""
            );
        }
        let mut writes = s.infra.requests(&s.install.namespace)?;
        writes.retain(|request| request.user.contains("infra"));
        writes.extend(s.guest().requests(&s.guest().namespace)?);
        writes.retain(|request| request.is_write());
        assert!(writes.is_empty(), "{writes:?}");

        s.change_policy(json!({"mode": "Act"})).await?;
        s.reaches("a", "Migrated").await?;
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}
