//! CAPK v0.1.10 and Cluster API at work all the time, as under `make conformance` they are.

use anyhow::ensure;
use decant_tests::{
    Object,
    capk::{DEADLINE, DELETE_FIRST, Owner, annotation},
    kubevirt::Boot,
    run, secs, stays,
};

use super::*;
use crate::support::NONE;

async fn unfenced(s: &Scenario) -> Result<Capk<'_>> {
    Capk::new(s, s.guest(), Release::V0_1_10).await
}

async fn ends(s: &Scenario, vm: &str) -> Result<Value> {
    s.wait_for(vm, |it| it.time("/status/finishedAt").is_ok())
        .await
}

/// Waits until the guest has these nodes and no others, all in service, and a Machine for each.
async fn settles_on(s: &Scenario, capk: &Capk<'_>, nodes: &[&str]) -> Result<()> {
    for node in nodes {
        s.guest().wait_in_service(node).await?;
    }
    eventually("no other node or Machine is left", async || {
        let machines = s.infra.list(capk.machine_kind, &s.namespace).await?;
        let all = s.guest().list(kind::NODE, "").await?;
        ensure!(machines.len() == nodes.len() && all.len() == nodes.len());
        Ok(())
    })
    .await
}

#[test]
fn left_to_itself_capk_deletes_a_vm_that_could_migrate_undrained_and_decant_writes_nothing() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = unfenced(&s).await?;
        capk.add(Vm::new("a")).await?;
        s.guest().block_drain("a").await?;
        capk.beside(async {
            s.drain(0)?.succeeds().await?;
            ends(&s, "a").await
        })
        .await?;
        assert_eq!(deleters(&s), ["capk-manager"]);
        assert_eq!(s.journal().deletions[0].pods, ["a"]);
        let mut writes = s.infra.requests(&s.install.namespace)?;
        writes
            .retain(|it| it.is_write() && it.namespace == s.namespace && it.user.contains("infra"));
        writes.retain(|it| it.resource != "events");
        assert!(writes.is_empty(), "{writes:?}");
        Ok(())
    });
}

#[test]
fn an_eviction_that_capk_began_cannot_end_behind_the_fence_and_decant_takes_it_over() {
    run(async {
        let s = scenario(json!({"mode": "Observe"})).await?;
        let capk = unfenced(&s).await?;
        capk.add(Vm::new("a")).await?;
        // CAPK drains the guest's node that has the host's name, so such a node keeps it busy.
        s.guest().add_node(&s.hosts[0]).await?;
        s.guest().block_drain(&s.hosts[0]).await?;
        s.mark_host(0).await?;
        capk.beside(async {
            capk.kubevirt_machine("a", |it| annotation(it, DEADLINE).is_some())
                .await?;
            capk.fence_off().await?;
            s.guest().unblock_drain(&s.hosts[0]).await?;
            s.guest()
                .wait_gone(kind::POD, &s.guest().namespace, &s.hosts[0])
                .await?;
            stays("CAPK's delete is refused", secs(5), async || {
                ensure!(!s.vmi("a").await?.terminating());
                Ok(())
            })
            .await?;

            s.change_policy(json!({"mode": "Act"})).await?;
            s.reaches("a", "Migrated").await?;
            capk.kubevirt_machine("a", |it| annotation(it, DEADLINE).is_none())
                .await
        })
        .await?;
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}

#[test]
fn a_machine_that_capk_failed_before_the_fence_is_replaced_and_the_evacuation_ends() {
    run(async {
        let s = scenario(json!({})).await?;
        let mut capk = unfenced(&s).await?;
        capk.health_check = true;
        capk.add(Vm::new("a").not_migratable()).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        capk.beside(async {
            capk.machine("a", Object::terminating).await?;
            capk.fence_off().await?;
            s.guest().unblock_drain("a").await?;
            ends(&s, "a").await?;
            settles_on(&s, &capk, &["a-next"]).await
        })
        .await
    });
}

#[test]
fn the_health_check_takes_a_machine_whose_vmi_someone_else_restarts() {
    run(async {
        let s = scenario(json!({})).await?;
        let mut capk = fenced(&s, Release::V0_1_10).await?;
        capk.health_check = true;
        capk.add(Vm::new("a").boot(Boot::NEVER)).await?;
        s.infra.delete(kind::VMI, &s.namespace, "a").await?;
        capk.beside(s.guest().wait_in_service("a-next")).await?;
        assert_eq!(capk.remediated(), ["a"]);
        Ok(())
    });
}

#[test]
fn a_finished_vmi_that_lingers_in_a_restart_costs_no_machine() {
    run(async {
        let s = scenario(json!({})).await?;
        let mut capk = fenced(&s, Release::V0_1_10).await?;
        capk.health_check = true;
        capk.add(Vm::new("a").not_migratable().run_strategy("RerunOnFailure"))
            .await?;
        hold_vmi(&s, "a", true).await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.wait_vmi("a", |vmi| vmi.phase() == "Succeeded").await?;
            stays("CAPK's failure is refused", secs(5), async || {
                let machine = capk.kubevirt_machine("a", |_| true).await?;
                ensure!(
                    machine.text("/status/failureMessage").is_empty(),
                    "{machine}"
                );
                Ok(())
            })
            .await?;
            hold_vmi(&s, "a", false).await?;
            s.reaches("a", "Restarted/Recovered").await?;
            settles_on(&s, &capk, &["a"]).await
        })
        .await?;
        assert_eq!(capk.remediated(), NONE);
        Ok(())
    });
}

