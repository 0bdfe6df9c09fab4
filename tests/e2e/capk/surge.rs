//! `replaceFirst`: the successor is Ready before the drain.

use decant_tests::{
    Object,
    capk::{DELETE_FIRST, Owner, annotation},
    run,
};

use super::*;
use crate::{
    cli,
    support::{NONE, REFUSAL, admit, comes_to_show, refuse},
};

const DETACHED: &str = "decant.dev/detached";

fn is_detached(machine: &Value) -> bool {
    machine["metadata"]["labels"][DETACHED] == "true"
        && machine.items("/metadata/ownerReferences").is_empty()
}

fn is_back(machine: &Value) -> bool {
    machine["metadata"]["annotations"][DETACHED].is_null()
        && machine["metadata"]["labels"]["cluster.x-k8s.io/deployment-name"] == "workers"
        && machine.text("/metadata/ownerReferences/0/name") == "workers-1"
}

/// The only worker is evicted, and its successor gets no VM until the test says so.
async fn stalled(s: &Scenario) -> Result<Capk<'_>> {
    let capk = fenced(s, Release::Main).await?;
    capk.add(ephemeral("a")).await?;
    s.guest().add_pod("app", "a", json!({})).await?;
    capk.stall_provisioning(true);
    s.synced().await?;
    assert!(
        planned(s)
            .await?
            .message
            .ends_with("its successor is made first")
    );
    s.infra.set_cordon(&s.hosts[0], true).await?;
    s.evict("a").await?;
    Ok(capk)
}

async fn is_undone(s: &Scenario, capk: &Capk<'_>) -> Result<()> {
    capk.machine("a", is_back).await?;
    eventually("the successor is removed", async || {
        let machines = s.infra.list(kind::MACHINE, &s.namespace).await?;
        anyhow::ensure!(
            machines
                .iter()
                .map(|it| (it.name(), it.terminating()))
                .eq([("m-a", false)])
        );
        Ok(())
    })
    .await?;
    assert_eq!(s.deleted(), NONE);
    assert!(!s.guest().is_cordoned("a").await?);
    Ok(())
}

#[test]
fn the_node_serves_until_its_successor_is_ready_though_its_set_takes_it_back_once() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = stalled(&s).await?;
        capk.machine("a", is_detached).await?;
        let stale = json!({"labels": {"cluster.x-k8s.io/deployment-name": "workers"}});
        capk.edit_machine("a", stale).await?;
        capk.machine("a", |it| {
            it["metadata"]["labels"]["cluster.x-k8s.io/deployment-name"].is_null()
        })
        .await?;
        capk.beside(async {
            capk.machine("a-next", |_| true).await?;
            s.rests_in("a", "Draining/AwaitingSuccessor").await?;
            assert!(!s.guest().is_cordoned("a").await?);
            capk.stall_provisioning(false);
            is_replaced(&s, "a").await
        })
        .await?;
        let (kind, name) = capk.owner(Owner::Deployment);
        assert_eq!(
            s.infra.get(kind, &s.namespace, name).await?["spec"]["replicas"],
            1
        );
        Ok(())
    });
}

#[test]
fn a_cancel_puts_the_machine_back_and_removes_its_successor() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = stalled(&s).await?;
        capk.beside(async { capk.machine("a-next", |_| true).await })
            .await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        capk.machine("a", is_back).await?;
        let successor = capk.machine("a-next", |_| true).await?;
        assert!(annotation(&successor, DELETE_FIRST).is_some());
        capk.beside(is_undone(&s, &capk)).await
    });
}

#[test]
fn a_successor_that_does_not_start_is_removed_and_the_vm_waits_with_an_alert() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        s.change_policy(json!({"timeouts": {"return": "15s"}}))
            .await?;
        let capk = stalled(&s).await?;
        capk.beside(async {
            let waiting = s.rests_in("a", "Waiting/NoSuccessor").await?;
            assert_eq!(waiting["status"]["alert"], true);
            is_undone(&s, &capk).await
        })
        .await
    });
}

#[test]
fn without_a_decider_doctor_names_a_detached_machine_and_its_fix_works() {
    run(async {
        let mut s = scenario(json!({"replaceFirst": true})).await?;
        stalled(&s).await?.machine("a", is_detached).await?;
        s.decider.kill().await?;
        let kubeconfig = s.infra.kubeconfig().display().to_string();
        let args = [
            "doctor",
            "-ojson",
            "--kubeconfig",
            &kubeconfig,
            "-n",
            &s.install.namespace,
        ];
        let answer = cli::json(s.decant(&args).await?, 3)?;
        let mut findings = answer.items("/findings").iter();
        let found = findings
            .find(|it| it["check"] == "machines")
            .context("no finding")?;
        assert_eq!(found.text("/subject"), format!("{}/m-a", s.namespace));
        let patch = found.text("/fix").split('\'').nth(1).context("no patch")?;
        let machine = s
            .infra
            .patch(
                kind::MACHINE,
                &s.namespace,
                "m-a",
                serde_json::from_str(patch)?,
            )
            .await?;
        assert!(is_back(&machine));
        Ok(())
    });
}

#[test]
fn explain_says_why_a_successor_has_no_vm_and_why_the_machine_is_not_put_back() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let undoes = format!(
            "request.namespace == '{}' && '{DETACHED}' in oldObject.metadata.labels && !('{DETACHED}' in object.metadata.labels)",
            s.namespace
        );
        refuse(&s.infra, &s.namespace, ("UPDATE", "machines"), &undoes).await?;
        let capk = stalled(&s).await?;
        let is_seen = comes_to_show(&s, &["explain", "a"], &["has no VM"]);
        capk.beside(is_seen).await?;
        let successor = capk.machine("a-next", |_| true).await?;
        let failed = json!({
            "type": "InfrastructureReady", "status": "False", "reason": "VMCreateFailed",
            "message": "exceeded quota", "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let (name, status) = (
            format!("{}/status", successor.name()),
            json!({"status": {"conditions": [failed]}}),
        );
        s.infra
            .patch(kind::MACHINE, &s.namespace, &name, status)
            .await?;
        comes_to_show(
            &s,
            &["explain", "a"],
            &["has no VM: InfrastructureReady: exceeded quota"],
        )
        .await?;

        s.decant(&["cancel", "a"]).await?.success()?;
        comes_to_show(
            &s,
            &["explain", "a"],
            &["Failing: putting the Machine back in its pool:", REFUSAL],
        )
        .await?;
        admit(&s.infra, &s.namespace).await?;
        capk.beside(is_undone(&s, &capk)).await
    });
}
