//! An order that is sent twice is one order, and a drain that is tried again makes progress.

use anyhow::ensure;
use decant_proto::v1::{CancelRequest, ForceRequest};
use decant_tests::{Object, Scenario, run};
use jiff::Timestamp;
use serde_json::json;

use crate::support::*;

#[test]
fn a_force_that_is_sent_again_does_not_cut_its_own_drain_short() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.guest().set_hold("a", true).await?;
        s.add([s.vm("b").on(1)]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Waiting/Held").await?;
        let force = async |s: &Scenario, reason: &str| {
            let order = ForceRequest {
                target: "a".into(),
                reason: reason.into(),
                skip_drain: false,
            };
            let answer = s.api().await?.force(order).await?.into_inner();
            anyhow::Ok(answer.evacuation.unwrap_or_default().orders.len())
        };
        assert_eq!(force(&s, "firmware").await?, 1);
        s.reaches("a", "Draining/PodsBlocked").await?;
        assert_eq!(force(&s, "firmware").await?, 1);
        // A change of leader is the usual cause of a retry.
        s.decider.terminate().await?;
        s.decider.restart().await?;
        s.synced().await?;
        assert_eq!(force(&s, "firmware").await?, 1);
        // The new leader may first store that it has not heard from the guest yet.
        s.rests_in("a", "Draining").await?;
        assert_eq!(s.deleted(), NONE);

        s.guest().set_hold("a", false).await?;
        assert_eq!(force(&s, "it cannot wait").await?, 2);
        s.reaches("a", "Restarted").await.map(drop)
    });
}

#[test]
fn a_cancel_that_is_sent_again_succeeds_and_is_stored_once() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        let name = s.reaches("a", "Draining").await?.name().to_owned();
        for _ in 0..2 {
            let order = CancelRequest {
                target: name.clone(),
                reason: "wrong host".into(),
            };
            s.api().await?.cancel(order).await?;
            let evacuation = s.reaches("a", "Cancelled/Operator").await?;
            assert_eq!(evacuation.items("/status/orders").len(), 1);
        }
        Ok(())
    });
}

/// kured gives a drain a timeout, uncordons the host when that runs out, and starts over.
#[test]
fn a_drain_that_times_out_within_the_notice_gets_through_on_a_later_try() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"notice": "15s"}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        let (start, mut tries) = (Timestamp::now(), 0);
        loop {
            tries += 1;
            let drain = [
                "drain",
                &s.hosts[0],
                "--ignore-daemonsets",
                "--delete-emptydir-data",
                "--timeout=8s",
            ];
            if s.infra.kubectl(&drain).await?.code == Some(0) || !s.deleted().is_empty() {
                break;
            }
            ensure!(tries < 10, "{}", json!(s.evacuations().await?));
            s.infra.set_cordon(&s.hosts[0], false).await?;
            s.wait_for("a", |e| {
                ["Cancelled", "Restarting", "Restarted"].contains(&e.phase())
            })
            .await?;
        }
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        let notice = s.journal().deletions[0].at.duration_since(start);
        assert!(
            tries > 1 && notice.as_secs() >= 15,
            "{tries} tries, {notice:#}"
        );
        Ok(())
    });
}
