//! All that is known about one VM name.

use std::collections::BTreeMap;

use decant_guards::vm::Owner;
use decant_proto::v1::{self, VmName, WayBack};
use decant_runtime::k8s::Key;

use crate::objects::{Identity, Migration, Vm, Vmi};

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub vm: Option<Box<Vm>>,
    pub vmi: Option<Box<Vmi>>,
    /// The VMIMs that name it. Boxed, since a map with one entry takes room for eleven.
    pub migrations: BTreeMap<String, Box<Migration>>,
    pub preflight: Option<Box<WayBack>>,
    /// A stop was requested. KubeVirt drops the request once the VMI has gone, after which a
    /// stopped VM looks like one that waits for our `start`.
    pub stopped: bool,
}

pub fn name(key: &Key) -> VmName {
    VmName {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
    }
}

pub fn key(name: VmName) -> Key {
    Key {
        namespace: name.namespace,
        name: name.name,
    }
}

/// The state of the VM that owns a VMI, or that would make one.
pub fn owner(vm: Option<&Vm>, vmi: Option<&Vmi>) -> Owner {
    match (vm, vmi) {
        (_, Some(vmi)) if vmi.owner.is_none() => Owner::None,
        (Some(vm), vmi) if vmi.is_none_or(|vmi| vm.owns(vmi)) && !vm.is_stopping() => Owner::Active,
        // This includes a VMI whose VM has gone: the garbage collector is about to take it.
        _ => Owner::Stopping,
    }
}

impl Entry {
    pub fn set_vm(&mut self, vm: Option<Box<Vm>>) {
        let same = self.vm.as_ref().map(|vm| &vm.uid) == vm.as_ref().map(|vm| &vm.uid);
        self.stopped = vm.as_ref().is_some_and(|vm| {
            // Only these strategies leave a VM down after a stop request; the others start it again.
            vm.needs_start() && (vm.stop_requested || (self.stopped && same && !vm.start_requested))
        });
        self.vm = vm;
    }

    pub fn set_vmi(&mut self, vmi: Option<Box<Vmi>>) {
        if let Some(new) = &vmi
            && self
                .vmi
                .as_ref()
                .is_none_or(|old| old.state.uid != new.state.uid)
        {
            self.stopped &= self.vm.as_ref().is_some_and(|vm| vm.stop_requested);
        }
        self.vmi = vmi;
    }

    pub fn is_empty(&self) -> bool {
        self.identity().is_none() && self.migrations.is_empty()
    }

    pub fn is_marked(&self) -> bool {
        self.vmi
            .as_ref()
            .is_some_and(|vmi| !vmi.state.mark.is_empty())
    }

    pub fn identity(&self) -> Option<&Identity> {
        (self.vmi.as_ref().map(|vmi| &vmi.identity)).or(self.vm.as_ref().map(|vm| &vm.identity))
    }

    /// What the decider is told; `None` when neither the VM nor the VMI exists.
    pub fn describe(&self, key: &Key, external_by_default: bool) -> Option<v1::Vm> {
        let (identity, vmi) = (self.identity()?, self.vmi.as_deref());
        let owner = match owner(self.vm.as_deref(), vmi) {
            Owner::Active if !self.stopped => v1::Owner::Active,
            Owner::Active | Owner::Stopping => v1::Owner::Stopping,
            Owner::None => v1::Owner::None,
        };
        Some(v1::Vm {
            name: Some(name(key)),
            guest: identity.guest(key, external_by_default).unwrap_or_default(),
            control_plane: identity.control_plane,
            node_name: identity.node_name.clone(),
            hostname: identity.hostname(key),
            capk_machine: identity.capk_machine.clone(),
            owner: owner.into(),
            vmi: vmi.map(|vmi| vmi.state.clone()),
            migrations: self
                .migrations
                .iter()
                .map(|(name, m)| m.describe(name, vmi))
                .collect(),
            way_back: self.preflight.as_deref().cloned(),
            ..Default::default()
        })
    }
}
