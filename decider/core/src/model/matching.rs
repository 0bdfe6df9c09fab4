//! Finds a VM's node by the VM's own identity (invariant 5). The host's name is never looked at.

use std::sync::Arc;

use decant_guards::fault;
use imbl::OrdMap;

use crate::{
    NodeName, VmId,
    index::{Index, put},
    view::{Node, Vm},
};

const PROVIDER: &str = "kubevirt://";

/// Something that a node and its VM have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Override(NodeName),
    Provider(Arc<str>),
    Uuid(Arc<str>),
    Instance(Arc<str>),
    Name(Arc<str>),
    Hostname(Arc<str>),
}

impl Key {
    pub fn text(&self) -> Arc<str> {
        match self {
            Self::Override(name) => name.as_str().into(),
            Self::Provider(text)
            | Self::Uuid(text)
            | Self::Instance(text)
            | Self::Name(text)
            | Self::Hostname(text) => text.clone(),
        }
    }
}

/// The ways to find a VM's node, best first. The first that any node fits decides.
pub(crate) fn keys_of_vm(id: &VmId, vm: &Vm) -> Vec<Vec<Key>> {
    if let Some(host) = vm.vmi.as_ref().and_then(|vmi| vmi.host.as_ref())
        && fault!("match-by-host")
    {
        return vec![vec![Key::Override(host.as_str().into())]];
    }
    if let Some(name) = &vm.node_name {
        // An override that fits nothing is a mistake to report, not a reason to guess.
        return vec![vec![Key::Override(name.clone())]];
    }
    let mut ways = vec![
        vec![
            Key::Provider(id.to_string().into()),
            Key::Provider(id.name.clone()),
        ],
        uuid(&vm.firmware_uuid).into_iter().collect(),
        vec![Key::Instance(id.name.clone())],
        vec![Key::Name(id.name.clone())],
    ];
    if !vm.hostname.is_empty() {
        ways.push(vec![Key::Hostname(vm.hostname.as_str().into())]);
    }
    ways
}

/// Firmware and kernels disagree on the case of its digits.
fn uuid(text: &str) -> Option<Key> {
    (!text.is_empty()).then(|| Key::Uuid(text.to_ascii_lowercase().into()))
}

pub(crate) fn keys_of_node(name: &NodeName, node: &Node) -> Vec<Key> {
    let mut keys = vec![Key::Override(name.clone())];
    // A node that names another VM as its provider is not this one's, whatever it is called.
    if let Some(provider) = node.provider_id.strip_prefix(PROVIDER) {
        keys.push(Key::Provider(provider.into()));
        return keys;
    }
    keys.extend(uuid(&node.system_uuid));
    keys.extend([
        Key::Instance(node.instance_id.as_str().into()),
        Key::Name(name.as_str().into()),
        Key::Hostname(name.as_str().into()),
        Key::Hostname(node.hostname.as_str().into()),
    ]);
    keys
}

/// A guest's nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Nodes {
    by_name: OrdMap<NodeName, Arc<Node>>,
    by_key: Index<Key, NodeName>,
}

impl Nodes {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.by_name.get(name).map(Arc::as_ref)
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &NodeName> {
        self.by_name.keys()
    }

    /// Returns the keys whose matches may have changed.
    pub fn set(&mut self, name: &NodeName, node: Option<Node>) -> Vec<Key> {
        let keys = |node: Option<&Node>| node.map_or(Vec::new(), |it| keys_of_node(name, it));
        let (old, new) = (keys(self.get(name)), keys(node.as_ref()));
        put(&mut self.by_name, name, node.map(Arc::new));
        if old == new {
            return Vec::new();
        }
        old.iter().for_each(|key| self.by_key.set(key, name, false));
        new.iter().for_each(|key| self.by_key.set(key, name, true));
        [old, new].concat()
    }

    /// Up to `limit` of the nodes that fit the VM best.
    pub fn fitting(&self, id: &VmId, vm: &Vm, limit: usize) -> Vec<&NodeName> {
        let fit = |keys: Vec<Key>| -> Vec<_> {
            keys.iter()
                .flat_map(|key| self.by_key.get(key))
                .take(limit)
                .collect()
        };
        let mut ways = keys_of_vm(id, vm).into_iter().map(fit);
        ways.find(|names| !names.is_empty()).unwrap_or_default()
    }

    /// The VM's node, if exactly one fits.
    pub fn find(&self, id: &VmId, vm: &Vm) -> Option<&NodeName> {
        match self.fitting(id, vm, 2)[..] {
            [name] => Some(name),
            _ => None,
        }
    }
}
