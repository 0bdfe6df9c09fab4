//! `replaceFirst`: the successor is Ready before the drain.

use anyhow::ensure;
use decant_tests::{
    Object,
    capk::{DELETE_FIRST, Owner, annotation},
    harness::Program,
    run, secs,
};
use tokio::time::Instant;

use super::*;
use crate::{
    cli,
    support::{NONE, REFUSAL, admit, comes_to_show, refuse},
};

const DETACHED: &str = "decant.dev/detached";
const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";

fn is_detached(machine: &Value) -> bool {
    machine["metadata"]["labels"][DETACHED] == "true"
        && machine
            .items("/metadata/ownerReferences")
            .iter()
            .all(|it| it["kind"] == "Cluster")
}

fn is_back(machine: &Value) -> bool {
    annotation(machine, DETACHED).is_none()
        && machine["metadata"]["labels"][DEPLOYMENT_NAME] == "workers"
        && machine.text("/metadata/ownerReferences/0/kind") == "MachineSet"
}

/// For a decider that is killed, so that the next one soon leads.
async fn scenario_with_short_lease() -> Result<Scenario> {
    Scenario::setup()
        .with_pool(Pool::new(&fenced_infra().await?, 2).await?)
        .policy(json!({"replaceFirst": true}))
        .args(
            Program::Decider,
            &["--lease-duration=8s", "--agent-grace=10m"],
        )
        .start()
        .await
}

/// Adds the worker `a`, whose successor will get no VM until the test says so.
async fn add_worker(s: &Scenario, capk: &Capk<'_>) -> Result<()> {
    capk.fence_off().await?;
    capk.add(ephemeral("a")).await?;
    s.guest().add_pod("app", "a", json!({})).await?;
    capk.stall_provisioning(true);
    s.synced().await?;
    eventually("the plan says so", async || {
        let message = planned(s).await?.message;
        ensure!(
            message.ends_with("its successor is made first"),
            "{message}"
        );
        Ok(())
    })
    .await
}

/// The same, and waits until `a` is detached and its successor has a Machine.
async fn stall(s: &Scenario, capk: &Capk<'_>) -> Result<()> {
    add_worker(s, capk).await?;
    s.mark_host(0).await?;
    capk.machine("a", is_detached).await?;
    capk.beside(capk.machine("a-next", |_| true)).await?;
    s.reaches("a", "Draining/AwaitingSuccessor").await.map(drop)
}

/// Has the API server refuse, or allow again, every write that detaches `a` or puts it back.
async fn refuse_moves(s: &Scenario, capk: &Capk<'_>, refused: bool) -> Result<()> {
    let name = format!("hold-{}", s.namespace);
    if !refused {
        return s
            .infra
            .delete(kind::ADMISSION_POLICY_BINDING, "", &name)
            .await;
    }
    let rule = json!({"apiGroups": ["cluster.x-k8s.io"], "apiVersions": ["*"], "resources": ["machines"], "operations": ["UPDATE"]});
    let label = |of| format!("{of}.metadata.?labels[?'{DETACHED}'].orValue('')");
    let (old, new, namespace) = (label("oldObject"), label("object"), &s.namespace);
    let expression = format!("request.namespace != '{namespace}' || {old} == {new}");
    let validation = json!({"expression": expression, "message": "not yet"});
    let policy =
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    for (kind, spec) in [
        (kind::ADMISSION_POLICY, policy),
        (kind::ADMISSION_POLICY_BINDING, binding),
    ] {
        let object = json!({"metadata": {"name": name}, "spec": spec});
        s.infra.create(kind, "", object).await?;
    }
    let dry_run = format!("{}?dryRun=All", capk.machine("a", |_| true).await?.name());
    eventually("the policy refuses", async || {
        let patch = json!({"metadata": {"labels": {DETACHED: "probe"}}});
        let answer = s.infra.patch(capk.machine_kind, namespace, &dry_run, patch);
        ensure!(
            answer
                .await
                .is_err_and(|it| format!("{it:#}").contains("not yet"))
        );
        Ok(())
    })
    .await
}

