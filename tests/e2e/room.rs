//! No VM is taken down unless a host will take it and KubeVirt will start it.

use anyhow::{Result, ensure};
use decant_tests::{Object, Scenario, eventually, run, secs, stays};
use serde_json::json;

use crate::support::*;

/// Less than the 1Gi of a VM.
const FULL: &str = "512Mi";
/// Enough for one, with the 322Mi that the real KubeVirt adds to its pod, and not for two.
const ONE_PLACE: &str = "1536Mi";

/// Waits until `decant plan` of some hosts exits so, and says this.
async fn plan_says(s: &Scenario, hosts: &[usize], code: i32, words: &str) -> Result<()> {
    let hosts = hosts.iter().map(|host| s.hosts[*host].as_str());
    let args: Vec<_> = ["plan"].into_iter().chain(hosts).collect();
    eventually(&format!("the plan says {words:?}"), async || {
        let plan = s.decant(&args).await?;
        ensure!(
            plan.code == Some(code) && plan.stdout.contains(words),
            "{:?}: {}{}",
            plan.code,
            plan.stdout,
            plan.stderr
        );
        Ok(())
    })
    .await
}

/// Checks that a VM is left running, with an alert that has this reason and these words.
async fn is_kept(s: &Scenario, vm: &str, reason: &str, words: &str) -> Result<()> {
    s.wait_for(vm, |it| {
        it["status"]["reason"] == reason
            && it["status"]["alert"] == true
            && it.text("/status/message").contains(words)
    })
    .await?;
    stays("it is not deleted", secs(2), async || {
        ensure!(!s.deleted().iter().any(|deleted| deleted == vm));
        Ok(())
    })
    .await
}

#[test]
fn without_room_a_vm_keeps_serving_and_goes_on_by_itself_when_room_appears() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.set_memory(1, FULL).await?;
        plan_says(&s, &[0], 3, "short of memory").await?;
        s.mark_host(0).await?;
        is_kept(&s, "a", "NoRoom", "1 short of memory (it needs 1").await?;
        assert_eq!(s.guest().cordoned().await?, NONE);

        s.set_memory(1, ONE_PLACE).await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        Ok(())
    });
}

#[test]
fn a_plan_is_blocked_when_its_hosts_together_leave_no_room() {
    run(async {
        let s = Scenario::setup().hosts(3).start().await?;
        s.add([s.vm("a").not_migratable(), s.vm("b").not_migratable().on(1)])
            .await?;
        s.set_memory(2, ONE_PLACE).await?;
        plan_says(&s, &[0], 0, "restart").await?;
        plan_says(&s, &[1], 0, "restart").await?;
        plan_says(&s, &[0, 1], 3, "short of memory").await?;
        plan_says(&s, &[0, 1, 2], 3, "being drained").await
    });
}

#[test]
fn room_that_goes_during_the_drain_stops_the_delete_even_at_the_deadline() {
    run(async {
        let policy = json!({"timeouts": {"drain": "8s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        let draining = s.reaches("a", "Draining").await?;
        s.set_taint(1, Some("ToBeDeletedByClusterAutoscaler"))
            .await?;
        sleep_until(deadline(&draining)?).await;
        is_kept(&s, "a", "NoRoom", "being drained").await?;

        s.set_taint(1, None).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn of_several_vms_only_as_many_go_as_there_are_places() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        let names = ["a", "b", "c"];
        s.add(names.map(|name| s.vm(name).not_migratable())).await?;
        s.set_memory(1, ONE_PLACE).await?;
        s.mark_host(0).await?;
        let first = s.first_to_reach(&names, "Restarted/Recovered").await?;
        for other in names.into_iter().filter(|name| *name != first) {
            is_kept(&s, other, "NoRoom", "short of memory").await?;
        }
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn a_vm_that_fits_anywhere_does_not_take_the_only_host_of_one_that_is_down() {
    run(async {
        let policy = json!({"maxUnavailable": "100%"});
        let s = Scenario::setup().hosts(3).policy(policy).start().await?;
        let avoided =
            json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [s.hosts[2]]});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [avoided]}]});
        let affinity =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
        let picky = s
            .vm("picky")
            .not_migratable()
            .with_vmi(json!({"spec": {"affinity": affinity}}));
        s.add([picky, s.vm("restarts").not_migratable(), s.vm("migrates")])
            .await?;
        // The scheduler would choose the emptier host, which holds one VM.
        let two = 2 * s.memory_of("picky").await?;
        s.set_memory(1, &(two - 1).to_string()).await?;
        s.set_memory(2, &two.to_string()).await?;
        s.change("picky", |vm| vm.shutdown = None);
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("picky").await?;
        s.wait_vmi("picky", Object::terminating).await?;

        s.evict("restarts").await?;
        s.evict("migrates").await?;
        s.wait_for("restarts", |it| {
            it.text("/status/message").contains("/picky has a host")
        })
        .await?;
        assert_eq!(
            (s.deleted(), s.journal().migrations.len()),
            (vec!["picky".to_owned()], 0)
        );

        s.change("picky", |vm| vm.shutdown = Some(secs(0)));
        s.reaches("picky", "Restarted/Recovered").await?;
        s.reaches("restarts", "Restarted/Recovered").await?;
        s.reaches("migrates", "Migrated").await.map(drop)
    });
}

