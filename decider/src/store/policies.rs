//! EvacuationPolicies: the whole set whenever it changes, and each one's Valid condition.

use std::collections::BTreeMap;

use decant_core::policy::Policy;
use decant_runtime::{
    backoff::Backoff,
    http,
    k8s::{self, Event, Watch},
    text,
};
use futures::{Stream, StreamExt, future::ready};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::crd::{Coverage, EvacuationPolicy, PolicyStatus};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    spec: Option<Map<String, Value>>,
    #[serde(default)]
    status: PolicyStatus,
}

/// A policy, and the conditions that its status should have, if ours is not among them.
pub struct Found {
    pub policy: Policy,
    pub unsaid: Option<Vec<Condition>>,
    pub generation: Option<i64>,
    pub coverage: Option<Coverage>,
}

impl Found {
    /// A copy that takes the conditions along, so that they are written once.
    fn hand_over(&mut self) -> Self {
        Self {
            policy: self.policy.clone(),
            unsaid: self.unsaid.take(),
            generation: self.generation,
            coverage: self.coverage.clone(),
        }
    }
}

/// Yields all the policies, first when the list is complete and then with each change.
pub fn watch(client: Client, condition: http::Condition) -> impl Stream<Item = Vec<Found>> {
    let (mut all, mut complete) = (BTreeMap::<_, Found>::new(), false);
    Watch::of::<EvacuationPolicy>(client, None)
        .reporting(condition)
        .stream()
        .filter_map(move |event| {
            match event {
                Event::Partial(_) => complete = false,
                Event::Complete => complete = true,
                Event::Applied(key, object) => {
                    let before = if complete { all.get(&key.name) } else { None };
                    let found = read(key.name.clone(), object, before.map(|it| &it.policy));
                    all.insert(key.name, found);
                }
                Event::Malformed(key, error) => {
                    all.insert(
                        key.name.clone(),
                        Found {
                            policy: Policy::unreadable(key.name, error),
                            unsaid: None,
                            generation: None,
                            coverage: None,
                        },
                    );
                }
                Event::Deleted(key) => drop(all.remove(&key.name)),
            }
            ready(complete.then(|| all.values_mut().map(Found::hand_over).collect()))
        })
}

/// While our verdict is that of `before`, any on this generation will do: deciders of two releases
/// may word theirs differently, and must not take turns for ever.
fn read(name: String, object: Object, before: Option<&Policy>) -> Found {
    let annotations = object.metadata.annotations.unwrap_or_default();
    let applied = annotations.get(LAST_APPLIED);
    let applied: Option<Value> = applied.and_then(|json| serde_json::from_str(json).ok());
    let spec = object.spec.unwrap_or_default();
    let policy = Policy::read(name, &spec, &applied.unwrap_or_default()["spec"]);
    let is_same_verdict = before.is_some_and(|before| before.problems == policy.problems);
    let (status, reason) = if policy.problems.is_empty() {
        ("True", "Valid")
    } else {
        ("False", "Invalid")
    };
    let wanted = Condition {
        type_: "Valid".to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: text::line(&policy.problems.join("; ")),
        observed_generation: object.metadata.generation,
        last_transition_time: Time(jiff::Timestamp::now()),
    };
    let said = object.status.conditions.iter().any(|condition| {
        if is_same_verdict {
            return condition.observed_generation == wanted.observed_generation;
        }
        *condition
            == Condition {
                last_transition_time: condition.last_transition_time.clone(),
                ..wanted.clone()
            }
    });
    // The patch replaces the whole list, in which a later release may have conditions of its own.
    let mut conditions = object.status.conditions;
    conditions.retain(|condition| condition.type_ != wanted.type_);
    conditions.push(wanted);
    Found {
        policy,
        unsaid: (!said).then_some(conditions),
        generation: object.metadata.generation,
        coverage: object.status.coverage,
    }
}

/// Writes the conditions that are missing, until that has worked.
pub async fn write_conditions(client: Client, found: Vec<Found>) {
    let api = Api::<EvacuationPolicy>::all(client);
    for (policy, conditions) in found
        .into_iter()
        .filter_map(|found| Some((found.policy, found.unsaid?)))
    {
        if !policy.problems.is_empty() {
            tracing::warn!(
                policy = policy.name,
                problems = text::line(&policy.problems.join("; ")),
                "the policy is invalid; {}",
                policy.consequence()
            );
        }
        write_status(&api, &policy.name, json!({"conditions": conditions})).await;
    }
}

/// Only a passing error is retried: the status is a courtesy, and decides nothing.
pub(super) async fn write_status(api: &Api<EvacuationPolicy>, name: &str, status: Value) {
    let patch = Patch::Merge(json!({"status": status}));
    let mut backoff = Backoff::default();
    while let Err(error) = k8s::call(api.patch_status(name, &PatchParams::default(), &patch)).await
    {
        tracing::debug!(
            policy = name,
            error = k8s::describe(&error),
            "cannot write its status"
        );
        if matches!(error, kube::Error::SerdeError(_))
            || k8s::code(&error).is_some_and(|code| code < 429)
        {
            break;
        }
        backoff.wait().await;
    }
}
