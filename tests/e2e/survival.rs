//! The guest survives: its quorum and its budget hold at the delete, and its last member stays.

use anyhow::{Result, ensure};
use decant_proto::v1::ForceRequest;
use decant_tests::{Object, Scenario, kind, run, secs, stays};
use serde_json::{Value, json};

use crate::support::*;

const MEMBERS: [&str; 3] = ["a", "b", "c"];

/// Waits for a reason, in whichever phase, and checks that no further VMI is deleted under it.
async fn is_held(s: &Scenario, vm: &str, reason: &str, deleted: &[&str]) -> Result<Value> {
    let evacuation = s.wait_for(vm, |e| e["status"]["reason"] == reason).await?;
    stays("no other VMI is deleted", secs(3), async || {
        ensure!(s.deleted() == deleted, "{:?}", s.deleted());
        Ok(())
    })
    .await?;
    Ok(evacuation)
}

/// The member `a` drains behind a PDB, and then `b` dies.
async fn drains_while_another_member_dies(policy: Value) -> Result<Scenario> {
    let s = Scenario::setup().hosts(4).policy(policy).start().await?;
    s.add((0..3).map(|host| {
        s.vm(MEMBERS[host])
            .not_migratable()
            .control_plane()
            .on(host)
    }))
    .await?;
    s.guest().block_drain("a").await?;
    s.mark_host(0).await?;
    s.wait_for("a", |e| e["status"]["drain"]["blockers"][0]["pdb"] == "a")
        .await?;
    s.guest().halt_node("b").await?;
    // Nodes are reported in order, so once the decider counts this one it knows of the halt.
    s.add([s.vm("worker").on(3)]).await?;
    Ok(s)
}

#[test]
fn a_drained_member_is_not_deleted_while_another_is_down() {
    run(async {
        let s = drains_while_another_member_dies(json!({"maxUnavailable": "100%"})).await?;
        s.guest().unblock_drain("a").await?;
        s.guest()
            .wait_gone(kind::POD, &s.guest().namespace, "a")
            .await?;
        is_held(&s, "a", "Quorum", &NONE).await?;
        s.guest().add_node("b").await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        Ok(())
    });
}

#[test]
fn the_end_of_the_window_overrides_neither_quorum_nor_a_pdb_while_a_member_is_down() {
    run(async {
        let policy = json!({"maxUnavailable": "100%", "onDrainTimeout": "Hold", "timeouts": {"drain": "2s"}});
        let s = drains_while_another_member_dies(policy).await?;
        sleep_until(deadline(&s.evacuation("a").await?)?).await;
        s.change_policy(json!({"onDrainTimeout": "Force"})).await?;
        is_held(&s, "a", "Quorum", &NONE).await?;
        assert!(
            !s.guest()
                .get(kind::POD, &s.guest().namespace, "a")
                .await?
                .terminating()
        );
        s.guest().add_node("b").await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_drained_worker_is_not_deleted_while_another_node_fills_the_budget() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": 1}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable(), s.vm("b").on(1)]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        s.guest().halt_node("b").await?;
        s.add([s.vm("c").on(1)]).await?;
        s.guest().unblock_drain("a").await?;
        is_held(&s, "a", "Budget", &NONE).await?;
        s.guest().add_node("b").await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn nodes_that_the_tenant_cordoned_and_that_still_run_pods_go_a_budget_at_a_time() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": 1}))
            .start()
            .await?;
        let mut left = vec!["a", "b", "c"];
        s.add(left.iter().map(|vm| slow_to_return(&s, vm))).await?;
        for node in &left {
            s.guest().add_pod(node, node, json!({})).await?;
            s.guest().set_cordon(node, true).await?;
        }
        s.add([s.vm("d").on(1)]).await?;
        s.mark_host(0).await?;
        let mut deleted = vec![];
        while !left.is_empty() {
            let next = s.first_to_reach(&left, "Restarting/AwaitingNode").await?;
            left.retain(|vm| *vm != next);
            deleted.push(next);
            for vm in &left {
                is_held(&s, vm, "Budget", &deleted).await?;
                assert_eq!(s.guest().pods_on(vm).await?.len(), 1);
            }
            let_boot(&s, next);
            s.reaches(next, "Restarted/Recovered").await?;
            assert_drained_first(&s, next);
        }
        assert_eq!(s.guest().cordoned().await?, ["a", "b", "c"]);
        Ok(())
    });
}

#[test]
fn nodes_whose_only_role_is_etcd_go_one_at_a_time_though_the_budget_allows_two() {
    run(async {
        let s = Scenario::setup().start().await?;
        for worker in 0..9 {
            s.guest().add_node(&format!("worker-{worker}")).await?;
        }
        let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/etcd": "true"}}});
        let member = |name, host| slow_to_return(&s, name).with_node(role.clone()).on(host);
        s.add([member("a", 0), member("b", 0), member("c", 1)])
            .await?;
        s.mark_host(0).await?;
        let first = s
            .first_to_reach(&["a", "b"], "Restarting/AwaitingNode")
            .await?;
        let second = if first == "a" { "b" } else { "a" };
        is_held(&s, second, "Quorum", &[first]).await?;
        assert_eq!(s.guest().cordoned().await?, [first]);
        for vm in [first, second] {
            let_boot(&s, vm);
            s.reaches(vm, "Restarted/Recovered").await?;
        }
        Ok(())
    });
}

#[test]
fn the_last_member_on_a_disk_that_a_restart_wipes_goes_only_by_force() {
    run(async {
        let policy = json!({"timeouts": {"drain": "1s", "stall": "1s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        let volumes = json!([{"name": "root", "containerDisk": {"image": "none"}}]);
        let member = s.vm("a").not_migratable().control_plane();
        s.add([
            member.with_vmi(json!({"spec": {"volumes": volumes}})),
            s.vm("worker").on(1),
        ])
        .await?;
        let plan = s.decant(&["plan", &s.hosts[0]]).await?;
        assert_eq!(plan.code, Some(3), "{}", plan.stdout);

        s.mark_host(0).await?;
        let evacuation = is_held(&s, "a", "LastMember", &NONE).await?;
        assert_eq!(evacuation["status"]["alert"], true);
        assert_eq!(s.guest().cordoned().await?, NONE);
        let force = ForceRequest {
            target: "a".into(),
            reason: "the tenant agrees".into(),
            skip_drain: false,
        };
        s.api().await?.force(force).await?;
        s.wait_empty(0).await?;
        assert_eq!(s.deleted(), ["a"]);
        Ok(())
    });
}
