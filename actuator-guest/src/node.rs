//! What we keep of a Node, and the writes that make it what a command asks for. No I/O.

use std::collections::BTreeSet;

use decant_guards::node::{CordonChange, Intent, cordon_change};
use decant_proto::v1::{self, NodeCommand, NodeIntent};
use decant_runtime::text;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::object::{Condition, Meta, Object};

/// The annotation that says that a cordon is ours.
const MARK: &str = "decant.dev/cordon";
const HOLD: &str = "decant.dev/hold";
const CONDITION: &str = "DecantRestartPending";
/// How the unique name of a CSI volume begins in a Node's status.
pub const CSI_PREFIX: &str = "kubernetes.io/csi/";
const CONTROL_PLANE_ROLES: [&str; 2] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
];
/// A tenant writes these fields, and the decider refuses a message that is too large.
const FIELD_LIMIT: usize = 320;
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
    notice: Option<String>,
}

/// One write to a Node.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Cordon(v1::Cordon),
    /// Put our mark on a cordon that is already there.
    Mark(v1::Cordon),
    Release,
    Announce(String),
    Retract,
}

impl Node {
    /// The write that the cordon and its mark need, if any.
    pub fn cordon_change(&self, command: &NodeCommand) -> Option<Change> {
        let wanted = Mark::bounded(command.cordon.clone().unwrap_or_default());
        let intent = match command.intent() {
            NodeIntent::Unspecified | NodeIntent::Announce => Intent::Leave,
            NodeIntent::Release => Intent::Release,
            NodeIntent::Adopt => Intent::Adopt(&wanted),
            NodeIntent::Drain | NodeIntent::Cordon => Intent::Cordon(&wanted),
        };
        let change = cordon_change(intent, self.seen.cordoned, self.seen.cordon.as_ref())?;
        Some(match change {
            CordonChange::Cordon(_) => Change::Cordon(wanted),
            CordonChange::Sign(_) => Change::Mark(wanted),
            CordonChange::Release => Change::Release,
        })
    }

    /// The write that the condition needs, if any.
    pub fn notice_change(&self, command: &NodeCommand) -> Option<Change> {
        let wanted = Some(text::line(&command.notice)).filter(|notice| !notice.is_empty());
        (wanted != self.notice).then(|| wanted.map_or(Change::Retract, Change::Announce))
    }

    /// A strategic merge patch. One that touches the cordon holds only for this very version of
    /// the Node, or we could put our mark on a cordon that the tenant set a moment ago.
    pub fn patch(&self, change: &Change, now: Timestamp) -> Value {
        let cordon = |mark: Option<&v1::Cordon>| {
            let text = mark.map(Mark::write);
            json!({
                "metadata": {"resourceVersion": self.version, "annotations": {MARK: text}},
                "spec": {"unschedulable": mark.map(|_| true)},
            })
        };
        let condition = |condition: Value| json!({"status": {"conditions": [condition]}});
        match change {
            Change::Cordon(mark) | Change::Mark(mark) => cordon(Some(mark)),
            Change::Release => cordon(None),
            Change::Retract => condition(json!({"type": CONDITION, "$patch": "delete"})),
            Change::Announce(notice) => {
                let now = format!("{now:.0}");
                let mut fields = json!({
                    "type": CONDITION, "status": "True", "reason": "HostEvacuation",
                    "message": notice, "lastHeartbeatTime": now,
                });
                if self.notice.is_none() {
                    fields["lastTransitionTime"] = now.into();
                }
                condition(fields)
            }
        }
    }
}

impl Change {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Cordon(_) => "cordon",
            Self::Mark(_) => "adopt",
            Self::Release => "uncordon",
            Self::Announce(_) => "announce",
            Self::Retract => "retract",
        }
    }

    pub fn is_to_status(&self) -> bool {
        matches!(self, Self::Announce(_) | Self::Retract)
    }
}

/// The value of [`MARK`], as JSON.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mark {
    evacuation: String,
    vmi_uid: String,
    boot_id: String,
}

impl Mark {
    /// A damaged mark still says that the cordon is ours, so that the decider can lift it.
    fn read(json: &str) -> v1::Cordon {
        let mark: Self = serde_json::from_str(json).unwrap_or_default();
        Self::bounded(v1::Cordon {
            evacuation: mark.evacuation,
            vmi_uid: mark.vmi_uid,
            boot_id: mark.boot_id,
        })
    }

