//! The store refuses writes, or loses a record.

use anyhow::{Result, ensure};
use decant_tests::{
    Object, eventually,
    harness::Scenario,
    kind,
    kubevirt::{Boot, Migration},
    run, secs, stays,
};
use serde_json::json;

use super::{blocked_drain, counts, restarted_once, takes_effect};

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
        takes_effect(&s, "Restarting").await?;
        delete_records_unseen(&mut s).await?;
        assert!(s.guest().is_cordoned("vm").await?);

        s.change("vm", |vm| vm.boot = Boot::QUICK);
        s.guest().wait_in_service("vm").await?;
        assert_eq!(s.deleted(), ["vm"]);
        Ok(())
    });
}

async fn delete_records(s: &Scenario) -> Result<()> {
    let management = &s.install.management;
    let deleted = management
        .purge(kind::EVACUATION, &s.install.namespace)
        .await?;
    ensure!(deleted > 0, "there is no record");
    Ok(())
}

async fn delete_records_unseen(s: &mut Scenario) -> Result<()> {
    s.decider.terminate().await?;
    delete_records(s).await?;
    s.decider.restart().await?;
    s.synced().await
}

#[test]
fn a_restart_counts_against_the_budget_whether_or_not_a_decider_sees_its_record_deleted() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable(), s.vm("b").not_migratable()])
            .await?;
        s.change("a", |vm| vm.boot = Boot::NEVER);
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        let before = s.reaches("a", "Restarting/AwaitingNode").await?;
        s.evict("b").await?;
        s.reaches("b", "Waiting/Budget").await?;

        s.install
            .management
            .delete(kind::EVACUATION, &s.install.namespace, before.name())
            .await?;
        let again = s
            .wait_for("a", |record| record.uid() != before.uid())
            .await?;
        assert_eq!(again["status"]["deadline"], before["status"]["deadline"]);
        s.rests_in("b", "Waiting/Budget").await?;

        delete_records_unseen(&mut s).await?;
        s.rests_in("b", "Waiting/Budget").await?;
        s.change("a", |vm| vm.boot = Boot::QUICK);
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_vmim_whose_record_and_mark_went_while_no_decider_ran_is_withdrawn() {
    run(async {
        let mut s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrating").await?;
        s.decider.terminate().await?;
        delete_records(&s).await?;
        let unmarked = json!({"status": {"evacuationNodeName": null}});
        s.infra
            .patch(kind::VMI, &s.namespace, "a", unmarked)
            .await?;

        s.decider.restart().await?;
        s.wait_no_migration().await?;
        assert!(s.evacuations().await?.is_empty());
        Ok(())
    });
}
