//! A window that ends while Decant is down costs the tenant nothing.

use anyhow::Result;
use decant_tests::{
    Object,
    harness::{Program, Scenario},
    run,
};
use serde_json::json;

use super::SHORT_LEASE;
use crate::support::*;

/// A PDB opens while the actuators, and perhaps the decider, are down for longer than the window.
async fn a_pdb_opens_unseen(decider_too: bool) -> Result<()> {
    let mut s = Scenario::setup()
        .policy(json!({"timeouts": {"drain": "30s"}}))
        .args(
            Program::Decider,
            if decider_too { &[SHORT_LEASE] } else { &[] },
        )
        .start()
        .await?;
    s.add([s.vm("a").not_migratable()]).await?;
    // A short grace period, so that it would be forced only in the window's last seconds.
    let brisk = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    s.guest().add_pod("a", "a", brisk).await?;
    s.guest().add_pdb("a", 1).await?;
    s.mark_host(0).await?;
    let evacuation = s.reaches("a", "Draining/PodsBlocked").await?;
    if decider_too {
        s.decider.kill().await?;
    }
    s.infra_agent.kill().await?;
    s.guest_agents[0].kill().await?;
    s.guest().unblock_drain("a").await?;
    sleep_until(deadline(&evacuation)? + decant_tests::secs(2)).await;

    if decider_too {
        s.decider.restart().await?;
    }
    // The one that deletes comes back first.
    s.infra_agent.restart().await?;
    s.infra_agent.ready().await?;
    s.guest_agents[0].restart().await?;
    let evacuation = s.reaches("a", "Restarted/Recovered").await?;
    assert_drained_first(&s, "a");
    let requests = s.guest().requests(&s.guest().namespace)?;
    assert!(
        requests
            .iter()
            .any(|it| it.resource == "pods/eviction" && it.code == 201)
    );
    assert!(
        requests.iter().all(|it| it.verb != "delete"),
        "{}",
        evacuation.text("/status/message")
    );
    Ok(())
}

#[test]
fn a_pod_whose_pdb_opened_while_the_actuators_were_down_is_evicted() {
    run(a_pdb_opens_unseen(false));
}

#[test]
fn a_pod_whose_pdb_opened_while_all_of_decant_was_down_is_evicted() {
    run(a_pdb_opens_unseen(true));
}
