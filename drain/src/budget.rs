//! Foretells what PodDisruptionBudgets will say to an eviction. The API server has the last word:
//! this only decides when asking again is worth a call, and what a plan shows.

use std::sync::Arc;

use decant_guards::BlockerCause as Cause;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

use super::{
    pod::{Phase, Pod},
    refusal::Refusal,
};
use crate::object::Object;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Wire")]
pub struct Budget {
    pub name: String,
    /// A PDB without a selector selects no pod.
    selector: Option<Selector>,
    always_allows_unready: bool,
    /// Its status is as new as its spec.
    current: bool,
    status: Status,
}

type Wire = Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    selector: Option<LabelSelector>,
    unhealthy_pod_eviction_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    disruptions_allowed: i32,
    current_healthy: i32,
    desired_healthy: i32,
}

impl From<Wire> for Budget {
    fn from(wire: Wire) -> Self {
        let Wire {
            metadata,
            spec,
            status,
        } = wire;
        Self {
            name: metadata.name,
            selector: spec.selector.and_then(|selector| selector.try_into().ok()),
            always_allows_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
            current: status.observed_generation >= metadata.generation,
            status,
        }
    }
}

impl Budget {
    /// For a pod of its own namespace.
    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| selector.matches(&pod.labels))
    }

    /// How many disruptions it allows now.
    pub fn allowed(&self) -> usize {
        if self.current {
            self.status.disruptions_allowed.try_into().unwrap_or(0)
        } else {
            0
        }
    }
}

pub enum Forecast<'a> {
    Free,
    /// The eviction passes, and spends one disruption of this budget.
    Spends(&'a Budget),
    Refused,
}

/// Follows the API server's rules. `budgets` are those that select the pod.
pub fn forecast<'a>(pod: &Pod, budgets: &'a [Arc<Budget>]) -> Forecast<'a> {
    if pod.phase != Phase::Running || pod.terminating {
        return Forecast::Free;
    }
    let budget = match budgets {
        [] => return Forecast::Free,
        [budget] => budget,
        _ => return Forecast::Refused,
    };
    let Status {
        current_healthy,
        desired_healthy,
        ..
    } = budget.status;
    let healthy = desired_healthy > 0 && current_healthy >= desired_healthy;
    if !pod.ready && (budget.always_allows_unready || healthy) {
        Forecast::Free
    } else if budget.allowed() > 0 {
        Forecast::Spends(budget)
    } else {
        Forecast::Refused
    }
}

/// The refusal that [`forecast`] expects, in words.
pub fn expected_refusal(pod: &Pod, budgets: &[Arc<Budget>]) -> Option<Refusal> {
    let Forecast::Refused = forecast(pod, budgets) else {
        return None;
    };
    Some(match budgets {
        [budget] => {
            let Status {
                current_healthy,
                desired_healthy,
                ..
            } = budget.status;
            let message = format!(
                "{} allows no disruption: it needs {desired_healthy} healthy pods and has {current_healthy}",
                budget.name
            );
            Refusal::new(Cause::DisruptionBudget, &message)
        }
        _ => Refusal::new(
            Cause::MultipleBudgets,
            "a pod with more than one PDB cannot be evicted",
        ),
    })
}
