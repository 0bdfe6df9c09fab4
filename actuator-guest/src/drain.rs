//! A guest's node as the target of a drain.

use decant_drain::{Note, Target};

use crate::{
    cluster::{Cluster, NodeWatch},
    node::Node,
};

pub struct GuestNode<'a> {
    pub cluster: &'a Cluster,
    pub nodes: NodeWatch,
}

impl Node {
    pub fn for_drain(&self) -> decant_drain::Node {
        decant_drain::Node {
            cordoned: self.seen.cordoned,
            unreachable: self.unreachable,
            volumes: self.volumes.clone(),
            ..<_>::default()
        }
    }
}

impl Target for GuestNode<'_> {
    fn name(&self) -> &str {
        self.nodes.name()
    }

    fn current(&mut self) -> decant_drain::Node {
        let node = self.nodes.current();
        node.map(|node| node.for_drain()).unwrap_or_default()
    }

    async fn changed(&mut self) {
        self.nodes.changed().await;
    }

    fn emit(&mut self, note: Note) {
        // Through a copy, or a change that the drain has yet to see would count as seen.
        let node = self.nodes.clone().current().unwrap_or_default();
        self.cluster
            .emit(&node, note.severity, note.reason, note.message);
    }

    fn count_call(&self, call: &'static str, result: &'static str) {
        self.cluster.metrics.pod_call(call, result);
    }
}
