//! All that is known about one VM name.

use std::{collections::BTreeMap, sync::Arc};

use decant_guards::vm::Owner;
use decant_proto::v1::{self, Room, VmName, WayBack};
use decant_runtime::k8s::Key;

use crate::{
    objects::{Identity, KubeVirt, Migration, Pod, Symbol, Vm, Vmi},
    preflight::{self, Hosts, Storage, Subject},
};

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub vm: Option<Box<Vm>>,
    pub vmi: Option<Box<Vmi>>,
    /// The VMIMs that name it. Boxed, since a map with one entry takes room for eleven.
    pub migrations: BTreeMap<String, Box<Migration>>,
    /// The launcher pods of its VMIs, if pods can be seen.
    pub pods: Vec<Arc<Pod>>,
    pub preflight: Option<Box<WayBack>>,
    /// A stop was requested. KubeVirt drops the request once the VMI has gone, after which a
    /// stopped VM looks like one that waits for our `start`.
    pub stopped: bool,
    /// Its reservation has passed to the VM of the Machine that replaces it.
    pub has_successor: bool,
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
        self.identity().is_none() && self.migrations.is_empty() && self.pods.is_empty()
    }

    /// The host of its VMI, finished or not.
    pub fn host(&self) -> Option<&String> {
        let vmi = self.vmi.as_ref()?;
        Some(&vmi.state.host).filter(|host| !host.is_empty())
    }

    pub fn is_marked(&self) -> bool {
        self.vmi
            .as_ref()
            .is_some_and(|vmi| !vmi.state.mark.is_empty())
    }

    /// Its mark names the host that it is on.
    pub fn must_leave(&self) -> bool {
        self.is_marked() && self.vmi.iter().all(|vmi| vmi.state.mark == vmi.state.host)
    }

    fn target(&self) -> Option<&Pod> {
        self.migrations
            .values()
            .find_map(|migration| migration.target(&self.pods))
    }

    /// The host on which its migration has a place already.
    pub fn target_host(&self) -> Option<Symbol> {
        self.target()?.host
    }

    pub fn unschedulable_target(&self) -> Option<String> {
        let words = &self
            .target()
            .filter(|pod| !pod.unschedulable.is_empty())?
            .unschedulable;
        Some(format!(
            "the scheduler finds no host for its migration: {words}"
        ))
    }

    /// A VMIM is about to take it to another host. The VMI gets there before the VMIM ends.
    pub fn is_migrating(&self) -> bool {
        let active =
            |migration: &Migration| !migration.is_finished() && migration.held_up.is_none();
        self.migrations.values().any(|migration| active(migration))
            && self
                .vmi
                .as_ref()
                .is_some_and(|vmi| self.target_host() != Some(Symbol::of(&vmi.state.host)))
    }

    pub fn identity(&self) -> Option<&Identity> {
        (self.vmi.as_ref().map(|vmi| &vmi.identity)).or(self.vm.as_ref().map(|vm| &vm.identity))
    }

    /// Would it come back if it had to leave `host`?
    pub fn check(
        &self,
        key: &Key,
        host: &str,
        room: Option<Room>,
        hosts: Option<&Hosts>,
        storage: &impl Storage,
    ) -> WayBack {
        let Some(vm) = self.vm.as_deref() else {
            return WayBack {
                room,
                ..WayBack::default()
            };
        };
        let subject = Subject {
            key,
            vm,
            vmi: self.vmi.as_deref(),
            pods: &self.pods,
            host,
            room,
        };
        preflight::check(&subject, hosts, storage)
    }

    /// Why it is not up, from the object that is closest to the cause.
    fn trouble(&self) -> Option<String> {
        let vmi = self.vmi.as_deref();
        if vmi.is_some_and(|vmi| vmi.state.ready) {
            return None;
        }
        if let Some(words) = vmi.and_then(|vmi| vmi.pod(&self.pods)?.trouble()) {
            return Some(format!("its pod does not start: {words}"));
        }
        let of_vmi = vmi.and_then(|vmi| vmi.trouble.as_deref());
        Some(
            of_vmi
                .or_else(|| self.vm.as_ref()?.trouble.as_deref())?
                .to_owned(),
        )
    }

    /// What the decider is told; `None` when neither the VM nor the VMI exists.
    pub fn describe(&self, key: &Key, kubevirt: Option<&KubeVirt>) -> Option<v1::Vm> {
        let external_by_default = kubevirt.is_some_and(KubeVirt::external_by_default);
        let timeout = kubevirt.and_then(|it| it.completion_timeout_per_gib);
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
            trouble: self.trouble().unwrap_or_default(),
            deleted: owner == v1::Owner::Stopping && self.vm.as_ref().is_none_or(|vm| vm.deleting),
            vmi: vmi.map(|vmi| vmi.describe(&self.pods, timeout)),
            migrations: self
                .migrations
                .iter()
                .map(|(name, m)| m.describe(name, vmi, &self.pods))
                .collect(),
            way_back: self.preflight.as_deref().cloned(),
            firmware_uuid: (vmi.map(|vmi| &vmi.firmware_uuid))
                .or(self.vm.as_ref().map(|vm| &vm.firmware_uuid))
                .cloned()
                .unwrap_or_default(),
            eviction_strategy: (identity.strategy)
                .or(kubevirt.map(|it| it.eviction_strategy))
                .unwrap_or_default()
                .to_string(),
            names_guest: identity.names_guest(),
        })
    }
}
