//! The fallback: drain the node, delete the VMI, and uncordon once it is back.

use anyhow::Result;
use decant_tests::{
    Object, Scenario, eventually,
    harness::Program,
    kind,
    kubevirt::{Boot, WhileDown},
    run,
};
use serde_json::json;

use crate::support::*;

#[test]
fn a_vm_that_cannot_migrate_is_drained_restarted_and_uncordoned() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable(), s.vm("b").on(1)]).await?;
        s.guest().add_deployment("web", 4).await?;
        s.guest().add_pdb("web", 3).await?;
        s.drain(0)?.succeeds().await?;

        assert_eq!(
            cause(&s.reaches("a", "Restarted/Recovered").await?),
            "NotMigratable"
        );
        assert_drained_first(&s, "a");
        assert!(s.journal().migrations.is_empty());
        assert_eq!(s.vmi("a").await?.text("/status/nodeName"), s.hosts[1]);
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn a_blocking_pdb_is_overridden_at_the_end_of_the_window_under_force() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"timeouts": {"drain": "12s"}}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        let blocked = s.reaches("a", "Draining/PodsBlocked").await?;
        s.reaches("a", "Restarted/Recovered").await?;
        let half_way = deadline(&blocked)? - window(&blocked)? / 2;
        assert!(s.journal().deletions[0].at >= half_way);
        Ok(())
    });
}

#[test]
fn a_blocking_pdb_is_never_overridden_under_hold() {
    run(async {
        let policy = json!({"timeouts": {"drain": "3s"}, "onDrainTimeout": "Hold"});
        let s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        assert_eq!(
            s.rests_in("a", "Draining/DrainTimeout").await?["status"]["alert"],
            true
        );
        assert!(
            !s.guest()
                .get(kind::POD, &s.guest().namespace, "a")
                .await?
                .terminating()
        );
        assert_eq!(s.deleted(), NONE);

        s.guest().unblock_drain("a").await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        Ok(())
    });
}

#[test]
fn a_guest_node_named_like_the_host_is_not_mistaken_for_the_vms_own() {
    run(async {
        let s = Scenario::setup().start().await?;
        let namesake = &s.hosts[0];
        s.guest().add_node(namesake).await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().add_pod("bystander", namesake, json!({})).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        let requests = s.guest().requests(&s.guest().namespace)?;
        assert!(
            !requests
                .iter()
                .any(|r| r.is_write() && [namesake, "bystander"].contains(&&*r.name))
        );
        Ok(())
    });
}

#[test]
fn the_node_is_found_by_override_provider_id_name_or_hostname() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        let unlinked = |vm, node| {
            let node = json!({"metadata": {"name": node}, "spec": {"providerID": null}});
            s.vm(vm).not_migratable().with_node(node)
        };
        let annotated = json!({"metadata": {"annotations": {"decant.dev/node-name": "chosen"}}});
        s.add([
            unlinked("a", "chosen").with_vmi(annotated),
            s.vm("b")
                .not_migratable()
                .with_node(json!({"metadata": {"name": "provided"}})),
            unlinked("c", "c"),
            unlinked("d", "hosted").with_vmi(json!({"spec": {"hostname": "hosted"}})),
        ])
        .await?;
        s.mark_host(0).await?;
        for (vm, node) in [
            ("a", "chosen"),
            ("b", "provided"),
            ("c", "c"),
            ("d", "hosted"),
        ] {
            assert_eq!(
                s.reaches(vm, "Restarted/Recovered")
                    .await?
                    .text("/status/node/name"),
                node
            );
            assert_drained_first(&s, vm);
        }
        Ok(())
    });
}

#[test]
fn no_matching_node_and_several_never_count_as_drained() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        let twin = json!({"metadata": {"name": "twin"}, "spec": {"providerID": "kubevirt://b"}});
        s.guest().boot_node(twin, "192.0.2.2").await?;
        let stranger = json!({"metadata": {"name": "stranger"}, "spec": {"providerID": null}});
        s.add([
            s.vm("a").not_migratable().with_node(stranger),
            s.vm("b").not_migratable().on(1),
        ])
        .await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Draining/NodeNotFound").await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.reaches("a", "Cancelled").await?;
        s.mark_host(1).await?;
        s.rests_in("b", "Draining/NodeAmbiguous").await?;
        assert_eq!(s.deleted(), NONE);
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn the_cordon_stays_until_the_node_is_ready_from_a_new_boot() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"timeouts": {"return": "2s"}}))
            .start()
            .await?;
        let unnoticed = Boot {
            while_down: WhileDown::Unnoticed,
            ..Boot::NEVER
        };
        s.add([s.vm("a").not_migratable().boot(unnoticed)]).await?;
        s.mark_host(0).await?;
        s.wait_empty(0).await?;
        s.wait_vmi("a", |vmi| vmi.phase() == "Running" && !vmi.terminating())
            .await?;
        assert_eq!(
            s.rests_in("a", "Restarting/Overdue").await?["status"]["alert"],
            true
        );
        assert_eq!(s.guest().cordoned().await?, ["a"]);
        let_boot(&s, "a");
        s.reaches("a", "Restarted/Recovered").await?;
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn a_node_that_is_deleted_and_registers_again_ends_in_service() {
    run(async {
        let s = Scenario::setup().start().await?;
        let deleted = Boot {
            while_down: WhileDown::Deleted,
            ..Boot::NEVER
        };
        s.add([s.vm("a").not_migratable().boot(deleted)]).await?;
        s.mark_host(0).await?;
        s.guest().wait_gone(kind::NODE, "", "a").await?;
        s.rests_in("a", "Restarting").await?;
        let_boot(&s, "a");
        s.reaches("a", "Restarted/Recovered").await?;
        s.guest().wait_in_service("a").await.map(drop)
    });
}

