//! Standing in line for one of KubeVirt's slots is no failure, and nor is Decant's own outage.

use anyhow::Result;
use decant_tests::{
    Object, Scenario, kind,
    kubevirt::{Migration, Settings, Vm},
    run, secs,
};
use serde_json::json;
use tokio::time::sleep;

use crate::support::*;

async fn all_migrate(s: &Scenario, vms: &[&str]) -> Result<()> {
    for vm in vms {
        let evacuation = s.reaches(vm, "Migrated/Migrated").await?;
        assert_eq!(cause(&evacuation), "", "{vm}");
    }
    assert_eq!(s.deleted(), NONE);
    Ok(())
}

#[test]
fn long_healthy_migrations_do_not_stall_the_line() {
    run(async {
        let policy = json!({"timeouts": {"stall": "2s"}});
        let s = Scenario::setup().guests(0).policy(policy).start().await?;
        let (long, queued) = (["x", "y"], ["a", "b", "c"]);
        s.add(long.map(|vm| s.vm(vm).migration(Migration::HANGS)))
            .await?;
        s.add(queued.map(|vm| s.vm(vm))).await?;
        for vm in long {
            s.evict(vm).await?;
            s.reaches(vm, "Migrating").await?;
        }
        s.mark_host(0).await?;
        sleep(secs(8)).await;
        assert_eq!(s.journal().migrations.len(), 2);
        long.iter().for_each(|vm| let_migrate(&s, vm));
        all_migrate(&s, &["x", "y", "a", "b", "c"]).await
    });
}

#[test]
fn a_vmim_that_kubevirts_own_evacuations_overtake_does_not_time_out() {
    run(async {
        let policy = json!({"timeouts": {"submission": "20s"}});
        let s = Scenario::setup().guests(0).policy(policy).start().await?;
        let others = ["x", "y", "z"];
        s.add(others.map(|vm| {
            Vm::new(vm)
                .evacuated_by_kubevirt()
                .migration(Migration::HANGS)
        }))
        .await?;
        s.add([s.vm("a").migration(Migration::NEVER_STARTS)])
            .await?;
        s.evict("a").await?;
        let submitted = s.reaches("a", "Submitted").await?;
        s.mark_host(0).await?;
        s.wait_running(2).await?;
        let_migrate(&s, "a");
        sleep_until(deadline(&submitted)? + secs(2)).await;
        assert_eq!(s.vmis_on(&s.hosts[..1]), 4);
        others.iter().for_each(|vm| let_migrate(&s, vm));
        all_migrate(&s, &["a"]).await
    });
}

#[test]
fn a_vmim_that_a_quota_holds_up_says_so_and_takes_no_slot() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let held = ["x", "y"];
        s.add(held.map(|vm| s.vm(vm).migration(Migration::OVER_QUOTA)))
            .await?;
        s.add([s.vm("a")]).await?;
        for vm in held {
            s.evict(vm).await?;
            let evacuation = s.reaches(vm, "Submitted/MigrationHeldUp").await?;
            assert!(
                evacuation.text("/status/message").contains("ResourceQuota"),
                "{evacuation}"
            );
        }
        s.mark_host(0).await?;
        all_migrate(&s, &["a"]).await?;
        held.iter().for_each(|vm| let_migrate(&s, vm));
        all_migrate(&s, &held).await
    });
}

#[test]
fn a_line_that_waited_out_the_deciders_outage_still_goes_a_slot_at_a_time() {
    run(async {
        let policy = json!({"timeouts": {"stall": "6s"}});
        let mut s = Scenario::setup().guests(0).policy(policy).start().await?;
        let names: Vec<_> = (0..14).map(|index| format!("vm-{index}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        s.add(names.iter().map(|vm| s.vm(vm).migration(Migration::HANGS)))
            .await?;
        s.mark_host(0).await?;
        for vm in &names {
            s.wait_count(vm, 1).await?;
        }
        s.wait_running(2).await?;
        s.decider.terminate().await?;
        for vm in &names {
            s.change(vm, |vm| vm.migration = Migration::taking(secs(1)));
        }
        sleep(secs(13)).await;
        s.decider.restart().await?;
        all_migrate(&s, &names).await?;
        assert_eq!(
            s.journal().most_in_flight,
            Settings::default().migrations_per_host
        );
        Ok(())
    });
}

#[test]
fn a_pdb_that_opened_while_only_the_decider_was_down_gets_its_eviction() {
    run(async {
        let policy = json!({"timeouts": {"drain": "20s"}});
        let mut s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        let blocked = s.reaches("a", "Draining/PodsBlocked").await?;
        s.decider.terminate().await?;
        s.guest().unblock_drain("a").await?;
        sleep_until(deadline(&blocked)? + secs(2)).await;
        s.guest().get(kind::POD, &s.guest().namespace, "a").await?;
        s.decider.restart().await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        Ok(())
    });
}