/// Waits until the deployment has just the Machines of these VMs, and checks that it asks for as many.
async fn is_left_with(s: &Scenario, capk: &Capk<'_>, vms: &[&str]) -> Result<()> {
    eventually(&format!("only {vms:?} have a Machine"), async || {
        let all = s.infra.list(capk.machine_kind, &s.namespace).await?;
        let mut left: Vec<_> = all
            .iter()
            .map(|it| it.text("/spec/infrastructureRef/name"))
            .collect();
        left.sort_unstable();
        ensure!(left == vms, "{left:?}");
        ensure!(
            all.iter().all(|it| is_back(it) && !it.terminating()),
            "{}",
            json!(all)
        );
        Ok(())
    })
    .await?;
    let (kind, name) = capk.owner(Owner::Deployment);
    let deployment = s.infra.get(kind, &s.namespace, name).await?;
    assert_eq!(deployment["spec"]["replicas"], vms.len());
    Ok(())
}

async fn is_undone(s: &Scenario, capk: &Capk<'_>) -> Result<()> {
    is_left_with(s, capk, &["a"]).await?;
    assert!(!s.deleted().iter().any(|vm| vm == "a"));
    s.guest().wait_in_service("a").await.map(drop)
}

/// Checks that `a` was drained and went, and only after this node had come.
async fn has_made_way_for(s: &Scenario, capk: &Capk<'_>, node: &str) -> Result<()> {
    s.reaches("a", "Replaced").await?;
    is_left_with(s, capk, &[node]).await?;
    s.guest().wait_in_service(node).await?;
    let came = s.guest().get(kind::NODE, "", node).await?;
    let mut deletions = s.journal().deletions;
    deletions.retain(|it| it.vm == "a");
    let came = came.time("/metadata/creationTimestamp")?;
    assert!(
        matches!(&deletions[..], [it] if it.cordoned && it.pods.is_empty() && came <= it.at),
        "{deletions:?}"
    );
    Ok(())
}

#[test]
fn the_node_serves_until_its_successor_is_ready_though_its_set_takes_it_back_once() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        stall(&s, &capk).await?;
        let stale = json!({"labels": {DEPLOYMENT_NAME: "workers"}});
        let taken_back = Instant::now();
        capk.edit_machine("a", stale).await?;
        capk.machine("a", |it| {
            it["metadata"]["labels"][DEPLOYMENT_NAME].is_null()
        })
        .await?;
        assert!(
            taken_back.elapsed() > secs(2),
            "the set had no time to come to rest"
        );
        capk.beside(async {
            s.rests_in("a", "Draining/AwaitingSuccessor").await?;
            assert!(!s.guest().is_cordoned("a").await?);
            capk.stall_provisioning(false);
            is_replaced(&s, "a").await?;
            has_made_way_for(&s, &capk, "a-next").await
        })
        .await
    });
}