#[test]
fn a_vm_comes_back_under_every_run_strategy() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        let vms = [("a", "Manual"), ("b", "RerunOnFailure"), ("c", "Once")];
        s.add(vms.map(|(vm, strategy)| s.vm(vm).not_migratable().run_strategy(strategy)))
            .await?;
        s.mark_host(0).await?;
        for (vm, _) in vms {
            s.reaches(vm, "Restarted/Recovered").await?;
            assert_drained_first(&s, vm);
        }
        Ok(())
    });
}

#[test]
fn a_manual_vm_comes_back_after_a_crash_between_the_delete_and_the_start() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable().run_strategy("Manual")])
            .await?;
        s.change("a", |vm| vm.shutdown = None);
        s.mark_host(0).await?;
        s.wait_vmi("a", Object::terminating).await?;
        s.infra_agent.kill().await?;
        s.change("a", |vm| vm.shutdown = Some(<_>::default()));
        s.infra.wait_gone(kind::VMI, &s.namespace, "a").await?;
        s.infra_agent.restart().await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

/// Lets `someone` act while a Manual VM's node drains, and checks that the VM stays down.
async fn stays_down(someone: impl AsyncFn(&Scenario) -> Result<()>) -> Result<()> {
    let s = Scenario::setup().start().await?;
    s.add([s.vm("a").not_migratable().run_strategy("Manual")])
        .await?;
    s.guest().block_drain("a").await?;
    s.mark_host(0).await?;
    s.reaches("a", "Draining/PodsBlocked").await?;
    someone(&s).await?;
    s.reaches("a", "Gone").await?;
    s.infra.wait_gone(kind::VMI, &s.namespace, "a").await?;
    eventually("our cordon is lifted", async || {
        anyhow::ensure!(s.guest().cordoned().await?.is_empty());
        Ok(())
    })
    .await?;
    let requests = s.infra.requests(&s.install.namespace)?;
    assert!(
        !requests
            .iter()
            .any(|r| r.is_write() && r.resource.starts_with("virtualmachine")),
        "{requests:?}"
    );
    Ok(())
}

#[test]
fn a_vm_that_its_owner_stops_is_not_started_again() {
    run(stays_down(async |s| {
        let halt = json!({"spec": {"runStrategy": "Halted"}});
        s.infra
            .patch(kind::VM, &s.namespace, "a", halt)
            .await
            .map(drop)
    }));
}

#[test]
fn a_vm_that_its_owner_deletes_is_gone() {
    run(stays_down(async |s| {
        s.infra.delete(kind::VM, &s.namespace, "a").await
    }));
}

#[test]
fn a_vmi_without_a_vm_is_held_since_nothing_would_bring_it_back() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"timeouts": {"drain": "1s"}}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable().standalone()]).await?;
        s.mark_host(0).await?;
        assert_eq!(
            s.rests_in("a", "Waiting/NoVm").await?["status"]["alert"],
            true
        );
        assert_eq!(s.deleted(), NONE);
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn without_its_agent_a_guest_still_migrates_and_a_fallback_runs_out_its_drain_window() {
    run(async {
        let setup = Scenario::setup().args(Program::Decider, &["--agent-grace=1s"]);
        let mut s = setup
            .policy(json!({"timeouts": {"drain": "8s"}}))
            .start()
            .await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        s.guest_agents[0].kill().await?;
        s.mark_host(0).await?;
        let away = s.reaches("b", "Draining/GuestAway").await?;
        s.reaches("a", "Migrated").await?;
        s.reaches("b", "Restarted").await?;
        assert!(s.journal().deletions[0].at >= deadline(&away)?);
        assert_eq!(s.deleted(), ["b"]);
        Ok(())
    });
}

#[test]
fn without_its_agent_a_guest_under_hold_is_not_restarted() {
    run(async {
        let setup = Scenario::setup()
            .guests(0)
            .args(Program::Decider, &["--agent-grace=1s"]);
        let s = setup
            .policy(json!({"timeouts": {"drain": "1s"}, "onDrainTimeout": "Hold"}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Draining/DrainTimeout").await?;
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}
