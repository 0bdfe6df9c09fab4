//! Finds a VM's node by the VM's own identity (invariant 5). The host's name is never looked at.

use std::collections::BTreeMap;

use crate::{
    NodeName, VmId,
    view::{Node, Vm},
};

const PROVIDER: &str = "kubevirt://";

#[derive(Debug)]
pub(crate) enum Match<'a> {
    One(&'a NodeName, &'a Node),
    None,
    Several(Vec<&'a NodeName>),
}

impl<'a> Match<'a> {
    pub fn one(self) -> Option<(&'a NodeName, &'a Node)> {
        match self {
            Self::One(name, node) => Some((name, node)),
            _ => None,
        }
    }
}

/// Tries the override, the provider ID, the instance ID, the name and the hostname, and stops at
/// the first that any node fits.
pub(crate) fn find_node<'a>(id: &VmId, vm: &Vm, nodes: &'a BTreeMap<NodeName, Node>) -> Match<'a> {
    if let Some(name) = &vm.node_name {
        // An override that fits nothing is a mistake to report, not a reason to guess.
        return nodes
            .get_key_value(name)
            .map_or(Match::None, |(name, node)| Match::One(name, node));
    }
    let rank = |name: &NodeName, node: &Node| match node.provider_id.strip_prefix(PROVIDER) {
        // A node that names another VM as its provider is not this one's, whatever it is called.
        Some(provider) => {
            let fits = match provider.split_once('/') {
                Some((namespace, name)) => namespace == &*id.namespace && name == &*id.name,
                None => provider == &*id.name,
            };
            fits.then_some(0)
        }
        None => {
            let by_hostname = !vm.hostname.is_empty()
                && (name.as_str() == vm.hostname || node.hostname == vm.hostname);
            let ways = [
                node.instance_id == *id.name,
                name.as_str() == &*id.name,
                by_hostname,
            ];
            ways.iter().position(|fits| *fits).map(|way| way + 1)
        }
    };
    let ranked: Vec<_> = nodes
        .iter()
        .filter_map(|(name, node)| Some((rank(name, node)?, name, node)))
        .collect();
    let best = ranked.iter().map(|(rank, ..)| *rank).min();
    let best: Vec<_> = ranked
        .into_iter()
        .filter(|(rank, ..)| Some(*rank) == best)
        .collect();
    match best[..] {
        [] => Match::None,
        [(_, name, node)] => Match::One(name, node),
        _ => Match::Several(best.iter().map(|(_, name, _)| *name).collect()),
    }
}