#[test]
fn machines_come_and_go_behind_the_fence_while_a_node_drains() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::V0_1_10).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        capk.add(Vm::new("b").on(1)).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        capk.add(Vm::new("c").on(1)).await?;
        capk.edit_machine("b", json!({"annotations": {DELETE_FIRST: "yes"}}))
            .await?;
        capk.scale_by(Owner::Deployment, -1).await?;
        capk.beside(async {
            s.guest().wait_gone(kind::NODE, "", "b").await?;
            s.guest().unblock_drain("a").await?;
            s.reaches("a", "Restarted/Recovered").await?;
            settles_on(&s, &capk, &["a", "c"]).await
        })
        .await
    });
}

#[test]
fn a_scale_down_that_takes_the_draining_node_ends_its_evacuation() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::V0_1_10).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        capk.add(Vm::new("b").on(1)).await?;
        s.guest().block_drain("a").await?;
        let mut drain = s.drain(0)?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        capk.edit_machine("a", json!({"annotations": {DELETE_FIRST: "yes"}}))
            .await?;
        capk.scale_by(Owner::Deployment, -1).await?;
        capk.beside(async {
            capk.machine("a", Object::terminating).await?;
            s.guest().unblock_drain("a").await?;
            ends(&s, "a").await?;
            drain.succeeds().await?;
            settles_on(&s, &capk, &["b"]).await
        })
        .await
    });
}

#[test]
fn a_rollout_that_begins_during_a_drain_ends_and_so_does_every_evacuation() {
    run(async {
        let s = scenario(json!({"maxUnavailable": 1})).await?;
        let capk = fenced(&s, Release::V0_1_10).await?;
        let vms = ["a", "b"];
        for vm in vms {
            capk.add(Vm::new(vm).not_migratable()).await?;
            s.guest().block_drain(vm).await?;
        }
        let mut drain = s.drain(0)?;
        s.first_to_reach(&vms, "Draining/PodsBlocked").await?;
        capk.roll_out(&vms);
        capk.beside(async {
            s.guest().wait_in_service("a-next").await?;
            for vm in vms {
                s.guest().unblock_drain(vm).await?;
            }
            drain.succeeds().await?;
            settles_on(&s, &capk, &["a-next", "b-next"]).await?;
            tokio::try_join!(ends(&s, "a"), ends(&s, "b")).map(drop)
        })
        .await
    });
}

#[test]
fn no_machine_is_replaced_while_no_host_has_room_for_its_successor() {
    run(async {
        let s = scenario(json!({"timeouts": {"return": "3s"}})).await?;
        let mut capk = fenced(&s, Release::V0_1_10).await?;
        capk.health_check = true;
        capk.add(ephemeral("a")).await?;
        s.set_memory(1, "512Mi").await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.rests_in("a", "Waiting/NoRoom").await?;
            assert!(!capk.machine("a", |_| true).await?.terminating());
            s.set_memory(1, "1Ti").await?;
            is_replaced(&s, "a").await
        })
        .await
    });
}
