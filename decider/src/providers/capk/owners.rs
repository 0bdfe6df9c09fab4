//! What stands above a Machine: its Cluster, and the MachineSet, MachineDeployment or control plane
//! that replaces it. They say how many Machines there should be, and whether anything is paused.

use std::collections::BTreeMap;

use decant_core::GuestId;
use decant_runtime::k8s::{Event, Gap, Key, Watch};
use futures::{
    StreamExt,
    stream::{BoxStream, SelectAll},
};
use kube::Client;

use super::objects::{Machine, Owner};

pub const CLUSTER: &str = "Cluster";
pub const DEPLOYMENT: &str = "MachineDeployment";
pub const SET: &str = "MachineSet";
pub const KUBEADM: &str = "KubeadmControlPlane";
/// Those that `rights.yaml` lets the decider read. Whoever may create a Machine can name any kind
/// as its owner, so no watch is started for one that is not listed.
const CONTROL_PLANES: [&str; 5] = [
    KUBEADM,
    "RKE2ControlPlane",
    "KThreesControlPlane",
    "K0sControlPlane",
    "TalosControlPlane",
];
const CONTROL_PLANE_VERSIONS: [&str; 3] = [
    "controlplane.cluster.x-k8s.io/v1beta2",
    "controlplane.cluster.x-k8s.io/v1beta1",
    "controlplane.cluster.x-k8s.io/v1alpha3",
];

/// A kind, and the API version in which it is watched.
type Source = (&'static str, &'static str);

/// How many Machines each pool of each guest asks for.
pub type Pools = BTreeMap<(GuestId, String), usize>;

pub struct Owners {
    client: Client,
    watches: SelectAll<BoxStream<'static, (Source, Event<Owner>)>>,
    views: BTreeMap<Source, View>,
}

struct View {
    objects: BTreeMap<Key, Owner>,
    gap: Option<Gap>,
}

pub enum Change {
    /// An owner in this namespace is new, gone, or differs in what is used of it.
    Object {
        namespace: String,
    },
    Coverage,
}

impl Owners {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            watches: SelectAll::new(),
            views: BTreeMap::new(),
        }
    }

    /// Ends all watches, as when Cluster API has come to serve another version.
    pub fn clear(&mut self) {
        self.watches.clear();
        self.views.clear();
    }

    /// Watches Cluster API's own kinds, in the version in which it serves Machines.
    pub fn watch_core(&mut self, api_version: &'static str) {
        for kind in [CLUSTER, DEPLOYMENT, SET] {
            self.watch((kind, api_version));
        }
    }

    /// Watches the kind of this Machine's control plane. Returns whether that is a new watch.
    pub fn watch_control_plane(&mut self, machine: &Machine) -> bool {
        let Some(owner) = &machine.controller else {
            return false;
        };
        let kind = CONTROL_PLANES.into_iter().find(|it| *it == owner.kind);
        let version = CONTROL_PLANE_VERSIONS
            .into_iter()
            .find(|it| *it == owner.api_version);
        kind.zip(version).is_some_and(|source| self.watch(source))
    }

    fn watch(&mut self, source @ (kind, api_version): Source) -> bool {
        if self.views.contains_key(&source) {
            return false;
        }
        let watch = Watch::new(self.client.clone(), api_version, &plural(kind), None);
        let events = watch.optional().stream().map(move |event| (source, event));
        self.watches.push(events.boxed());
        let view = View {
            objects: BTreeMap::new(),
            gap: Some(Gap::Listing),
        };
        self.views.insert(source, view);
        true
    }

    pub fn gaps(&self) -> impl Iterator<Item = (String, &Gap)> {
        let views = self.views.iter();
        views.filter_map(|((kind, _), view)| view.gap.as_ref().map(|gap| (plural(kind), gap)))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Change {
        while let Some((source, event)) = self.watches.next().await {
            if let Some(change) = self.views.get_mut(&source).and_then(|it| it.apply(event)) {
                return change;
            }
        }
        std::future::pending().await
    }

    /// The objects of the kinds that may be read.
    fn readable(&self) -> impl Iterator<Item = (&'static str, &BTreeMap<Key, Owner>)> {
        let views = self.views.iter().filter(|(_, view)| view.is_readable());
        views.map(|((kind, _), view)| (*kind, &view.objects))
    }

    /// Whether the Machine or anything above it is paused.
    pub fn is_paused(&self, namespace: &str, machine: &Machine) -> bool {
        let paused = |kind: &str, name: &str| {
            let key = Key {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            };
            self.readable()
                .any(|(of, objects)| of == kind && objects.get(&key).is_some_and(|it| it.paused))
        };
        machine.paused
            || paused(CLUSTER, &machine.cluster)
            || machine
                .controller
                .iter()
                .any(|it| paused(&it.kind, &it.name))
            || machine
                .pool()
                .is_some_and(|(kind, name)| paused(kind, name))
    }

    pub fn cluster_labels(&self, namespace: &str, name: &str) -> Option<&BTreeMap<String, String>> {
        let key = Key {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        };
        let (_, clusters) = self.readable().find(|(kind, _)| *kind == CLUSTER)?;
        Some(&clusters.get(&key)?.labels)
    }

    pub fn pools(&self) -> Pools {
        let mut pools = Pools::new();
        for (kind, objects) in self.readable().filter(|(kind, _)| *kind != CLUSTER) {
            for (key, owner) in objects {
                let is_pool = kind != SET || !owner.in_deployment;
                if is_pool
                    && let Some((cluster, replicas)) = owner.cluster.as_deref().zip(owner.replicas)
                {
                    let guest = GuestId {
                        namespace: key.namespace.as_str().into(),
                        name: cluster.into(),
                    };
                    pools.insert((guest, pool_name((kind, &key.name))), replicas);
                }
            }
        }
        pools
    }
}

impl View {
    fn is_readable(&self) -> bool {
        !self.gap.as_ref().is_some_and(Gap::is_absent)
    }

    fn apply(&mut self, event: Event<Owner>) -> Option<Change> {
        let (key, changed) = match event {
            Event::Applied(key, owner) => {
                let before = self.objects.insert(key.clone(), owner.clone());
                (key, before != Some(owner))
            }
            Event::Deleted(key) | Event::Malformed(key, _) => {
                let before = self.objects.remove(&key);
                (key, before.is_some())
            }
            Event::Partial(gap) => {
                self.gap = Some(gap);
                return Some(Change::Coverage);
            }
            Event::Complete => {
                self.gap = None;
                return Some(Change::Coverage);
            }
        };
        changed.then_some(Change::Object {
            namespace: key.namespace,
        })
    }
}

/// A pool as the core and its records name it.
pub fn pool_name((kind, name): (&str, &str)) -> String {
    format!("{kind}/{name}")
}

fn plural(kind: &str) -> String {
    format!("{}s", kind.to_lowercase())
}
