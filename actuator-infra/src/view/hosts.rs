//! The hosts: what the decider is told of each, and what a command for one goes by.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use decant_proto::v1;
use decant_runtime::k8s::Key;

use super::{Entry, View};
use crate::objects::{Host, Revision, Vmi};

/// Karpenter, before and from 1.0, and the cluster autoscaler drain under these and never cordon.
const DRAIN_TAINTS: [&str; 3] = [
    "karpenter.sh/disruption",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
];
/// Unless KubeVirt's CR names another.
const KUBEVIRT_DRAIN_TAINT: &str = "kubevirt.io/drain";
/// KubeVirt sets hundreds of labels under this domain, for CPU models and features.
const KUBEVIRT_FEATURES: &str = ".node.kubevirt.io/";

/// One host as its command sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct HostView {
    pub host: Arc<Host>,
    pub revision: Revision,
    /// An unfinished VMI is on it.
    pub has_vms: bool,
    /// Those of them that no eviction has marked.
    pub unmarked: BTreeSet<Key>,
}

impl View {
    pub fn host_view(&self, name: &str) -> Option<HostView> {
        let unmarked = self.running_on(name).filter(|(_, it)| !it.must_leave());
        Some(HostView {
            host: self.hosts()?.get(name)?.clone(),
            revision: self.revisions.get(name)?.clone(),
            has_vms: self.running_on(name).next().is_some(),
            unmarked: unmarked.map(|(key, _)| key.clone()).collect(),
        })
    }

    /// The hosts whose [`View::host_view`] may have changed since the last call.
    pub fn take_touched_hosts(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.touched_hosts)
    }

    /// The VMs with an unfinished VMI on a host.
    pub(super) fn running_on(&self, host: &str) -> impl Iterator<Item = (&Key, &Entry)> {
        let keys = self.residents.get(host).into_iter().flatten();
        keys.filter_map(|key| self.entries.get_key_value(key))
            .filter(|(_, entry)| entry.vmi.as_ref().is_some_and(|vmi| !vmi.state.finished))
    }

    pub(super) fn set_vmi(&mut self, key: &Key, vmi: Option<Box<Vmi>>) {
        let host = |view: &Self| view.entries.get(key).and_then(Entry::host).cloned();
        if let Some(old) = host(self) {
            let residents = self.residents.entry(old.clone()).or_default();
            residents.remove(key);
            if residents.is_empty() {
                self.residents.remove(&old);
            }
            self.touched_hosts.insert(old);
        }
        self.edit(key, |entry| entry.set_vmi(vmi));
        if let Some(new) = host(self) {
            let residents = self.residents.entry(new.clone()).or_default();
            residents.insert(key.clone());
            self.touched_hosts.insert(new);
        }
    }

    pub(super) fn set_node(&mut self, name: String, mut host: Option<Host>) {
        match host.as_mut().map(|it| std::mem::take(&mut it.revision)) {
            Some(revision) => self.revisions.insert(name.clone(), revision),
            None => self.revisions.remove(&name),
        };
        self.touched_hosts.insert(name.clone());
        self.set_host(name, host);
    }

    pub(super) fn set_host(&mut self, name: String, mut host: Option<Host>) {
        if let Some(host) = &mut host {
            host.drain_taint = self.drain_taint(host);
        }
        let earlier = self.hosts.get(&name).map(Arc::as_ref);
        if earlier == host.as_ref() {
            return;
        }
        let described = host.as_ref().map(|it| self.describe_host(it));
        if self.coverage.has_hosts() && earlier.map(|it| self.describe_host(it)) != described {
            match described {
                Some(described) => self.update.hosts.push(described),
                None => self.update.removed_hosts.push(name.clone()),
            }
        }
        let hosts = Arc::make_mut(&mut self.hosts);
        match host {
            Some(host) => hosts.insert(name, host.into()),
            None => hosts.remove(&name),
        };
        self.rooms.version += 1;
        if self.coverage.has_hosts() {
            self.recheck(self.checked.iter().cloned().collect());
        }
    }

    fn drain_taint(&self, host: &Host) -> Option<String> {
        let configured = self
            .kubevirt
            .as_ref()
            .and_then(|it| it.drain_taint.as_deref());
        let drains = |key: &String| {
            key == configured.unwrap_or(KUBEVIRT_DRAIN_TAINT)
                || DRAIN_TAINTS.contains(&key.as_str())
                || self.drain_taints.contains(key)
        };
        let taint = host
            .taints
            .iter()
            .find(|taint| taint.is_binding() && drains(&taint.key))?;
        Some(taint.key.clone())
    }

    pub(super) fn describe_host(&self, host: &Host) -> v1::Host {
        let taint = if host.cordoned {
            None
        } else {
            host.drain_taint.clone()
        };
        let labels = host.labels.iter();
        let labels = labels.filter(|(key, _)| !key.contains(KUBEVIRT_FEATURES));
        let mark = host.mark.as_ref().filter(|it| it.is_of(&self.installation));
        v1::Host {
            name: host.name.clone(),
            cordoned: host.is_drained(),
            drain_taint: taint.unwrap_or_default(),
            down: !host.ready,
            boot_id: host.boot_id.clone(),
            memory_bytes: host.allocatable.get("memory").try_into().unwrap_or(0),
            labels: labels
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            mark: mark.map(|mark| v1::HostMark {
                maintenance: mark.maintenance.clone(),
                cordoned: mark.cordoned,
                signalled: host.is_signalled(),
            }),
        }
    }
}
