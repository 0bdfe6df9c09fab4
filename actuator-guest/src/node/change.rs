//! The writes that make a Node what a command asks for. No I/O.

use decant_guards::node::{CordonChange, Intent, cordon_change};
use decant_proto::v1::{NodeCommand, NodeIntent};
use decant_runtime::text;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{CONDITION, EXCLUDED, EXCLUDED_BY_US, MARK, NOTICE, Node, READY, mark::Mark};

/// One write to a Node.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Cordon(Mark),
    /// Put our mark on a cordon that is already there.
    Mark(Mark),
    Release,
    /// Give the node back to its load balancers: the tenant has made our cordon their own.
    Include,
    /// Remove the tenant's `decant.dev/ready` from a node that is cordoned already.
    ClearReady,
    Announce(String),
    Retract,
}

impl Change {
    pub const NAMES: [&str; 7] = [
        "cordon",
        "adopt",
        "uncordon",
        "include",
        "clear-ready",
        "announce",
        "retract",
    ];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Cordon(_) => "cordon",
            Self::Mark(_) => "adopt",
            Self::Release => "uncordon",
            Self::Include => "include",
            Self::ClearReady => "clear-ready",
            Self::Announce(_) => "announce",
            Self::Retract => "retract",
        }
    }

    pub fn is_to_status(&self) -> bool {
        matches!(self, Self::Announce(_) | Self::Retract)
    }
}

impl Node {
    /// The next write that the command needs, if any.
    pub fn change(&self, command: &NodeCommand) -> Option<Change> {
        self.cordon_change(command)
            .or_else(|| self.uses_up_ready(command).then_some(Change::ClearReady))
            .or_else(|| self.notice_change(command))
    }

    /// Left in place, `decant.dev/ready` would also waive the notice of every later restart.
    fn uses_up_ready(&self, command: &NodeCommand) -> bool {
        self.seen.restart_allowed
            && matches!(command.intent(), NodeIntent::Drain | NodeIntent::Cordon)
    }

    fn excluded_by_us(&self) -> bool {
        self.excluded.as_deref() == Some(EXCLUDED_BY_US)
    }

    fn cordon_change(&self, command: &NodeCommand) -> Option<Change> {
        let wanted = Mark::new(&command.cordon.clone().unwrap_or_default(), self.us.clone());
        let ours = self.our_mark();
        let intent = match command.intent() {
            NodeIntent::Unspecified | NodeIntent::Announce => Intent::Leave,
            NodeIntent::Release => Intent::Release,
            NodeIntent::Adopt if self.mark.is_some() && ours.is_none() => Intent::Leave,
            NodeIntent::Adopt => Intent::Adopt(&wanted),
            NodeIntent::Drain | NodeIntent::Cordon => Intent::Cordon(&wanted),
        };
        match cordon_change(intent, self.seen.cordoned, ours) {
            Some(CordonChange::Cordon(_)) => Some(Change::Cordon(wanted)),
            Some(CordonChange::Sign(_)) => Some(Change::Mark(wanted)),
            Some(CordonChange::Release) => Some(Change::Release),
            None => (self.mark.is_none() && self.excluded_by_us()).then_some(Change::Include),
        }
    }

    fn notice_change(&self, command: &NodeCommand) -> Option<Change> {
        let shown = match &self.notice {
            Some((_, signer)) if !self.us.owns(signer) => return None,
            Some((message, _)) => Some(message),
            None => None,
        };
        let wanted = Some(text::line(&command.notice)).filter(|notice| !notice.is_empty());
        (wanted.as_ref() != shown).then(|| wanted.map_or(Change::Retract, Change::Announce))
    }

