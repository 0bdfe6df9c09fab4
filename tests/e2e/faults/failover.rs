//! One replica takes over from another.

use anyhow::{Result, ensure};
use decant_tests::{
    Object,
    harness::{Program, Scenario, Service},
    kind,
    process::Signal,
    run, secs, stays,
};
use serde_json::json;

use super::{SHORT_LEASE, blocked_drain, counts, restarted_once};

/// Starts another decider and sends the agents' next connections to it, as a Service would.
async fn add_replica(s: &Scenario, lease: &str) -> Result<Service> {
    let account = s
        .install
        .management
        .audited_kubeconfig(&s.install.namespace, "replica")
        .await?;
    let mut replica = s
        .install
        .decider()
        .await?
        .flag("--kubeconfig", account)
        .args([lease])
        .start()?;
    replica.ready().await?;
    for link in [&s.infra_link, &s.guest_links[0]] {
        link.retarget(replica.addr());
    }
    Ok(replica)
}

#[test]
fn a_leader_that_wakes_after_its_lease_neither_stores_nor_commands() {
    run(async {
        // The frozen leader holds this drain's deadline, and wakes to find it expired.
        let policy = json!({"timeouts": {"drain": "12s"}});
        let mut s = blocked_drain(
            Scenario::setup()
                .policy(policy)
                .args(Program::Decider, &[SHORT_LEASE]),
        )
        .await?;
        s.decider.signal(Signal::STOP)?;
        let expired = tokio::time::sleep(secs(12));
        let mut replica = add_replica(&s, "--lease-duration=2m").await?;
        restarted_once(&s).await?;
        let finished = s.evacuation("vm").await?;

        expired.await;
        let woken = jiff::Timestamp::now();
        s.decider.signal(Signal::CONT)?;
        // It answers only by passing the connection on, so by then it knows that it follows.
        s.synced().await?;
        stays("the old leader writes nothing", secs(2), async || {
            let mut writes = s.install.management.requests(&s.install.namespace)?;
            writes.retain(|r| r.is_write() && r.user.ends_with("decider"));
            ensure!(
                !writes.is_empty(),
                "its writes before the freeze are not in the audit log"
            );
            writes.retain(|r| r.at > woken);
            writes.retain(|r| r.resource != "leases" || r.code < 300);
            ensure!(writes.is_empty(), "{writes:?}");
            Ok(())
        })
        .await?;
        assert_eq!(s.decider.metric("decant_leader ").await?, 0.0);
        assert_eq!(s.evacuation("vm").await?, finished);
        restarted_once(&s).await?;
        replica.ensure_running()?;
        s.decider.ready().await
    });
}

#[test]
fn a_rolling_update_completes_behind_one_address_without_waiting_for_the_lease() {
    run(async {
        let lease = "--lease-duration=2m";
        let mut s = blocked_drain(Scenario::setup().args(Program::Decider, &[lease])).await?;
        let deadline = s.evacuation("vm").await?["status"]["deadline"].clone();
        for _ in 0..2 {
            let mut replica = add_replica(&s, lease).await?;
            std::mem::swap(&mut s.decider, &mut replica);
            for link in [&s.infra_link, &s.guest_links[0]] {
                link.cut();
                link.restore();
            }
            s.synced().await?;
            assert_eq!(s.decider.metric("decant_leader ").await?, 0.0);

            assert!(replica.terminate().await?.success());
            let held = s
                .install
                .management
                .list(kind::LEASE, &s.install.namespace)
                .await?;
            assert!(
                !held[0]
                    .text("/spec/holderIdentity")
                    .contains(&format!("-{}_", replica.addr().port()))
            );
            s.synced().await?;
            counts(&s.decider, "decant_leader ").await?;
        }
        assert_eq!(s.evacuation("vm").await?["status"]["deadline"], deadline);
        s.guest().unblock_drain("vm").await?;
        restarted_once(&s).await
    });
}

#[test]
fn a_standby_agent_takes_over_a_drain() {
    run(async {
        let mut s = blocked_drain(Scenario::setup()).await?;
        let launch = s
            .install
            .guest_actuator(&s.namespace, s.guest(), s.decider.addr())
            .await?;
        let mut standby = launch.start()?;
        standby.ready().await?;
        let standing_by = r#"decant_agents{kind="guest",state="standby"}"#;
        counts(&s.decider, standing_by).await?;
        s.guest_agents[0].kill().await?;
        s.guest().unblock_drain("vm").await?;
        restarted_once(&s).await
    });
}
