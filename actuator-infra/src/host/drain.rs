//! A host as the target of a drain.

use std::sync::Arc;

use decant_drain::{Kind, Node, Note, Settings, Target};
use decant_proto::v1::HostCommand;
use decant_runtime::k8s::Events;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::watch;

use super::task::{Shared, changed};
use crate::view::HostView;

/// Our own pod is evicted like any other, and its successor carries on.
pub const SETTINGS: Settings = Settings {
    kind: Kind::Host,
    own_pod: None,
    patience: SignedDuration::from_secs(60),
};

pub struct HostTarget<'a> {
    pub command: &'a HostCommand,
    pub installation: &'a str,
    pub shared: &'a Shared,
    pub view: watch::Receiver<Option<Arc<HostView>>>,
}

impl Target for HostTarget<'_> {
    fn name(&self) -> &str {
        &self.command.host
    }

    fn current(&mut self) -> Node {
        let Some(view) = self.view.borrow_and_update().clone() else {
            return Node::default();
        };
        // Without our mark the host is another installation's, or has yet to be claimed.
        let ours = view
            .host
            .mark
            .as_ref()
            .is_some_and(|it| it.is_of(self.installation));
        Node {
            cordoned: view.host.cordoned && ours,
            unreachable: view.host.unreachable,
            volumes: view.revision.volumes.clone(),
            unmarked: view.unmarked.clone(),
        }
    }

    async fn changed(&mut self) {
        changed(&mut self.view).await;
    }

    /// The drain bounds how many there are.
    fn emit(&mut self, note: Note) {
        tracing::info!(
            host = self.command.host,
            reason = note.reason,
            "{}",
            note.message
        );
        let about = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(self.command.host.clone()),
            uid: self
                .view
                .borrow()
                .as_ref()
                .map(|it| it.revision.uid.clone()),
            ..ObjectReference::default()
        };
        let events = Events::new(self.shared.client.clone(), "decant");
        tokio::spawn(async move {
            events
                .write(about, note.severity, note.reason, &note.message)
                .await;
        });
    }

    fn count_call(&self, _call: &'static str, result: &'static str) {
        self.shared
            .evictions
            .get_or_create(&[("result", result)])
            .inc();
    }
}
