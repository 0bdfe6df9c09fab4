//! The store refuses writes, or loses a record.

use anyhow::ensure;
use decant_tests::{Object, eventually, harness::Scenario, kind, kubevirt::Boot, run, secs, stays};
use serde_json::json;

use super::{blocked_drain, counts, restarted_once, settle};

#[test]
fn nothing_new_is_commanded_while_the_store_cannot_be_written() {
    run(async {
        let s = blocked_drain(Scenario::setup()).await?;
        let (management, name) = (&s.install.management, &s.install.namespace);
        let writes = json!({"apiGroups": ["decant.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["evacuations"]});
        let ours = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
        let deny = json!({
            "matchConstraints": {"resourceRules": [writes], "namespaceSelector": ours},
            "validations": [{"expression": "false"}],
        });
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        for (kind, spec) in [
            (kind::ADMISSION_POLICY, deny),
            (kind::ADMISSION_POLICY_BINDING, binding),
        ] {
            management
                .create(kind, "", json!({"metadata": {"name": name}, "spec": spec}))
                .await?;
        }
        let trial = format!("{}?dryRun=All", s.evacuation("vm").await?.name());
        eventually("writes are refused", async || {
            let label = json!({"metadata": {"labels": {"trial": "yes"}}});
            ensure!(
                management
                    .patch(kind::EVACUATION, name, &trial, label)
                    .await
                    .is_err()
            );
            Ok(())
        })
        .await?;

        s.add([s.vm("mover")]).await?;
        s.evict("mover").await?;
        s.guest().unblock_drain("vm").await?;
        s.guest()
            .wait_gone(kind::POD, &s.guest().namespace, "vm")
            .await?;
        counts(&s.decider, r#"decant_store_writes_total{result="error"}"#).await?;
        stays("nothing is migrated or deleted", secs(2), async || {
            ensure!(
                s.deleted().is_empty() && s.journal().migrations.is_empty(),
                "{:?}",
                s.journal()
            );
            Ok(())
        })
        .await?;

        management
            .delete(kind::ADMISSION_POLICY_BINDING, "", name)
            .await?;
        s.reaches("mover", "Migrated").await?;
        restarted_once(&s).await
    });
}

#[test]
fn a_record_that_is_deleted_while_no_decider_runs_leaves_no_node_cordoned() {
    run(async {
        let mut s = blocked_drain(Scenario::setup()).await?;
        s.change("vm", |vm| vm.boot = Boot::NEVER);
        s.guest().unblock_drain("vm").await?;
        settle(&s, "Restarting").await?;
        s.decider.terminate().await?;
        s.install
            .management
            .purge(kind::EVACUATION, &s.install.namespace)
            .await?;
        s.decider.restart().await?;
        s.synced().await?;
        assert!(s.guest().is_cordoned("vm").await?);

        s.change("vm", |vm| vm.boot = Boot::QUICK);
        s.guest().wait_in_service("vm").await?;
        assert_eq!(s.deleted(), ["vm"]);
        Ok(())
    });
}
