//! Kubelets, and what Kubernetes does about one that falls silent.

use decant_core::{NodeName, VmiUid, view};

use super::{Change, Event, Naming, Node, Vm, World};
use crate::agenda::{Agenda, SECOND, emit};

impl World {
    /// Changes a Node, if it exists.
    pub fn edit_node(&mut self, guest: usize, name: &NodeName, edit: impl FnOnce(&mut Node)) {
        if let Some(node) = self.guests[guest].nodes.get_mut(name) {
            edit(node);
            node.version += 1;
            node.has_pods |= !node.shown.cordoned;
            node.tenants_cordon &= node.shown.cordoned;
            self.changed(Change::Node(guest, name.clone()));
        }
    }

    pub fn delete_node(&mut self, guest: usize, name: &NodeName) {
        self.guests[guest].nodes.remove(name);
        self.changed(Change::Node(guest, name.clone()));
    }

    /// A Ready Node that no VM stands behind, unless one has its name.
    pub fn add_decoy(&mut self, guest: usize, name: NodeName, provider: &str, agenda: &mut Agenda) {
        let new = Node {
            shown: view::Node {
                provider_id: provider.to_owned(),
                hostname: name.to_string(),
                ready: true,
                ..view::Node::default()
            },
            // Far from the versions of an earlier Node of the name.
            version: agenda.serial() << 32,
            notice: None,
            has_pods: true,
            blocked: agenda.now == 0 && agenda.percent(12),
            tenants_cordon: false,
        };
        self.guests[guest].nodes.entry(name.clone()).or_insert(new);
        self.changed(Change::Node(guest, name));
    }

    pub(super) fn join(&mut self, vm: usize, uid: &VmiUid, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        if it.rejoins && it.live().is_some_and(|vmi| vmi.uid == *uid) {
            emit!(agenda, "the kubelet of {} is Ready", it.id);
            self.register(vm, agenda);
            self.finish_rollout(vm, agenda);
        }
    }

    /// The VM's kubelet writes the truth into its Node. The VMI's UID serves as boot ID.
    pub fn register(&mut self, vm: usize, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let (Some(name), Some(vmi), true) = (it.node.clone(), it.live(), it.is_up()) else {
            return;
        };
        let (guest, control_plane, boot) = (it.guest, it.control_plane, vmi.uid.to_string());
        let (etcd, address) = (it.etcd, it.address_of(vmi));
        let (provider, hostname) = match it.naming {
            Naming::ProviderId | Naming::Twice => (format!("kubevirt://{}", it.id), String::new()),
            Naming::Hostname => (String::new(), it.hostname()),
            _ => Default::default(),
        };
        self.add_decoy(guest, name.clone(), "", agenda);
        self.edit_node(guest, &name, |node| {
            let shown = &mut node.shown;
            (shown.provider_id, shown.hostname) = (provider, hostname);
            shown.ready = true;
            shown.control_plane = control_plane;
            shown.etcd = etcd && !control_plane;
            (shown.addresses, shown.boot_id) = (vec![address], boot);
        });
    }

    /// The VM's Node is Ready, and nobody but its kubelet has had a say in what it shows.
    pub fn has_true_node(&self, vm: usize) -> bool {
        let (it, guest) = (&self.vms[vm], &self.guests[self.vms[vm].guest]);
        let node = it.node.as_ref().and_then(|name| guest.nodes.get(name));
        node.zip(it.live()).is_some_and(|(node, vmi)| {
            node.shown.ready && node.shown.boot_id == vmi.uid.as_str() && !guest.forged
        })
    }

    /// Its etcd runs. A Node that is not Ready stands for a machine that has failed.
    pub fn member_is_up(&self, vm: usize) -> bool {
        let it = &self.vms[vm];
        let booted = |node: &Node| {
            node.shown.ready
                && it
                    .live()
                    .is_some_and(|vmi| node.shown.boot_id == vmi.uid.as_str())
        };
        it.etcd && it.is_up() && !it.etcd_dead && self.node_of(vm).is_some_and(booted)
    }

    /// The node's last pod has left.
    pub fn drained(&mut self, guest: usize, name: &NodeName, agenda: &mut Agenda) {
        if let Some(node) = self.guests[guest].nodes.get_mut(name) {
            node.has_pods = false;
            self.changed(Change::Pods);
        }
        if let Some(vm) = self.vm_of(guest, name) {
            if self.vms[vm].hotplug {
                agenda.after(1..10 * SECOND, Event::Detach(vm));
            }
            agenda.after(100..SECOND, Event::RemoveMachine(vm));
        }
    }

    /// Some of the guest's Nodes may claim a VM that is not theirs.
    pub fn has_false_nodes(&self, guest: usize) -> bool {
        let twice = |vm: &Vm| vm.guest == guest && vm.naming == Naming::Twice;
        self.guests[guest].forged || self.vms.iter().any(twice)
    }

    pub(super) fn miss_heartbeats(&mut self, vm: usize, agenda: &mut Agenda) {
        let it = &self.vms[vm];
        let (guest, Some(name)) = (it.guest, it.node.clone()) else {
            return;
        };
        let booted = self.guests[guest].nodes.get(&name).zip(it.live());
        if booted.is_some_and(|(node, vmi)| node.shown.boot_id == vmi.uid.as_str() && vmi.ready) {
            return;
        }
        emit!(agenda, "the kubelet of {} is missed", it.id);
        if self.guests[guest].deletes_nodes {
            self.delete_node(guest, &name);
        } else {
            self.edit_node(guest, &name, |node| node.shown.ready = false);
        }
    }
}

impl Vm {
    pub fn hostname(&self) -> String {
        format!("os-{}", self.id.name)
    }
}
