//! What a drain is to do with a pod, and in which batch: by the pod's own label, or else by the
//! first MachineDrainRule that selects it. That is Cluster API's precedence (`GetPodsForEviction`).

use std::collections::{BTreeMap, HashMap};

use decant_proto::v1::{DrainBehavior, DrainRule, LabelRequirement};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};

use super::pod::{Behavior, Pod};

/// The API server gives every namespace this label.
const NAME: &str = "kubernetes.io/metadata.name";

type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Handling {
    pub behavior: Behavior,
    pub order: i32,
    /// The MachineDrainRule that says so.
    pub rule: Option<String>,
}

#[derive(Debug)]
struct PodSelector {
    pod: Selector,
    namespace: Selector,
    /// It asks for more of a namespace than its name.
    needs_labels: bool,
}

#[derive(Debug, Default)]
pub struct DrainRules {
    /// Without selectors, a rule selects every pod.
    rules: Vec<(Handling, Vec<PodSelector>)>,
    pub namespaces: HashMap<String, Labels>,
}

fn selector(requirements: &[LabelRequirement]) -> Option<Selector> {
    let expressions = requirements.iter().map(|it| LabelSelectorRequirement {
        key: it.key.clone(),
        operator: it.operator.clone(),
        values: Some(it.values.clone()),
    });
    let selector = LabelSelector {
        match_expressions: Some(expressions.collect()),
        match_labels: None,
    };
    selector.try_into().ok()
}

/// `None` for a rule in words of a later release.
fn read(rule: &DrainRule) -> Option<(Handling, Vec<PodSelector>)> {
    let (behavior, order) = match rule.behavior() {
        DrainBehavior::Unspecified => return None,
        DrainBehavior::Drain => (Behavior::Evict, rule.order),
        DrainBehavior::Skip => (Behavior::Skip, 0),
        DrainBehavior::WaitCompleted => (Behavior::WaitCompleted, 0),
    };
    let selectors = rule.pods.iter().map(|pods| {
        Some(PodSelector {
            pod: selector(&pods.labels)?,
            namespace: selector(&pods.namespace_labels)?,
            needs_labels: pods.namespace_labels.iter().any(|it| it.key != NAME),
        })
    });
    let handling = Handling {
        behavior,
        order,
        rule: Some(rule.name.clone()),
    };
    Some((handling, selectors.collect::<Option<_>>()?))
}

impl DrainRules {
    pub fn new(rules: &[DrainRule]) -> Self {
        Self {
            rules: rules.iter().filter_map(read).collect(),
            namespaces: HashMap::new(),
        }
    }

    /// Whether [`Self::namespaces`] must be kept up.
    pub fn need_namespaces(&self) -> bool {
        let mut selectors = self.rules.iter().flat_map(|(_, selectors)| selectors);
        selectors.any(|selector| selector.needs_labels)
    }

    /// `None` until the pod's namespace has been seen, if that matters. When namespaces are
    /// `unreadable`, a selector that needs their labels selects nothing.
    pub fn handling(&self, namespace: &str, pod: &Pod, unreadable: bool) -> Option<Handling> {
        if pod.behavior != Behavior::Evict {
            return Some(Handling {
                behavior: pod.behavior,
                ..Handling::default()
            });
        }
        for (handling, selectors) in &self.rules {
            let mut selected = selectors.is_empty();
            for selector in selectors.iter().filter(|it| it.pod.matches(&pod.labels)) {
                let labels = match selector.needs_labels {
                    false => &Labels::from([(NAME.into(), namespace.into())]),
                    true if unreadable => continue,
                    true => self.namespaces.get(namespace)?,
                };
                selected |= selector.namespace.matches(labels);
            }
            if selected {
                return Some(handling.clone());
            }
        }
        Some(Handling::default())
    }
}