#[test]
fn stop_in_place_treats_a_vm_without_room_as_pinned() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"onNoRoom": "StopInPlace"}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.set_memory(1, FULL).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarting/AwaitingHost").await?;
        s.wait_empty(0).await?;
        assert_drained_first(&s, "a");
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_pinned_vm_is_stopped_in_place_without_trying_a_migration() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        let selector = json!({"nodeSelector": {"kubernetes.io/hostname": s.hosts[0]}});
        let file = json!({"volumes": [{"name": "root", "hostDisk": {"path": "/disk.img", "type": "Disk"}}]});
        s.add([
            s.vm("selector").with_vmi(json!({"spec": selector})),
            s.vm("file").with_vmi(json!({"spec": file})),
        ])
        .await?;
        // The stand-in's pods mount nothing, so only a cordon keeps the VM off the other host.
        s.infra.set_cordon(&s.hosts[1], true).await?;
        s.mark_host(0).await?;
        s.reaches("selector", "Restarting/AwaitingHost").await?;
        s.reaches("file", "Restarting/AwaitingHost").await?;
        assert!(s.journal().migrations.is_empty());
        Ok(())
    });
}

#[test]
fn a_migratable_vm_without_room_is_migrated_when_room_comes_back() {
    run(async {
        let policy = json!({"timeouts": {"stall": "2s", "drain": "1s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        s.set_unschedulable_timeout(secs(1));
        s.add([s.vm("a")]).await?;
        s.set_memory(1, FULL).await?;
        s.mark_host(0).await?;
        is_kept(&s, "a", "NoRoom", "short of memory").await?;
        // Long enough for the line to stall, and for a target pod to be given up.
        tokio::time::sleep(secs(5)).await;
        s.set_memory(1, ONE_PLACE).await?;
        s.reaches("a", "Migrated").await?;
        let writes = s
            .guest()
            .requests(&s.guest().namespace)?
            .into_iter()
            .filter(|it| it.is_write() && it.resource != "events");
        assert_eq!((s.deleted().len(), writes.count()), (0, 0));
        Ok(())
    });
}

#[test]
fn where_pods_cannot_be_seen_the_plan_says_so_and_the_evacuation_goes_on() {
    run(async {
        let s = crate::role_only::scenario().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.set_memory(1, FULL).await?;
        plan_says(&s, &[0], 0, "unchecked: no right").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarting").await?;
        s.wait_empty(0).await
    });
}

#[test]
fn a_vm_whose_volumes_are_being_changed_is_neither_drained_nor_deleted() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.set_changing_volumes("a", true).await?;
        plan_says(&s, &[0], 3, "changing its volumes").await?;
        s.mark_host(0).await?;
        is_kept(&s, "a", "CannotStart", "changing its volumes").await?;
        assert_eq!(s.guest().cordoned().await?, NONE);

        s.set_changing_volumes("a", false).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        s.set_changing_volumes("a", true).await?;
        s.guest().unblock_drain("a").await?;
        is_kept(&s, "a", "CannotStart", "changing its volumes").await?;

        s.set_changing_volumes("a", false).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}
