//! Drains under the real decider.

use decant_tests::{Scenario, kubevirt::Boot, run};

use super::*;

#[test]
fn the_evacuation_names_its_blockers_and_is_not_written_while_they_stay_the_same() {
    run(async {
        let s = Scenario::setup().start().await?;
        let guest = s.guest();
        s.add([s.vm("a").not_migratable()]).await?;
        guest.block_drain("a").await?;
        guest.add_pod("scratch", "a", json!({})).await?;
        s.mark_host(0).await?;
        let settled = |e: &Value| {
            let drain = &e["status"]["drain"];
            drain["podsDone"] == 1 && drain["blockers"][0]["cause"] == "DisruptionBudget"
        };
        let evacuation = s.wait_for("a", settled).await?;
        let (drain, ns) = (&evacuation["status"]["drain"], &guest.namespace);
        assert_eq!(drain["podsLeft"], 1);
        assert_eq!(
            drain["lost"],
            json!([{"pod": format!("{ns}/scratch"), "cause": "NoController"}])
        );
        assert_eq!(drain.text("/blockers/0/pod"), format!("{ns}/a"));
        assert_eq!(drain.text("/blockers/0/pdb"), "a");
        drain.text("/blockers/0/since").parse::<jiff::Timestamp>()?;

        eventually("the blocked pod has been tried again", async || {
            let requests = guest.requests(ns)?;
            ensure!(
                requests
                    .iter()
                    .filter(|request| request.code == 429)
                    .count()
                    >= 2
            );
            Ok(())
        })
        .await?;
        stays("the record is as it was", secs(3), async || {
            assert_eq!(s.evacuation("a").await?, evacuation);
            Ok(())
        })
        .await
    });
}

#[test]
fn a_one_node_guest_whose_agent_goes_down_with_the_vm_ends_uncordoned() {
    run(async {
        let mut s = Scenario::setup()
            .args(Program::Decider, &["--agent-grace=1s"])
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.change("a", |vm| vm.boot = Boot::NEVER);
        let own = Program::GuestActuator.name();
        s.guest().add_pod(own, "a", json!({})).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarting/AwaitingNode").await?;
        s.guest_agents[0].kill().await?;
        let left = &s.journal().deletions[0].pods;
        assert!(left.len() == 1 && left[0].ends_with(own), "{left:?}");

        s.change("a", |vm| vm.boot = Boot::QUICK);
        s.guest()
            .wait(kind::NODE, "", "a", |node| node.is("Ready"))
            .await?;
        // Longer than the decider waits for an absent agent.
        stays("the node is cordoned", secs(3), async || {
            ensure!(s.guest().is_cordoned("a").await?);
            Ok(())
        })
        .await?;
        s.guest_agents[0].restart().await?;
        s.guest().wait_in_service("a").await?;
        s.reaches("a", "Restarted").await.map(drop)
    });
}

#[test]
fn the_record_keeps_its_tally_through_the_agents_restart_and_names_what_was_forced() {
    run(async {
        let policy = json!({"onDrainTimeout": "Force", "timeouts": {"drain": "1h"}});
        let mut s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.guest().add_pod("first", "a", json!({})).await?;
        s.mark_host(0).await?;
        s.wait_for("a", |e| e["status"]["drain"]["podsDone"] == 1)
            .await?;
        s.guest_agents[0].kill().await?;
        s.guest_agents[0].restart().await?;
        s.guest().unblock_drain("a").await?;
        let evacuation = s.reaches("a", "Restarted").await?;
        let drain = &evacuation["status"]["drain"];
        assert_eq!(
            (&drain["podsDone"], &drain["podsLost"]),
            (&json!(2), &json!(2))
        );

        s.change_policy(json!({"timeouts": {"drain": "20s"}}))
            .await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.add([s.vm("b").not_migratable()]).await?;
        s.guest().block_drain("b").await?;
        s.mark_host(0).await?;
        let evacuation = s.reaches("b", "Restarted").await?;
        assert_eq!(evacuation["status"]["drain"]["podsForced"], 1);
        assert_eq!(evacuation.text("/status/drain/forced/0/pdb"), "b");
        Ok(())
    });
}
