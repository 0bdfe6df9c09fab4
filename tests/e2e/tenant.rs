//! The tenant's voice: notice, holds and schedules.

use decant_tests::{Object, Scenario, kind, run, secs};
use jiff::Timestamp;
use serde_json::json;

use crate::support::*;

const CONDITION: &str = "DecantRestartPending";

#[test]
fn a_node_is_told_of_its_restart_a_notice_period_ahead() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"notice": "10s"}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        let marked = Timestamp::now();
        s.mark_host(0).await?;
        let told = s
            .guest()
            .wait(kind::NODE, "", "a", |node| node.is(CONDITION))
            .await?;
        assert_ne!(told["spec"]["unschedulable"], true);
        s.reaches("a", "Restarted/Recovered").await?;
        assert!(s.journal().deletions[0].at >= marked + secs(10));
        s.guest()
            .wait(kind::NODE, "", "a", |node| !node.is(CONDITION))
            .await?;
        let events = s.guest().list(kind::EVENT, "default").await?;
        assert!(
            events
                .iter()
                .any(|event| event.text("/involvedObject/name") == "a")
        );
        Ok(())
    });
}

#[test]
fn a_hold_delays_a_drain_for_no_longer_than_max_hold() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxHold": "8s"}))
            .start()
            .await?;
        let held = json!({"metadata": {"annotations": {"decant.dev/hold": "backup"}}});
        s.add([s.vm("a").not_migratable().with_node(held)]).await?;
        s.mark_host(0).await?;
        let hold_ends = deadline(&s.reaches("a", "Waiting/Held").await?)?;
        s.reaches("a", "Restarted").await?;
        assert!(s.journal().deletions[0].at >= hold_ends);
        Ok(())
    });
}

#[test]
fn a_hold_on_a_restarted_node_delays_the_next_restart() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([slow_to_return(&s, "a"), s.vm("b").not_migratable()])
            .await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        s.reaches("a", "Restarting/AwaitingNode").await?;
        s.evict("b").await?;
        s.guest().set_hold("a", true).await?;
        let_boot(&s, "a");
        s.reaches("a", "Restarting/Held").await?;
        s.rests_in("b", "Waiting/Held").await?;
        s.guest().set_hold("a", false).await?;
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_freeze_delays_restarts_but_not_migrations_and_shows_the_earliest_start() {
    run(async {
        let freeze = json!({"from": "2020-01-01", "to": "2099-12-31", "reason": "sale"});
        let s = Scenario::setup()
            .policy(json!({"freezes": [freeze]}))
            .start()
            .await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrated").await?;
        let frozen = s.rests_in("b", "Waiting/Schedule").await?;
        assert_eq!(
            frozen.time("/status/earliestStart")?,
            "2100-01-01T00:00:00Z".parse()?
        );
        s.change_policy(json!({"freezes": null})).await?;
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_tenants_ready_skips_notice_hold_and_freeze_once_and_never_the_budget() {
    run(async {
        const READY: &str = "decant.dev/ready";
        let freeze = json!({"from": "2020-01-01", "to": "2099-12-31", "reason": "sale"});
        let policy = json!({"notice": "1h", "maxUnavailable": 1, "freezes": [freeze]});
        let s = Scenario::setup().policy(policy).start().await?;
        s.add([slow_to_return(&s, "a"), s.vm("b").not_migratable()])
            .await?;
        let set = async |node, value: &str| {
            let patch = json!({"metadata": {"annotations": {READY: value}}});
            s.guest().patch(kind::NODE, "", node, patch).await
        };
        s.guest().set_hold("a", true).await?;
        set("b", "false").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Waiting/Notice").await?;
        comes_to_show(
            &s,
            &["explain", "a"],
            &[
                "Also ahead: a freeze (sale)",
                "Not before: 2",
                "kubectl annotate node a decant.dev/ready",
            ],
        )
        .await?;
        comes_to_show(
            &s,
            &["status", &s.hosts[0]],
            &["not for", "also ahead: Schedule"],
        )
        .await?;

        set("a", "true").await?;
        s.reaches("a", "Restarting/AwaitingNode").await?;
        let node = s.guest().get(kind::NODE, "", "a").await?;
        assert_eq!(node["metadata"]["annotations"].get(READY), None);
        s.rests_in("b", "Waiting/Notice").await?;
        set("b", "").await?;
        s.rests_in("b", "Waiting/Budget").await?;
        s.guest().set_hold("a", false).await?;
        let_boot(&s, "a");
        s.reaches("b", "Restarted/Recovered").await?;

        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.evict("a").await?;
        s.wait_count("a", 2).await?;
        s.rests_in("a", "Waiting/Notice").await.map(drop)
    });
}

#[test]
fn a_live_migration_leaves_an_event_on_the_node_that_names_no_host() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a")]).await?;
        s.mark_host(0).await?;
        let message = event(s.guest(), "default", "a", "LiveMigrated").await?;
        assert!(
            s.hosts.iter().all(|host| !message.contains(host)),
            "{message}"
        );
        Ok(())
    });
}

#[test]
fn a_policy_with_an_unknown_time_zone_is_marked_invalid_and_restarts_nothing() {
    run(async {
        let schedule = json!({"start": "00:00", "end": "24:00", "timeZone": "Europe/Atlantis"});
        let s = Scenario::setup()
            .policy(json!({"restartSchedules": [schedule]}))
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Waiting/PolicyInvalid").await?;
        let judged = |policy: &serde_json::Value| policy.condition("Valid").is_some();
        let policy = s.infra.wait(kind::POLICY, "", &s.namespace, judged).await?;
        assert!(
            !policy.is("Valid") && policy["status"].to_string().contains("Atlantis"),
            "{policy}"
        );
        Ok(())
    });
}
