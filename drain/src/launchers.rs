//! The pods in which a host's VMs run.
//!
//! KubeVirt's webhook answers the eviction of one by marking its VMI and refusing, and goes on
//! refusing until the VMI has left (`pod-eviction-admitter.go` in virt-api). So the first eviction
//! does the work, and a later one matters only if the VMI has no mark by then.

use std::time::Duration;

use decant_runtime::{backoff::Backoff, k8s::Key};
use jiff::Timestamp;

use super::{Drain, Node, later};

/// A VM may take hours to leave. kubectl asks every 5 s all that time.
pub const BACKOFF: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(40));
/// Not at once, so that whoever keeps clearing a mark cannot make a tight loop of the drain.
const REMARK_AFTER: Duration = Duration::from_secs(1);

impl Drain {
    /// Brings the next eviction forward for each VM that has lost its mark, or has just arrived.
    pub(super) fn hasten_launchers(&mut self, node: &Node, now: Timestamp) {
        if self.unmarked == node.unmarked {
            return;
        }
        for (key, tracked) in &mut self.view.pods {
            let Some(name) = tracked.pod.vm.clone() else {
                continue;
            };
            let namespace = key.namespace.clone();
            let vm = Key { namespace, name };
            if node.unmarked.contains(&vm) && !self.unmarked.contains(&vm) {
                tracked.retry_at = tracked.retry_at.min(later(now, REMARK_AFTER));
                tracked.backoff.reset();
            }
        }
        self.unmarked.clone_from(&node.unmarked);
    }
}
