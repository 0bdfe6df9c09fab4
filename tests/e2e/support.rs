//! What several subjects' scenarios share.

use std::time::Duration;

use anyhow::{Result, ensure};
use decant_tests::{
    Cluster, Object, Scenario, eventually, kind,
    kubevirt::{Boot, Migration, Vm},
};
use jiff::Timestamp;
use serde_json::{Value, json};

pub const NONE: [&str; 0] = [];

pub fn cause(evacuation: &Value) -> &str {
    evacuation.text("/status/fallback/cause")
}

pub fn deadline(evacuation: &Value) -> Result<Timestamp> {
    evacuation.time("/status/deadline")
}

/// The length of the present phase's window, to the second.
pub fn window(evacuation: &Value) -> Result<Duration> {
    let since = evacuation.time("/status/phaseSince")?;
    let seconds = deadline(evacuation)?.duration_since(since).as_secs_f64();
    Ok(Duration::from_secs(seconds.round() as u64))
}

pub async fn sleep_until(time: Timestamp) {
    let left = time.duration_since(Timestamp::now());
    tokio::time::sleep(left.try_into().unwrap_or_default()).await;
}

/// Lets a held migration run to its end.
pub fn let_migrate(s: &Scenario, vm: &str) {
    s.change(vm, |vm| vm.migration = Migration::QUICK);
}

/// Lets a held node come back.
pub fn let_boot(s: &Scenario, vm: &str) {
    s.change(vm, |vm| vm.boot = Boot::QUICK);
}

/// A VM that cannot migrate, and whose node stays down until [`let_boot`].
pub fn slow_to_return(s: &Scenario, vm: &str) -> Vm {
    s.vm(vm).not_migratable().boot(Boot::NEVER)
}

/// Checks that the infra actuator deleted the VMI once, with its node cordoned and empty.
#[track_caller]
pub fn assert_drained_first(s: &Scenario, vm: &str) {
    let mut deletions = s.journal().deletions;
    deletions.retain(|deletion| deletion.vm == vm);
    assert!(
        matches!(&deletions[..], [d] if d.cordoned && d.pods.is_empty() && d.by.contains("infra")),
        "{deletions:?}"
    );
}

/// What [`refuse`] answers.
pub const REFUSAL: &str = "not today";

/// Has admission refuse an operation on a resource whenever the CEL expression `when` holds, until
/// [`admit`] is called with the same `name`.
pub async fn refuse(
    cluster: &Cluster,
    name: &str,
    (operation, resource): (&str, &str),
    when: &str,
) -> Result<()> {
    let rule = |operation, resource| json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": [resource]});
    let refused = format!(
        "request.resource.resource == 'podtemplates' ? object.metadata.name == '{name}' : {when}"
    );
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule(operation, resource), rule("CREATE", "podtemplates")]},
        "validations": [{"expression": format!("!({refused})"), "message": REFUSAL}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    for (kind, spec) in [
        (kind::ADMISSION_POLICY, policy),
        (kind::ADMISSION_POLICY_BINDING, binding),
    ] {
        cluster
            .create(kind, "", json!({"metadata": {"name": name}, "spec": spec}))
            .await?;
    }
    let pod = json!({"spec": {"containers": [{"name": "main", "image": "none"}]}});
    let probe = json!({"metadata": {"name": name}, "template": pod});
    eventually("the policy is in force", async || {
        let answer = cluster
            .call(
                "POST",
                "/api/v1/namespaces/default/podtemplates?dryRun=All",
                &probe,
            )
            .await;
        ensure!(
            answer
                .as_ref()
                .is_err_and(|error| format!("{error:#}").contains(REFUSAL)),
            "{answer:?}"
        );
        Ok(())
    })
    .await
}

pub async fn admit(cluster: &Cluster, name: &str) -> Result<()> {
    cluster
        .delete(kind::ADMISSION_POLICY_BINDING, "", name)
        .await
}

/// Waits until what `decant` prints has each of `parts`, however it is wrapped.
pub async fn comes_to_show(s: &Scenario, args: &[&str], parts: &[&str]) -> Result<String> {
    eventually(&format!("decant {args:?} shows {parts:?}"), async || {
        let output = s.decant(args).await?;
        let code = output.code.unwrap_or_default();
        crate::cli::shows(output, code, parts)
    })
    .await
}

/// Waits for an Event of that reason about that object, and returns its message.
pub async fn event(cluster: &Cluster, namespace: &str, name: &str, reason: &str) -> Result<String> {
    let query = format!("fieldSelector=involvedObject.name={name},reason={reason}");
    eventually(&format!("{name} has the Event {reason}"), async || {
        let events = cluster.select(kind::EVENT, namespace, &query).await?;
        ensure!(events.len() == 1, "{events:?}");
        Ok(events[0].text("/message").to_owned())
    })
    .await
}

/// Waits until the decider exports that line.
pub async fn exports(s: &Scenario, sample: &str) -> Result<()> {
    eventually(sample, async || {
        let (_, exported) = s.decider.get("/metrics").await?;
        ensure!(exported.lines().any(|line| line == sample), "{exported}");
        Ok(())
    })
    .await
}
