//! Every wait names its real cause, and nothing unseen is claimed (invariants 10 and 12).

use anyhow::{Context, Result};
use decant_tests::{
    Object, Scenario, eventually, harness::Program, kind, kubevirt::Migration, run,
};
use serde_json::json;

use crate::support::*;

const UNCORDON: &str = "has(oldObject.spec.unschedulable) && !has(object.spec.unschedulable)";

async fn explains(s: &Scenario, parts: &[&str]) -> Result<String> {
    comes_to_show(s, &["explain", "a"], parts).await
}

fn in_namespace(s: &Scenario) -> String {
    format!("request.namespace == '{}'", s.namespace)
}

#[test]
fn a_quota_that_holds_up_the_vmim_is_named_while_it_waits_and_as_the_cause_of_the_restart() {
    run(async {
        let policy = json!({"timeouts": {"submission": "8s"}, "notice": "1h"});
        let s = Scenario::setup().guests(0).policy(policy).start().await?;
        s.add([s.vm("a").migration(Migration::OVER_QUOTA)]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Waiting").await?;
        let quota = "a ResourceQuota leaves no room for its target pod";
        let (waiting, fell_back) = (
            format!(" up: {quota}"),
            format!("Fell back: the migration did not start within its window: {quota}"),
        );
        explains(&s, &[&waiting, &fell_back]).await.map(drop)
    });
}

#[test]
fn a_target_pod_that_cannot_pull_its_image_is_named() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let stuck = Migration {
            target_never_runs: true,
            ..Migration::QUICK
        };
        s.add([s.vm("a").migration(stuck)]).await?;
        s.mark_host(0).await?;
        let target = eventually("there is a target pod", async || {
            let pods = s.infra.pods_on(&s.hosts[1]).await?;
            pods.into_iter().next().context("none")
        })
        .await?;
        let container = json!({
            "name": target.text("/spec/containers/0/name"), "image": "launcher:v9", "imageID": "",
            "ready": false, "restartCount": 0, "state": {"waiting": {"reason": "ErrImagePull"}},
        });
        let (name, status) = (
            format!("{}/status", target.name()),
            json!({"status": {"containerStatuses": [container]}}),
        );
        s.infra
            .patch(kind::POD, &s.namespace, &name, status)
            .await?;
        explains(
            &s,
            &["MigrationHeldUp", "its image cannot be pulled: launcher:v9"],
        )
        .await
        .map(drop)
    });
}

#[test]
fn each_step_of_a_return_says_what_holds_it_up() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([slow_to_return(&s, "a")]).await?;
        refuse(
            &s.infra,
            &s.namespace,
            ("CREATE", "pods"),
            &in_namespace(&s),
        )
        .await?;
        refuse(s.guest(), &s.namespace, ("UPDATE", "nodes"), UNCORDON).await?;
        s.mark_host(0).await?;
        explains(
            &s,
            &["Waits for: the new VMI is not Ready: FailedCreate", REFUSAL],
        )
        .await?;
        admit(&s.infra, &s.namespace).await?;

        s.reaches("a", "Restarting/AwaitingNode").await?;
        let ready =
            json!({"type": "Ready", "status": "False", "message": "cni plugin not initialized"});
        let status = json!({"status": {"nodeInfo": {"bootID": "new"}, "conditions": [ready]}});
        s.guest().patch(kind::NODE, "", "a/status", status).await?;
        explains(&s, &["node a is not Ready: cni plugin not initialized"]).await?;
        let_boot(&s, "a");

        let shown = explains(
            &s,
            &[
                "Waits for: the node is back, and its cordon could not be lifted yet",
                REFUSAL,
            ],
        )
        .await?;
        assert!(
            !shown.contains("Failing:"),
            "the cause is named twice:\n{shown}"
        );
        admit(s.guest(), &s.namespace).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn the_tenant_is_said_to_know_only_once_its_node_shows_the_notice() {
    run(async {
        let mut s = Scenario::setup()
            .policy(json!({"notice": "1h"}))
            .args(Program::Decider, &["--agent-grace=1s"])
            .start()
            .await?;
        s.add([s.vm("a").not_migratable()]).await?;
        let notice = "object.status.conditions.exists(it, it.type == 'DecantRestartPending')";
        refuse(s.guest(), &s.namespace, ("UPDATE", "nodes/status"), notice).await?;
        s.guest_agents[0].kill().await?;
        s.mark_host(0).await?;
        let untold = "Waits for: the notice period is running, and the tenant has not been told:";
        explains(&s, &[&format!("{untold} the guest's agent is away")]).await?;
        s.guest_agents[0].restart().await?;
        explains(
            &s,
            &[&format!("{untold} cannot write to the Node"), REFUSAL],
        )
        .await?;
        admit(s.guest(), &s.namespace).await?;
        explains(&s, &["the node shows the notice"]).await.map(drop)
    });
}

#[test]
fn an_uncordon_that_is_refused_after_a_cancel_is_shown_and_counted() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        s.guest().block_drain("a").await?;
        refuse(s.guest(), &s.namespace, ("UPDATE", "nodes"), UNCORDON).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        s.decant(&["cancel", "a"]).await?.success()?;
        explains(
            &s,
            &[
                "Outcome: Cancelled",
                "Failing: lifting the cordon:",
                REFUSAL,
            ],
        )
        .await?;
        comes_to_show(&s, &["doctor"], &["lifting the cordon fails", REFUSAL]).await?;
        exports(&s, r#"decant_commands_failing{target="node"} 1"#).await?;
        admit(s.guest(), &s.namespace).await?;
        s.guest().wait_in_service("a").await?;
        exports(&s, r#"decant_commands_failing{target="node"} 0"#).await
    });
}

#[test]
fn a_vmim_that_cannot_be_withdrawn_is_shown_beside_the_wait() {
    run(async {
        let policy = json!({"timeouts": {"submission": "4s"}, "notice": "1h"});
        let s = Scenario::setup().guests(0).policy(policy).start().await?;
        s.add([s.vm("a").migration(Migration::NEVER_STARTS)])
            .await?;
        refuse(
            &s.infra,
            &s.namespace,
            ("DELETE", "virtualmachineinstancemigrations"),
            &in_namespace(&s),
        )
        .await?;
        s.mark_host(0).await?;
        explains(&s, &["Failing: withdrawing the migration:", REFUSAL]).await?;
        comes_to_show(
            &s,
            &["status", &s.hosts[0]],
            &["failing: withdrawing the migration"],
        )
        .await?;
        admit(&s.infra, &s.namespace).await?;
        s.wait_no_migration().await
    });
}
