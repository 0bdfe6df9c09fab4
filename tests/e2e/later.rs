//! The decider meets what a later release stored, as after a rollback.

use anyhow::{Result, ensure};
use decant_tests::{Object, Scenario, eventually, kind, kubevirt::Migration, run, secs, stays};
use serde_json::{Value, json};

use crate::support::*;

async fn edit_status(s: &Scenario, vm: &str, status: Value) -> Result<Value> {
    let (name, patch) = (s.evacuation(vm).await?, json!({"status": status}));
    let management = &s.install.management;
    management
        .patch(kind::EVACUATION, &s.install.namespace, name.name(), patch)
        .await
}

#[test]
fn a_later_releases_record_is_left_alone_with_an_alert_and_keeps_its_slot() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add(["a", "b"].map(|vm| s.vm(vm).not_migratable()))
            .await?;
        s.guest().block_drain("a").await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        let later = edit_status(&s, "a", json!({"version": 99, "surge": {"by": "c"}})).await?;
        assert_eq!(later["status"]["surge"]["by"], "c");

        // First the running leader meets it in its watch, then a new one in its list.
        for restart in [false, true] {
            if restart {
                s.decider.terminate().await?;
                s.decider.restart().await?;
                s.synced().await?;
            }
            eventually("it alerts", async || {
                let series = r#"decant_evacuations_alerting{infra="infra",reason="NewerRelease"}"#;
                ensure!(s.decider.metric(series).await? == 1.0);
                Ok(())
            })
            .await?;
        }
        s.guest().unblock_drain("a").await?;
        s.evict("b").await?;
        s.reaches("b", "Waiting/Budget").await?;
        assert_ne!(s.decant(&["cancel", "a"]).await?.code, Some(0));
        stays("it is untouched", secs(2), async || {
            ensure!(s.evacuations_of("a").await? == std::slice::from_ref(&later));
            ensure!(s.deleted().is_empty() && s.guest().is_cordoned("a").await?);
            Ok(())
        })
        .await?;

        let management = &s.install.management;
        management.remove(kind::EVACUATION, &later).await?;
        s.wait_empty(0).await
    });
}

#[test]
fn unknown_fields_outlast_the_deciders_writes() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.mark_host(0).await?;
        let mut history = s.reaches("a", "Migrating").await?["status"]["history"].clone();
        history[0]["by"] = "decider-0".into();
        edit_status(&s, "a", json!({"bandwidth": "1Gi", "history": history})).await?;

        let_migrate(&s, "a");
        let ended = s.reaches("a", "Migrated").await?;
        assert_eq!(ended.text("/status/bandwidth"), "1Gi");
        assert_eq!(ended.text("/status/history/0/by"), "decider-0");
        Ok(())
    });
}