    /// A strategic merge patch. It holds only for this very version of the Node, or we could sign
    /// a cordon, or replace a notice, that someone else set a moment ago.
    ///
    /// Without `other_backends` the node stays in its load balancers. A drain may be blocked for
    /// hours, and the pods that still run would be unreachable all that time.
    pub fn patch(&self, change: &Change, other_backends: bool, now: Timestamp) -> Value {
        let mut patch = json!({"metadata": {"resourceVersion": self.version}});
        match change {
            Change::Cordon(mark) | Change::Mark(mark) => {
                patch["metadata"]["annotations"][MARK] = mark.write().into();
                patch["spec"]["unschedulable"] = true.into();
                if other_backends && self.excluded.is_none() {
                    patch["metadata"]["labels"][EXCLUDED] = EXCLUDED_BY_US.into();
                }
            }
            Change::ClearReady => patch["metadata"]["annotations"][READY] = Value::Null,
            Change::Release => {
                patch["metadata"]["annotations"][MARK] = Value::Null;
                patch["spec"]["unschedulable"] = Value::Null;
                if self.excluded_by_us() {
                    patch["metadata"]["labels"][EXCLUDED] = Value::Null;
                }
            }
            Change::Include => patch["metadata"]["labels"][EXCLUDED] = Value::Null,
            // A write to a Node's status may change its annotations too.
            Change::Announce(notice) => {
                let now = format!("{now:.0}");
                let mut condition = json!({
                    "type": CONDITION, "status": "True", "reason": "HostEvacuation",
                    "message": notice, "lastHeartbeatTime": now,
                });
                if self.notice.is_none() {
                    condition["lastTransitionTime"] = now.into();
                }
                patch["metadata"]["annotations"][NOTICE] = json!(self.us).to_string().into();
                patch["status"]["conditions"] = json!([condition]);
            }
            Change::Retract => {
                patch["metadata"]["annotations"][NOTICE] = Value::Null;
                patch["status"]["conditions"] = json!([{"type": CONDITION, "$patch": "delete"}]);
            }
        }
        if self.seen.restart_allowed && matches!(change, Change::Cordon(_)) {
            patch["metadata"]["annotations"][READY] = Value::Null;
        }
        patch
    }
}

#[cfg(test)]
mod tests {
    use NodeIntent::*;
    use decant_proto::v1;

    use super::*;
    use crate::node::Signer;

    fn signer(guest: &str, installation: &str) -> Signer {
        Signer {
            guest: guest.into(),
            installation: installation.into(),
        }
    }

    fn us() -> Signer {
        signer("ns/a", "one")
    }

    fn mark(evacuation: &str, signer: Signer) -> Mark {
        let cordon = v1::Cordon {
            evacuation: evacuation.into(),
            vmi_uid: "u".into(),
            boot_id: "b".into(),
        };
        Mark::new(&cordon, signer)
    }

    fn command(intent: NodeIntent) -> NodeCommand {
        NodeCommand {
            intent: intent.into(),
            cordon: Some(mark("new", us()).cordon),
            ..<_>::default()
        }
    }

    fn node(object: Value) -> Node {
        serde_json::from_value::<Node>(object)
            .unwrap()
            .seen_by(&us())
    }

    fn marked(cordoned: bool, mark: &str) -> Node {
        node(
            json!({"metadata": {"annotations": {MARK: mark}}, "spec": {"unschedulable": cordoned}}),
        )
    }

    #[test]
    fn a_cordon_without_a_mark_is_touched_only_to_adopt_it() {
        let tenants = node(json!({"spec": {"unschedulable": true}}));
        for intent in [Unspecified, Announce, Drain, Cordon, Release] {
            assert_eq!(tenants.change(&command(intent)), None, "{intent:?}");
        }
        assert_eq!(
            tenants.change(&command(Adopt)),
            Some(Change::Mark(mark("new", us())))
        );
        assert_eq!(node(json!({})).change(&command(Adopt)), None);
    }

