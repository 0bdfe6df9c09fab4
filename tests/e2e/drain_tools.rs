//! Tools that drain a host under a taint, or that give up and try again.

use anyhow::{Result, ensure};
use decant_tests::{Object, Scenario, harness::Program, kubevirt::Migration, run};

use crate::support::comes_to_show;

/// A mark that the decider did not see arrive restarts a VM only while its host is being drained.
async fn is_a_cordon(taint: &str) -> Result<()> {
    let setup = Scenario::setup().args(
        Program::InfraActuator,
        &["--drain-taint=example.com/draining"],
    );
    let mut s = setup.start().await?;
    s.add([s.vm("a").not_migratable()]).await?;
    s.decider.terminate().await?;
    s.set_taint(0, Some("example.com/other")).await?;
    s.evict("a").await?;
    s.decider.restart().await?;
    s.rests_in("a", "Waiting/HostNotCordoned").await?;
    s.set_taint(0, Some(taint)).await?;
    s.reaches("a", "Restarted/Recovered").await.map(drop)
}

#[test]
fn karpenters_taint_is_a_cordon() {
    run(is_a_cordon("karpenter.sh/disrupted"));
}

#[test]
fn a_taint_that_the_flag_names_is_a_cordon() {
    run(is_a_cordon("example.com/draining"));
}

#[test]
fn a_mark_that_kubevirt_would_not_clear_under_its_taint_is_cleared_once_that_has_gone() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.set_taint(0, Some("kubevirt.io/drain")).await?;
        s.evict("a").await?;
        s.reaches("a", "Migrating").await?;
        s.decant(&["cancel", "a"]).await?.success()?;
        s.rests_in("a", "Cancelled").await?;
        let refusals = r#"decant_infra_api_calls_total{call="clear mark",code="400"}"#;
        decant_tests::eventually("KubeVirt has refused", async || {
            ensure!(s.infra_agent.metric(refusals).await? > 0.0);
            Ok(())
        })
        .await?;
        comes_to_show(&s, &["explain", "a"], &["Failing: clearing the mark:"]).await?;
        assert_eq!(
            s.vmi("a").await?.text("/status/evacuationNodeName"),
            s.hosts[0]
        );

        s.set_taint(0, None).await?;
        s.wait_unmarked("a").await?;
        assert_eq!(s.evacuations().await?.len(), 1);
        Ok(())
    });
}

#[test]
fn an_uncordon_calls_the_drain_off_though_the_taint_stays_and_a_cordon_starts_it_again() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.set_taint(0, Some("kubevirt.io/drain")).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.reaches("a", "Cancelled/HostUncordoned").await?;
        s.guest().wait_in_service("a").await?;

        // The mark and the taint are both still there for the next leader to find.
        s.decider.terminate().await?;
        s.decider.restart().await?;
        s.synced().await?;
        s.rests_in("a", "Cancelled").await?;

        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.wait_count("a", 2).await?;
        s.reaches("a", "Draining/PodsBlocked").await.map(drop)
    });
}
