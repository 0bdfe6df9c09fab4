//! A node counts against the budget until it or its replacement serves, or its pool no longer asks for it.

use decant_tests::{
    Object,
    capk::{DELETE_FIRST, Owner},
    kind,
    kubevirt::{Boot, Vm},
    run, secs, stays,
};
use serde_json::json;

use super::*;
use crate::support::NONE;

/// Two workers that cannot migrate, under a budget of one. `a` is evicted, and `b` is not yet.
async fn a_goes_first(s: &Scenario, a: Vm) -> Result<Capk<'_>> {
    let capk = fenced(s, Release::Main).await?;
    capk.add(a.not_migratable()).await?;
    capk.add(Vm::new("b").not_migratable()).await?;
    s.synced().await?;
    s.infra.set_cordon(&s.hosts[0], true).await?;
    s.evict("a").await?;
    Ok(capk)
}

/// Evicts `b`, and checks that it waits for the budget.
async fn b_waits(s: &Scenario) -> Result<()> {
    s.evict("b").await?;
    s.rests_in("b", "Waiting/Budget").await?;
    assert!(!s.guest().is_cordoned("b").await?);
    Ok(())
}

async fn ended(s: &Scenario, vm: &str) -> Result<Value> {
    s.wait_for(vm, |it| it.time("/status/finishedAt").is_ok())
        .await
}

#[test]
fn a_slot_is_kept_when_the_health_check_deletes_an_overdue_machine() {
    run(async {
        let s = scenario(json!({"maxUnavailable": 1, "timeouts": {"return": "3s"}})).await?;
        let mut capk = a_goes_first(&s, Vm::new("a").boot(Boot::NEVER)).await?;
        capk.health_check = true;
        capk.stall_provisioning(true);
        capk.beside(async {
            capk.machine("a-next", |_| true).await?;
            assert_eq!(capk.remediated(), ["a"]);
            assert_eq!(s.guest().find(kind::NODE, "", "a").await?, None);
            b_waits(&s).await?;

            s.change_policy(json!({"timeouts": {"return": "1h"}}))
                .await?;
            capk.stall_provisioning(false);
            ended(&s, "a").await?;
            s.reaches("b", "Restarted/Recovered").await.map(drop)
        })
        .await
    });
}

#[test]
fn a_machine_that_has_no_node_yet_counts_as_down() {
    run(async {
        let s = scenario(json!({"maxUnavailable": 1})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(Vm::new("a").on(1)).await?;
        capk.add(Vm::new("b").not_migratable()).await?;
        capk.stall_provisioning(true);
        capk.delete_machine("a").await?;
        capk.beside(async {
            capk.machine("a-next", |_| true).await?;
            s.infra.set_cordon(&s.hosts[0], true).await?;
            b_waits(&s).await?;
            capk.stall_provisioning(false);
            s.reaches("b", "Restarted/Recovered").await.map(drop)
        })
        .await
    });
}

#[test]
fn a_scale_down_ends_the_wait_for_a_replacement() {
    run(async {
        let s = scenario(json!({"maxUnavailable": 1, "fallback": "Replace"})).await?;
        let capk = a_goes_first(&s, Vm::new("a")).await?;
        capk.stall_provisioning(true);
        capk.beside(async {
            capk.machine("a-next", |_| true).await?;
            b_waits(&s).await?;
            capk.scale_by(Owner::Deployment, -1).await?;
            ended(&s, "a").await?;
            s.reaches("b", "Restarting").await.map(drop)
        })
        .await
    });
}

#[test]
fn a_successor_that_a_rollout_made_beforehand_ends_the_wait() {
    run(async {
        let s =
            scenario(json!({"maxUnavailable": 1, "fallback": "Replace", "notice": "1h"})).await?;
        let capk = a_goes_first(&s, Vm::new("a")).await?;
        capk.stall_provisioning(true);
        capk.roll_out(&["a"]);
        capk.beside(capk.machine("a-next", |_| true)).await?;

        // The rollout cannot go on, so it is Decant that deletes the old Machine, and no newer one comes.
        s.change_policy(json!({"maxUnavailable": 2, "notice": "0s"}))
            .await?;
        capk.machine("a", Object::terminating).await?;
        capk.stall_provisioning(false);
        let ended = capk.beside(s.reaches("a", "Replaced")).await?;
        let message = ended.text("/status/message");
        assert!(message.contains("that it asks for"), "{message}");
        Ok(())
    });
}

#[test]
fn a_node_that_cluster_api_is_deleting_is_not_uncordoned() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        capk.edit_machine("a", json!({"annotations": {DELETE_FIRST: ""}}))
            .await?;
        capk.scale_by(Owner::Deployment, -1).await?;
        capk.beside(capk.machine("a", Object::terminating)).await?;

        // Cluster API is not running, so nothing would put the cordon back.
        s.infra.set_cordon(&s.hosts[0], false).await?;
        ended(&s, "a").await?;
        stays("the node is cordoned", secs(2), async || {
            anyhow::ensure!(s.guest().is_cordoned("a").await?);
            Ok(())
        })
        .await?;
        s.guest().unblock_drain("a").await?;
        capk.beside(s.guest().wait_gone(kind::NODE, "", "a")).await
    });
}

#[test]
fn no_machine_is_deleted_while_anything_above_it_is_paused() {
    run(async {
        let s = scenario(json!({"notice": "1h"})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(ephemeral("a")).await?;
        s.synced().await?;
        let planned = async |replaced: bool| {
            eventually(&format!("the plan replaces it: {replaced}"), async || {
                let action = planned(&s).await?.action();
                anyhow::ensure!((action == PlannedAction::Replace) == replaced, "{action:?}");
                Ok(())
            })
            .await
        };
        for owner in [Owner::Cluster, Owner::Deployment, Owner::Set] {
            planned(true).await?;
            capk.set_paused(owner, true).await?;
            planned(false).await?;
            if owner != Owner::Set {
                capk.set_paused(owner, false).await?;
            }
        }

        s.change_policy(json!({"notice": "0s"})).await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Waiting/CannotStart").await?;
        assert!(!capk.machine("a", |_| true).await?.terminating());
        assert_eq!(s.deleted(), NONE);
        capk.set_paused(Owner::Set, false).await?;
        capk.beside(is_replaced(&s, "a")).await
    });
}
