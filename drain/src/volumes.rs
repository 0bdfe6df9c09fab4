//! Counts the volumes that a drain waits for: all that are attached to the node, but for those of
//! pods that stay. Counting from that side needs no memory of the evicted pods, so it survives a
//! restart.

use std::collections::{BTreeSet, HashMap, HashSet};

use decant_runtime::k8s::Key;
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Attachment {
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    source: Source,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    persistent_volume_name: Option<String>,
}

impl Attachment {
    /// The PersistentVolume that it attaches to `node`.
    pub fn volume_on(self, node: &str) -> Option<String> {
        (self.spec.node_name == node).then_some(self.spec.source.persistent_volume_name?)
    }
}

/// The two names of a claim's volume. Both are empty for a claim that has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub name: String,
    pub unique_name: String,
}

#[derive(Debug, Default)]
pub struct Volumes {
    /// The PersistentVolume of each VolumeAttachment to the node.
    pub attachments: HashMap<Key, String>,
    /// The claims that have been looked up.
    pub claims: HashMap<Key, Volume>,
}

impl Volumes {
    /// How many volumes are left to detach, and a claim to look up that might lower that count.
    pub fn left(
        &self,
        in_status: &BTreeSet<String>,
        staying: impl Iterator<Item = Key>,
    ) -> (usize, Option<Key>) {
        let (mut kept, mut unknown) = (HashSet::new(), None);
        for claim in staying {
            match self.claims.get(&claim) {
                Some(volume) => kept.extend([&volume.name, &volume.unique_name]),
                None => unknown = Some(claim),
            }
        }
        // Both sources name the same volumes, and either may be the last to let go.
        let attached = self
            .attachments
            .values()
            .filter(|name| !kept.contains(name))
            .count();
        let left = attached.max(in_status.iter().filter(|name| !kept.contains(name)).count());
        (left, if left > 0 { unknown } else { None })
    }
}
