//! One guest cluster as the tasks see it: its Nodes, and the writes to them.

use std::{collections::BTreeMap, sync::Arc};

use decant_runtime::k8s::{self, Events, Severity};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, ObjectReference};
use kube::{
    Client, Resource,
    api::{Patch, PatchParams},
    core::Request,
};
use tokio::sync::{Semaphore, watch};
use tracing::{Instrument, Span, field::Empty, info_span};

use crate::{
    metrics::Metrics,
    node::{Change, Node},
};

/// Events on their way. More than this are dropped: the guest's API server is not taking them.
const PENDING_EVENTS: usize = 64;

pub type Nodes = BTreeMap<String, Arc<Node>>;

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub metrics: Metrics,
    pending_events: Arc<Semaphore>,
}

impl Cluster {
    pub fn new(client: Client, metrics: Metrics) -> Self {
        Self {
            client,
            metrics,
            pending_events: Semaphore::new(PENDING_EVENTS).into(),
        }
    }

    /// Logs what has happened to a node, and puts an Event on it without waiting.
    pub fn emit(&self, node: &Node, severity: Severity, reason: &str, message: String) {
        tracing::info!(reason, "{message}");
        let Ok(permit) = self.pending_events.clone().try_acquire_owned() else {
            return;
        };
        if node.uid.is_empty() {
            return;
        }
        let about = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(node.seen.name.clone()),
            uid: Some(node.uid.clone()),
            ..ObjectReference::default()
        };
        let events = Events::new(self.client.clone(), "decant");
        let reason = reason.to_owned();
        let write = async move {
            events.write(about, severity, &reason, &message).await;
            drop(permit);
        };
        tokio::spawn(write.in_current_span());
    }

    /// Makes one attempt. It runs to its end even if the caller is dropped, since the decider often
    /// sees a write, and moves on, before the answer is back and the tenant has been told.
    pub async fn write(
        &self,
        node: Arc<Node>,
        change: Change,
        other_backends: bool,
    ) -> kube::Result<()> {
        let (this, span) = (
            self.clone(),
            info_span!(
                "write",
                otel.name = format!("{} node", change.name()),
                otel.status_code = Empty
            ),
        );
        let write = async move {
            let result = this.patch(&node, &change, other_backends).await;
            let word = match result.as_ref().map_err(k8s::code) {
                Ok(()) => "ok",
                Err(Some(409)) => "conflict",
                Err(_) => "error",
            };
            if word == "error" {
                Span::current().record("otel.status_code", "error");
            }
            this.metrics.node_write(change.name(), word);
            if let (Ok(()), Some((severity, reason, message))) = (&result, event_for(change)) {
                this.emit(&node, severity, reason, message);
            }
            result
        };
        tokio::spawn(write.instrument(span))
            .await
            .map_err(|e| kube::Error::Service(e.into()))?
    }

    async fn patch(&self, node: &Node, change: &Change, other_backends: bool) -> kube::Result<()> {
        let patch = Patch::Strategic(node.patch(change, other_backends, Timestamp::now()));
        let params = PatchParams {
            field_manager: Some("decant".into()),
            ..<_>::default()
        };
        let (nodes, name) = (
            Request::new(core::Node::url_path(&(), None)),
            &node.seen.name,
        );
        let request = if change.is_to_status() {
            nodes.patch_subresource("status", name, &params, &patch)
        } else {
            nodes.patch(name, &params, &patch)
        };
        k8s::call(
            self.client
                .request_text(request.map_err(kube::Error::BuildRequest)?),
        )
        .await
        .map(drop)
    }
}

fn event_for(change: Change) -> Option<(Severity, &'static str, String)> {
    Some(match change {
        Change::Cordon(_) => (
            Severity::Normal,
            "Cordoned",
            "Cordoned, because this node's VM has to restart".into(),
        ),
        Change::Release => (
            Severity::Normal,
            "Uncordoned",
            "Decant has lifted its cordon".into(),
        ),
        Change::Announce(notice) => (Severity::Warning, "RestartPending", notice),
        Change::Mark(_) | Change::Include | Change::ClearReady | Change::Retract => return None,
    })
}

/// Follows the Node of one name, through deletion and a new registration too.
#[derive(Clone)]
pub struct NodeWatch {
    nodes: watch::Receiver<Nodes>,
    name: String,
    last: Option<Arc<Node>>,
}

impl NodeWatch {
    pub fn new(nodes: watch::Receiver<Nodes>, name: &str) -> Self {
        Self {
            nodes,
            name: name.to_owned(),
            last: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn current(&mut self) -> Option<Arc<Node>> {
        self.last = self.nodes.borrow().get(&self.name).cloned();
        self.last.clone()
    }

    /// Whether external load balancers have another node to send traffic to.
    pub fn other_backends(&self) -> bool {
        let nodes = self.nodes.borrow();
        nodes
            .iter()
            .any(|(name, node)| *name != self.name && node.is_backend())
    }

    /// Waits until the Node differs from what [`NodeWatch::current`] last returned.
    pub async fn changed(&mut self) {
        let differs = |nodes: &Nodes| nodes.get(&self.name) != self.last.as_ref();
        if self.nodes.wait_for(differs).await.is_err() {
            std::future::pending().await
        }
    }
}