    #[test]
    fn our_cordon_is_set_again_taken_over_and_lifted() {
        let new = mark("new", us());
        let change = |intent, cordoned, evacuation| {
            marked(cordoned, &mark(evacuation, us()).write()).change(&command(intent))
        };
        for intent in [Drain, Cordon] {
            assert_eq!(
                change(intent, false, "new"),
                Some(Change::Cordon(new.clone()))
            );
            assert_eq!(change(intent, true, "old"), Some(Change::Mark(new.clone())));
            assert_eq!(change(intent, true, "new"), None);
        }
        assert_eq!(change(Release, true, "old"), Some(Change::Release));
        assert_eq!(change(Release, false, "new"), Some(Change::Release));
    }

    #[test]
    fn anothers_cordon_and_notice_are_neither_reported_nor_changed() {
        for other in [signer("ns/twin", "one"), signer("ns/a", "two")] {
            let annotations =
                json!({MARK: mark("new", other.clone()).write(), NOTICE: json!(other).to_string()});
            let node = node(json!({
                "metadata": {"annotations": annotations, "labels": {EXCLUDED: EXCLUDED_BY_US}},
                "spec": {"unschedulable": true},
                "status": {"conditions": [{"type": CONDITION, "message": "theirs"}]},
            }));
            assert!(node.seen.cordoned && node.seen.cordon.is_none() && !node.seen.announced);
            for intent in [Announce, Adopt, Drain, Cordon, Release] {
                for notice in ["", "ours"] {
                    let command = NodeCommand {
                        notice: notice.into(),
                        ..command(intent)
                    };
                    assert_eq!(node.change(&command), None, "{intent:?}");
                }
            }
        }
    }

    #[test]
    fn a_mark_that_is_unsigned_or_damaged_is_ours() {
        let released = r#"{"evacuation":"new","vmiUid":"u","bootId":"b"}"#;
        for text in [released, "", "true", "{", "[1]", r#"{"evacuation": 3}"#] {
            let node = marked(true, text);
            assert!(node.seen.cordon.is_some(), "{text}");
            assert_eq!(node.change(&command(Release)), Some(Change::Release));
            assert_eq!(
                node.change(&command(Drain)),
                Some(Change::Mark(mark("new", us())))
            );
        }
    }

    #[test]
    fn what_we_write_reads_back_as_needing_no_write() {
        let command = NodeCommand {
            cordon: Some(v1::Cordon {
                evacuation: "long\n".repeat(200),
                ..<_>::default()
            }),
            notice: "two\nlines".repeat(200),
            ..command(Cordon)
        };
        let before = node(json!({"metadata": {"resourceVersion": "7"}}));
        let patch = |change: Option<_>| before.patch(&change.unwrap(), true, Timestamp::UNIX_EPOCH);
        let mut written = patch(before.cordon_change(&command));
        assert_eq!(written["metadata"]["resourceVersion"], "7");
        written["status"] = patch(before.notice_change(&command))["status"].take();
        assert_eq!(node(written).change(&command), None);
    }

    #[test]
    fn a_drain_uses_up_the_tenants_ready_whoever_cordoned_the_node() {
        let ready = |value: &str, cordoned: bool| {
            node(
                json!({"metadata": {"annotations": {READY: value}}, "spec": {"unschedulable": cordoned}}),
            )
        };
        let clears = |node: &Node, intent| {
            node.change(&command(intent)).is_some_and(|change| {
                let patch = node.patch(&change, true, Timestamp::UNIX_EPOCH);
                patch["metadata"]["annotations"].get(READY) == Some(&Value::Null)
            })
        };
        for cordoned in [false, true] {
            for (value, counts) in [
                ("", true),
                ("true", true),
                ("false", false),
                ("False", false),
            ] {
                let node = ready(value, cordoned);
                assert_eq!(node.seen.restart_allowed, counts, "{value}");
                assert_eq!([Drain, Cordon].map(|it| clears(&node, it)), [counts; 2]);
                assert_eq!(
                    [Announce, Adopt, Release].map(|it| clears(&node, it)),
                    [false; 3]
                );
            }
        }
    }
}
