//! What a drain needs of the actuator that runs it.

use std::collections::BTreeSet;

use decant_runtime::k8s::Key;

use super::Note;

/// How the unique name of a CSI volume begins in a Node's status.
pub const CSI_PREFIX: &str = "kubernetes.io/csi/";

/// A missing Node reads as the default, which is not cordoned and so holds everything up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub cordoned: bool,
    /// Its kubelet has fallen silent, so no pod will be reported gone and no volume unmounted.
    pub unreachable: bool,
    /// The unique names of its attached CSI volumes.
    pub volumes: BTreeSet<String>,
    /// The VMs on a host that no eviction has marked.
    pub unmarked: BTreeSet<Key>,
}

/// The Node that is drained, as its actuator watches it.
pub trait Target {
    fn name(&self) -> &str;

    fn current(&mut self) -> Node;

    /// Waits until the Node may differ from what [`Target::current`] last returned. Cancel safe.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;

    /// Puts an Event on the Node, without waiting.
    fn emit(&mut self, note: Note);

    /// Counts an eviction or a delete that has been answered.
    fn count_call(&self, call: &'static str, result: &'static str);
}
