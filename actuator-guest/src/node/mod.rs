//! What we keep of a Node, and what of it the decider is told. No I/O.

mod change;
mod mark;

use std::collections::BTreeSet;

use decant_drain::{
    CSI_PREFIX,
    object::{Condition, Meta, Object},
};
use decant_proto::v1;
use decant_runtime::text;
use serde::Deserialize;

use self::mark::{Mark, field};
pub use self::{change::Change, mark::Signer};

/// The annotation that says that a cordon is Decant's, and whose.
const MARK: &str = "decant.dev/cordon";
/// The annotation that says whose the condition is.
const NOTICE: &str = "decant.dev/notice";
const HOLD: &str = "decant.dev/hold";
/// The annotation by which a tenant lets the next restart begin now.
const READY: &str = "decant.dev/ready";
const CONDITION: &str = "DecantRestartPending";
/// Cloud providers go by this label's presence, so its value is free to say that we set it.
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const EXCLUDED_BY_US: &str = "decant";
const ETCD_ROLE: &str = "node-role.kubernetes.io/etcd";
const CONTROL_PLANE_ROLES: [&str; 2] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
];
const ADDRESS_LIMIT: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct Node {
    /// What the decider is told.
    pub seen: v1::Node,
    pub uid: String,
    pub version: String,
    /// Its kubelet has fallen silent, so no pod will be reported gone and no volume unmounted.
    pub unreachable: bool,
    /// The unique names of its attached CSI volumes.
    pub volumes: BTreeSet<String>,
    /// The value of [`EXCLUDED`].
    excluded: Option<String>,
    /// These two may be another's.
    mark: Option<Mark>,
    notice: Option<(String, Signer)>,
    us: Signer,
}

impl Node {
    /// The Node as `us` may act on it. Another guest's or installation's cordon counts as the
    /// tenant's own: our decider has no record for it, and would lift it as a leftover.
    pub fn seen_by(mut self, us: &Signer) -> Self {
        self.us = us.clone();
        self.seen.cordon = self.our_mark().map(|mark| mark.cordon.clone());
        self.seen.announced = self.notice.as_ref().is_some_and(|(_, by)| us.owns(by));
        self
    }

    /// Keeps the earlier words on its trouble while only their numbers change. A kubelet rewrites
    /// "PLEG was last seen active 3m5s ago" every ten seconds, and each update costs a stored write.
    pub fn following(mut self, earlier: Option<&Self>) -> Self {
        let words = |it: &Self| {
            it.seen
                .trouble
                .replace(|c: char| c.is_ascii_digit() || c == '.', "")
        };
        if let Some(earlier) = earlier
            && words(earlier) == words(&self)
        {
            self.seen.trouble.clone_from(&earlier.seen.trouble);
        }
        self
    }

    fn our_mark(&self) -> Option<&Mark> {
        self.mark.as_ref().filter(|mark| self.us.owns(&mark.signer))
    }

    /// Whether external load balancers send traffic to it.
    pub fn is_backend(&self) -> bool {
        self.seen.ready && self.excluded.is_none()
    }
}

type Wire = Object<Spec, Status>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "providerID")]
    provider_id: String,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    addresses: Vec<Address>,
    node_info: Info,
    volumes_attached: Vec<Attached>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Info {
    #[serde(rename = "bootID")]
    boot_id: String,
    #[serde(rename = "systemUUID")]
    system_uuid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attached {
    name: String,
}

impl From<Wire> for Node {
    fn from(wire: Wire) -> Self {
        let Wire {
            metadata,
            spec,
            status,
        } = wire;
        let Meta {
            labels,
            annotations,
            ..
        } = &metadata;
        let label = |name| {
            labels
                .get(name)
                .map(|value| field(value))
                .unwrap_or_default()
        };
        let ready = Condition::find(&status.conditions, "Ready");
        let trouble = match ready {
            Some(ready) if ready.status != "True" => text::line(&ready.message),
            _ => String::new(),
        };
        let ready = ready.map(|ready| ready.status.as_str());
        let notice = Condition::find(&status.conditions, CONDITION).map(|condition| {
            let signer = annotations.get(NOTICE).map(|json| Signer::read(json));
            (text::line(&condition.message), signer.unwrap_or_default())
        });
        let addresses = status
            .addresses
            .iter()
            .filter(|address| address.r#type.ends_with("IP"));
        let volumes = status
            .volumes_attached
            .into_iter()
            .map(|volume| volume.name);
        Self {
            seen: v1::Node {
                restart_allowed: annotations
                    .get(READY)
                    .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false")),
                trouble,
                name: metadata.name.clone(),
                provider_id: field(&spec.provider_id),
                instance_id: label("node.kubernetes.io/instance-id"),
                hostname: label("kubernetes.io/hostname"),
                ready: ready == Some("True"),
                boot_id: field(&status.node_info.boot_id),
                addresses: addresses
                    .take(ADDRESS_LIMIT)
                    .map(|a| field(&a.address))
                    .collect(),
                control_plane: CONTROL_PLANE_ROLES
                    .iter()
                    .any(|role| labels.contains_key(*role)),
                cordoned: spec.unschedulable,
                held: annotations.contains_key(HOLD) || labels.contains_key(HOLD),
                etcd: labels.contains_key(ETCD_ROLE),
                system_uuid: field(&status.node_info.system_uuid),
                // See `seen_by`.
                cordon: None,
                announced: false,
            },
            unreachable: ready == Some("Unknown"),
            volumes: volumes
                .filter(|name| name.starts_with(CSI_PREFIX))
                .collect(),
            excluded: labels.get(EXCLUDED).cloned(),
            mark: annotations.get(MARK).map(|json| Mark::read(json)),
            notice,
            us: Signer::default(),
            uid: metadata.uid,
            version: metadata.resource_version,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_nodes_trouble_changes_with_its_words_and_not_with_its_numbers() {
        let node = |status, message| {
            let ready = json!({"type": "Ready", "status": status, "message": message});
            Node::deserialize(json!({"status": {"conditions": [ready]}})).unwrap()
        };
        let first = node("False", "PLEG was last seen active 3m5.1s ago");
        let next = |status, message| node(status, message).following(Some(&first)).seen.trouble;
        assert_eq!(
            next("False", "PLEG was last seen active 3m15s ago"),
            first.seen.trouble
        );
        assert_eq!(
            next("False", "cni plugin not initialized"),
            "cni plugin not initialized"
        );
        assert_eq!(next("True", "kubelet is posting ready status"), "");
    }
}
