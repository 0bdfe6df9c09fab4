//! EvacuationPolicies: the whole set whenever it changes, and each one's Valid condition.

use std::collections::BTreeMap;

use decant_core::policy::{Mode, Policy, PolicySpec};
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

use super::{
    crd::{EvacuationPolicy, PolicyStatus},
    later,
};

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
}

impl Found {
    /// A copy that takes the conditions along, so that they are written once.
    fn hand_over(&mut self) -> Self {
        Self {
            policy: self.policy.clone(),
            unsaid: self.unsaid.take(),
        }
    }
}

/// Yields all the policies, first when the list is complete and then with each change.
pub fn watch(client: Client, condition: http::Condition) -> impl Stream<Item = Vec<Found>> {
    let (mut all, mut complete) = (BTreeMap::new(), false);
    Watch::of::<EvacuationPolicy>(client, None)
        .reporting(condition)
        .stream()
        .filter_map(move |event| {
            match event {
                Event::Partial(_) => complete = false,
                Event::Complete => complete = true,
                Event::Applied(key, object) => {
                    drop(all.insert(key.name.clone(), read(key.name, object, complete)))
                }
                Event::Malformed(key, error) => {
                    all.insert(
                        key.name.clone(),
                        Found {
                            policy: Policy::unreadable(key.name, error),
                            unsaid: None,
                        },
                    );
                }
                Event::Deleted(key) => drop(all.remove(&key.name)),
            }
            ready(complete.then(|| all.values_mut().map(Found::hand_over).collect()))
        })
}

/// Once `watching`, any verdict on this generation will do: deciders of two releases may word theirs
/// differently, and must not take turns for ever.
fn read(name: String, object: Object, watching: bool) -> Found {
    let policy = read_spec(name, &object.spec.unwrap_or_default());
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
        if watching {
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
    }
}

/// A field or a word of a later release may be there to protect VMs, so it is not passed over: it
/// makes the policy invalid. The other fields still hold, and say whose VMs those are.
pub(super) fn read_spec(name: String, fields: &Map<String, Value>) -> Policy {
    let (mut readable, mut problems) = (Map::new(), Vec::new());
    for (key, value) in fields {
        match PolicySpec::deserialize(json!({key: value})) {
            Ok(alone) => {
                let unknown = later::unknown_fields(&json!({key: value}), &json!(alone), "");
                problems.extend(unknown.iter().map(|path| {
                    let path = path.trim_start_matches('.');
                    format!("{path}: this release of Decant does not know the field")
                }));
                readable.insert(key.clone(), value.clone());
            }
            Err(error) if key == "guests" => {
                return Policy::unreadable(name, format!("{key}: {error}"));
            }
            Err(error) => {
                problems.push(format!("{key}: {error}"));
                if key == "mode" {
                    readable.insert(key.clone(), json!(Mode::Observe));
                }
            }
        }
    }
    let mut policy = match PolicySpec::deserialize(readable) {
        Ok(spec) => Policy::new(name, spec),
        Err(error) => Policy::unreadable(name, error.to_string()),
    };
    policy.problems.extend(problems);
    policy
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
                "the policy is invalid; its guests' VMs are not restarted"
            );
        }
        let patch = Patch::Merge(json!({"status": {"conditions": conditions}}));
        let mut backoff = Backoff::default();
        // Only a passing error is retried: the status is a courtesy, and decides nothing.
        while let Err(error) =
            k8s::call(api.patch_status(&policy.name, &PatchParams::default(), &patch)).await
        {
            tracing::debug!(
                policy = policy.name,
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
}