    fn write(mark: &v1::Cordon) -> String {
        json!({"evacuation": mark.evacuation, "vmiUid": mark.vmi_uid, "bootId": mark.boot_id})
            .to_string()
    }

    fn bounded(mark: v1::Cordon) -> v1::Cordon {
        v1::Cordon {
            evacuation: field(&mark.evacuation),
            vmi_uid: field(&mark.vmi_uid),
            boot_id: field(&mark.boot_id),
        }
    }
}

fn field(value: &str) -> String {
    text::clean(value, FIELD_LIMIT)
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
        let ready = Condition::find(&status.conditions, "Ready").map(|ready| ready.status.as_str());
        let notice = Condition::find(&status.conditions, CONDITION).map(|c| text::line(&c.message));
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
                cordon: annotations.get(MARK).map(|json| Mark::read(json)),
                held: annotations.contains_key(HOLD) || labels.contains_key(HOLD),
                announced: notice.is_some(),
                ..Default::default()
            },
            unreachable: ready == Some("Unknown"),
            volumes: volumes
                .filter(|name| name.starts_with(CSI_PREFIX))
                .collect(),
            notice,
            uid: metadata.uid,
            version: metadata.resource_version,
        }
    }
}

#[cfg(test)]
mod tests {
    use NodeIntent::*;

    use super::*;

    fn mark(evacuation: &str) -> v1::Cordon {
        v1::Cordon {
            evacuation: evacuation.into(),
            vmi_uid: "u".into(),
            boot_id: "b".into(),
        }
    }

    fn change(intent: NodeIntent, cordoned: bool, marked: Option<&str>) -> Option<Change> {
        let seen = v1::Node {
            cordoned,
            cordon: marked.map(mark),
            ..<_>::default()
        };
        let command = NodeCommand {
            intent: intent.into(),
            cordon: Some(mark("new")),
            ..<_>::default()
        };
        Node {
            seen,
            ..<_>::default()
        }
        .cordon_change(&command)
    }

    #[test]
    fn a_cordon_without_our_mark_is_touched_only_to_adopt_it() {
        for intent in [Unspecified, Announce, Drain, Cordon, Release] {
            assert_eq!(change(intent, true, None), None, "{intent:?}");
        }
        assert_eq!(change(Adopt, true, None), Some(Change::Mark(mark("new"))));
        assert_eq!(change(Adopt, false, None), None);
    }

    #[test]
    fn our_cordon_is_set_again_taken_over_and_lifted() {
        for intent in [Drain, Cordon] {
            assert_eq!(
                change(intent, false, None),
                Some(Change::Cordon(mark("new")))
            );
            assert_eq!(
                change(intent, false, Some("new")),
                Some(Change::Cordon(mark("new")))
            );
            assert_eq!(
                change(intent, true, Some("old")),
                Some(Change::Mark(mark("new")))
            );
            assert_eq!(change(intent, true, Some("new")), None);
        }
        assert_eq!(change(Release, true, Some("old")), Some(Change::Release));
        assert_eq!(change(Release, false, Some("new")), Some(Change::Release));
    }

    #[test]
    fn what_we_write_reads_back_as_needing_no_write() {
        let command = NodeCommand {
            intent: Cordon.into(),
            cordon: Some(mark(&"long\n".repeat(200))),
            notice: "two\nlines".repeat(200),
            ..<_>::default()
        };
        let before = Node {
            version: "7".into(),
            ..<_>::default()
        };
        let patch = |change: Option<_>| before.patch(&change.unwrap(), Timestamp::UNIX_EPOCH);
        let mut written = patch(before.cordon_change(&command));
        assert_eq!(written["metadata"]["resourceVersion"], "7");
        written["status"] = patch(before.notice_change(&command))["status"].take();
        let after: Node = serde_json::from_value(written).unwrap();
        assert_eq!(
            (after.cordon_change(&command), after.notice_change(&command)),
            (None, None)
        );
    }

    #[test]
    fn a_damaged_mark_is_still_ours() {
        for damaged in ["", "true", "{", "[1]", r#"{"evacuation": 3}"#] {
            let node = json!({"metadata": {"annotations": {MARK: damaged}}});
            let node: Node = serde_json::from_value(node).unwrap();
            assert_eq!(node.seen.cordon, Some(v1::Cordon::default()), "{damaged}");
        }
    }
}