#[test]
fn the_decider_may_be_killed_at_each_step() {
    run(async {
        let mut s = scenario_with_short_lease().await?;
        let capk = Capk::new(&s.pool, &s.guests[0], Release::Main).await?;
        add_worker(&s, &capk).await?;
        s.guest().block_drain("a").await?;
        let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";
        capk.edit_machine("a", json!({"annotations": {hook: ""}}))
            .await?;
        refuse_moves(&s, &capk, true).await?;
        s.mark_host(0).await?;

        // The detachment is stored and not yet made.
        s.wait_for("a", |it| it.text("/status/message").contains("not yet"))
            .await?;
        s.decider.kill().await?;
        refuse_moves(&s, &capk, false).await?;
        s.decider.restart().await?;

        // The successor becomes Ready unseen.
        capk.beside(capk.machine("a-next", |_| true)).await?;
        s.decider.kill().await?;
        capk.stall_provisioning(false);
        capk.beside(s.guest().wait_in_service("a-next")).await?;
        assert!(!s.guest().is_cordoned("a").await?);
        s.decider.restart().await?;

        s.reaches("a", "Draining/PodsBlocked").await?;
        s.decider.kill().await?;
        s.guest().unblock_drain("a").await?;
        assert!(is_detached(&capk.machine("a", |_| true).await?));
        s.decider.restart().await?;

        // The Machine goes unseen.
        capk.machine("a", Object::terminating).await?;
        s.decider.kill().await?;
        capk.edit_machine("a", json!({"annotations": {hook: null}}))
            .await?;
        capk.beside(is_left_with(&s, &capk, &["a-next"])).await?;
        s.decider.restart().await?;
        has_made_way_for(&s, &capk, "a-next").await?;
        assert_eq!(s.evacuations().await?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_cancel_puts_the_machine_back_and_removes_its_successor() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        stall(&s, &capk).await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        capk.beside(is_undone(&s, &capk)).await
    });
}

/// Both Machines are healthy, so only `delete-machine` tells the set which to remove.
#[test]
fn a_cancel_in_the_drain_removes_the_ready_successor_though_the_decider_is_killed_half_way() {
    run(async {
        let mut s = scenario_with_short_lease().await?;
        let capk = Capk::new(&s.pool, &s.guests[0], Release::Main).await?;
        stall(&s, &capk).await?;
        s.guest().block_drain("a").await?;
        capk.stall_provisioning(false);
        capk.beside(s.reaches("a", "Draining/PodsBlocked")).await?;
        refuse_moves(&s, &capk, true).await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        capk.machine("a-next", |it| annotation(it, DELETE_FIRST).is_some())
            .await?;
        s.decider.kill().await?;
        assert!(is_detached(&capk.machine("a", |_| true).await?));
        refuse_moves(&s, &capk, false).await?;
        s.decider.restart().await?;
        capk.beside(is_undone(&s, &capk)).await
    });
}

#[test]
fn a_successor_that_does_not_start_is_removed_and_the_vm_waits_with_an_alert() {
    run(async {
        let s = scenario(json!({"replaceFirst": true, "timeouts": {"return": "30s"}})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        stall(&s, &capk).await?;
        capk.beside(async {
            let waiting = s.rests_in("a", "Waiting/NoSuccessor").await?;
            assert_eq!(waiting["status"]["alert"], true);
            is_undone(&s, &capk).await
        })
        .await?;
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}

#[test]
fn a_rollout_that_overtakes_the_successor_ends_with_one_new_machine() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        stall(&s, &capk).await?;
        capk.roll_out(&["a-next"]);
        capk.beside(async {
            capk.machine("a-next-next", |_| true).await?;
            s.rests_in("a", "Draining/AwaitingSuccessor").await?;
            capk.stall_provisioning(false);
            s.reaches("a", "Replaced").await?;
            is_left_with(&s, &capk, &["a-next-next"]).await?;
            s.guest().wait_in_service("a-next-next").await
        })
        .await?;
        let first = s.journal().deletions.into_iter().find(|it| it.vm == "a");
        assert!(first.is_some_and(|it| it.cordoned && it.pods.is_empty()));
        Ok(())
    });
}

#[test]
fn a_scale_down_that_takes_the_successor_lets_the_node_go_without_one() {
    run(async {
        let s = scenario(json!({"replaceFirst": true})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        capk.add(Vm::new("b").on(1)).await?;
        stall(&s, &capk).await?;
        capk.scale_by(Owner::Deployment, -1).await?;
        capk.beside(has_made_way_for(&s, &capk, "b")).await
    });
}

#[test]
fn without_a_decider_doctor_names_a_detached_machine_and_its_fix_works() {
    run(async {
        let mut s = scenario(json!({"replaceFirst": true})).await?;
        let capk = Capk::new(&s.pool, &s.guests[0], Release::Main).await?;
        stall(&s, &capk).await?;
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
        let machine = capk.machine("a", is_detached).await?;
        let subject = format!("{}/{}", s.namespace, machine.name());
        let mut findings = answer.items("/findings").iter();
        let found = findings
            .find(|it| it["check"] == "machines" && it["subject"] == subject)
            .context("no finding")?;
        let patch = found.text("/fix").split('\'').nth(1).context("no patch")?;
        let patch = serde_json::from_str(patch)?;
        s.infra
            .patch(capk.machine_kind, &s.namespace, machine.name(), patch)
            .await?;
        capk.beside(is_undone(&s, &capk)).await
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
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        stall(&s, &capk).await?;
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
