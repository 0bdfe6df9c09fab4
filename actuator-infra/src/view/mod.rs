//! What the actuator sees: changes go in, and what the decider has yet to be sent comes out.
//!
//! A change to a VM costs the same whatever the size of the fleet. A change to a host or a disk
//! looks only at the VMs that are being evacuated, and so does a change to a pod, at intervals.

mod coverage;
mod entry;
mod hosts;
mod reservations;
mod room;
mod storage;
mod survey;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use decant_proto::v1::{self, InfraCluster, InfraUpdate, WayBack};
use decant_runtime::k8s::Key;

use self::{coverage::Coverage, reservations::Reservations, room::Rooms, storage::Stores};
pub use self::{
    entry::{Entry, key, name, owner},
    hosts::HostView,
    reservations::{Admission, Departure},
};
use crate::{
    feed::{Change, Source},
    objects::{Host, KubeVirt, Migration, Revision, Vm},
    preflight::Hosts,
};

/// Keeps a part of a snapshot near 100 KiB, so that the fleet is never held twice.
const VMS_PER_PART: usize = 500;

/// How many migrations KubeVirt runs at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub per_cluster: u32,
    pub per_host: u32,
}

impl Limits {
    /// KubeVirt's built-in values.
    pub const KUBEVIRT: Self = Self {
        per_cluster: 5,
        per_host: 2,
    };
}

/// What the decider has yet to be sent.
#[derive(Debug, PartialEq)]
pub enum Delta {
    /// The view has a gap, for this reason.
    Partial(String),
    Snapshot,
    Update(InfraUpdate),
}

pub struct View {
    coverage: Coverage,
    partial: Option<String>,
    flags: Limits,
    /// Those of the flag.
    drain_taints: Vec<String>,
    kubevirt: Option<KubeVirt>,
    cluster: InfraCluster,
    hosts: Arc<Hosts>,
    revisions: HashMap<String, Revision>,
    /// The VMs whose VMI is on each host.
    residents: HashMap<String, BTreeSet<Key>>,
    /// The hosts whose [`HostView`] may have changed since they were last taken.
    touched_hosts: HashSet<String>,
    /// That of the decider, whose marks on hosts are ours.
    installation: String,
    entries: HashMap<Key, Entry>,
    /// The VMI that each VMIM names.
    migrations: HashMap<Key, Key>,
    stores: Stores,
    /// The VMs that have a command, and the host that it names.
    commanded: HashMap<Key, String>,
    /// The VMs whose preflight is kept current.
    checked: HashSet<Key>,
    rooms: Rooms,
    reservations: Reservations,
    /// The VMs that may have changed since the last delta, as they were then.
    touched: HashMap<Key, Option<v1::Vm>>,
    update: InfraUpdate,
    /// So much has changed, or the session is so new, that the decider needs the whole view.
    needs_snapshot: bool,
}

impl View {
    pub fn new(sources: Vec<Source>, flags: Limits, drain_taints: Vec<String>) -> Self {
        let coverage = Coverage::new(sources);
        let mut view = Self {
            partial: coverage.partial(),
            coverage,
            flags,
            drain_taints,
            kubevirt: None,
            cluster: InfraCluster::default(),
            hosts: Arc::default(),
            revisions: HashMap::new(),
            residents: HashMap::new(),
            touched_hosts: HashSet::new(),
            installation: String::new(),
            entries: HashMap::new(),
            migrations: HashMap::new(),
            stores: Stores::default(),
            commanded: HashMap::new(),
            checked: HashSet::new(),
            rooms: Rooms::default(),
            reservations: Reservations::default(),
            touched: HashMap::new(),
            update: InfraUpdate::default(),
            needs_snapshot: true,
        };
        view.refresh_cluster();
        view
    }

    /// Take the [`delta`](Self::take_delta) after each change: an update does not order its items.
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Vmi(key, vmi) => self.set_vmi(&key, vmi),
            Change::Vm(key, vm) => self.set_vm(&key, vm),
            Change::Migration(key, migration) => self.set_migration(key, migration),
            Change::Host(key, host) => self.set_node(key.name, host),
            Change::KubeVirt(kubevirt) => self.set_kubevirt(kubevirt),
            Change::Pod(key, pod) => self.set_pod(&key, pod),
            Change::Namespace(key, namespace) => {
                match namespace {
                    Some(it) => self
                        .rooms
                        .pods
                        .namespaces
                        .insert(key.name, it.metadata.labels),
                    None => self.rooms.pods.namespaces.remove(&key.name),
                };
                self.rooms.version += 1;
            }
            Change::Claim(key, new) => self.store(key, new, |stores| &mut stores.claims),
            Change::DataVolume(key, new) => self.store(key, new, |stores| &mut stores.data_volumes),
            Change::DataSource(key, new) => self.store(key, new, |stores| &mut stores.data_sources),
            Change::Volume(key, new) => self.store(key, new, |stores| &mut stores.volumes),
            Change::Source(source, gap) => {
                let had_hosts = self.coverage.has_hosts();
                self.coverage.set(source, gap);
                let partial = self.coverage.partial();
                self.needs_snapshot |=
                    partial != self.partial || had_hosts != self.coverage.has_hosts();
                self.partial = partial;
                self.rooms.reset();
                self.refresh_cluster();
                self.recheck(self.checked.iter().cloned().collect());
            }
        }
    }

    /// Says which host a VM's command names, or that it has no command.
    pub fn set_commanded(&mut self, key: &Key, host: Option<String>) {
        put(&mut self.commanded, key, host);
        self.recheck(vec![key.clone()]);
    }

    pub fn clear_commands(&mut self) {
        let commanded = std::mem::take(&mut self.commanded);
        self.recheck(commanded.into_keys().collect());
    }

    pub fn take_delta(&mut self) -> Option<Delta> {
        self.expire_reservations(Instant::now());
        self.refresh_room();
        for (key, before) in std::mem::take(&mut self.touched) {
            let preflight = self.preflight(&key);
            if let Some(entry) = self.entries.get_mut(&key) {
                entry.preflight = preflight;
            }
            match self.describe(&key) {
                after if after == before => {}
                Some(vm) => self.update.vms.push(vm),
                None => self.update.removed_vms.push(name(&key)),
            }
        }
        let update = std::mem::take(&mut self.update);
        if std::mem::take(&mut self.needs_snapshot) {
            return Some(self.partial.clone().map_or(Delta::Snapshot, Delta::Partial));
        }
        (self.partial.is_none() && update != InfraUpdate::default())
            .then_some(Delta::Update(update))
    }

    /// Has the next delta start afresh, for a new session with a decider of this installation.
    pub fn request_snapshot(&mut self, installation: &str) {
        installation.clone_into(&mut self.installation);
        self.needs_snapshot = true;
    }

    /// The whole view, in parts that are made as they are asked for.
    pub fn snapshot(&self) -> impl Iterator<Item = InfraUpdate> {
        let (cluster, hosts) = (Some(self.cluster.clone()), self.describe_hosts());
        let mut vms = self.describe_vms(|_, _| true);
        let parts = std::iter::from_fn(move || {
            let vms: Vec<_> = vms.by_ref().take(VMS_PER_PART).collect();
            (!vms.is_empty()).then(|| InfraUpdate {
                vms,
                ..InfraUpdate::default()
            })
        });
        std::iter::once(InfraUpdate {
            cluster,
            hosts,
            ..InfraUpdate::default()
        })
        .chain(parts)
    }

    /// Why the view is incomplete, if it is.
    pub fn partial(&self) -> Option<&str> {
        self.partial.as_deref()
    }

    pub fn cluster(&self) -> &InfraCluster {
        &self.cluster
    }

    pub fn entry(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn vm_count(&self) -> usize {
        self.entries.len()
    }

    pub fn command_count(&self) -> usize {
        self.commanded.len()
    }

    /// `None` without the right to read them.
    pub fn hosts(&self) -> Option<&Arc<Hosts>> {
        self.coverage.has_hosts().then_some(&self.hosts)
    }

    pub fn describe_hosts(&self) -> Vec<v1::Host> {
        let hosts = self.hosts().into_iter().flat_map(|hosts| hosts.iter());
        hosts.map(|(_, host)| self.describe_host(host)).collect()
    }

    pub fn describe_vms(
        &self,
        wanted: impl Fn(&Key, &Entry) -> bool,
    ) -> impl Iterator<Item = v1::Vm> {
        (self.entries.iter())
            .filter(move |(key, entry)| wanted(key, entry))
            .filter_map(|(key, entry)| entry.describe(key, self.kubevirt.as_ref()))
    }

    fn external_by_default(&self) -> bool {
        self.kubevirt
            .as_ref()
            .is_some_and(KubeVirt::external_by_default)
    }

    fn refresh_cluster(&mut self) {
        let kubevirt = self.kubevirt.as_ref();
        let defaults = kubevirt.map_or(self.flags, |_| Limits::KUBEVIRT);
        let cluster = InfraCluster {
            migrations_per_cluster: (kubevirt.and_then(|k| k.migrations_per_cluster))
                .unwrap_or(defaults.per_cluster),
            migrations_per_host: (kubevirt.and_then(|k| k.migrations_per_host))
                .unwrap_or(defaults.per_host),
            kubevirt_version: kubevirt.map(|k| k.version.clone()).unwrap_or_default(),
            limitations: self.coverage.limitations(kubevirt.is_some()),
        };
        if cluster != self.cluster {
            self.update.cluster = Some(cluster.clone());
            self.cluster = cluster;
        }
    }

    /// Changes one entry.
    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Entry)) {
        self.touch(key);
        let entry = self.entries.entry(key.clone()).or_default();
        change(entry);
        let moves = entry.is_marked() || entry.is_migrating();
        if entry.is_empty() {
            self.entries.remove(key);
        }
        let rooms = &mut self.rooms;
        if moves {
            rooms.version += 1;
            rooms.movers.entry(key.clone()).or_insert(rooms.version);
        } else if rooms.movers.remove(key).is_some() {
            rooms.version += 1;
        }
        self.track(key);
    }

    /// Notes what the decider knows of a VM, to be compared with what holds at the next delta.
    fn touch(&mut self, key: &Key) {
        if !self.touched.contains_key(key) {
            self.touched.insert(key.clone(), self.describe(key));
        }
    }

    fn describe(&self, key: &Key) -> Option<v1::Vm> {
        if self.partial.is_some() {
            return None;
        }
        self.entries.get(key)?.describe(key, self.kubevirt.as_ref())
    }

    fn track(&mut self, key: &Key) {
        if self.host_to_leave(key).is_some() {
            self.checked.insert(key.clone());
        } else {
            self.checked.remove(key);
        }
        self.follow_departure(key);
    }

    fn recheck(&mut self, keys: Vec<Key>) {
        for key in keys {
            self.touch(&key);
            self.track(&key);
        }
    }

    /// `None` for a VM that needs no preflight.
    fn host_to_leave(&self, key: &Key) -> Option<&String> {
        let entry = self.entries.get(key)?;
        let host = match &entry.vmi {
            Some(vmi) if entry.is_marked() => &vmi.state.host,
            _ => self.commanded.get(key)?,
        };
        entry
            .identity()?
            .guest(key, self.external_by_default())
            .map(|_| host)
    }

    fn preflight(&self, key: &Key) -> Option<Box<WayBack>> {
        let (entry, host) = (self.entries.get(key)?, self.host_to_leave(key)?);
        let has_disks = entry.vm.as_ref().is_some_and(|vm| !vm.disks.is_empty());
        let room = match self.room(key, entry) {
            Ok(room) if !has_disks || self.coverage.has_storage() => room,
            // During a passing gap all would look unknown, which would hide a problem already found.
            _ => return entry.preflight.clone(),
        };
        Some(Box::new(entry.check(
            key,
            host,
            room,
            self.hosts().map(Arc::as_ref),
            self,
        )))
    }

    fn set_vm(&mut self, key: &Key, vm: Option<Box<Vm>>) {
        let is_new =
            self.partial.is_none() && self.entries.get(key).is_none_or(|entry| entry.vm.is_none());
        if is_new && let Some(vm) = &vm {
            self.inherit_reservation(key, vm.identity.guest(key, self.external_by_default()));
        }
        self.edit(key, |entry| entry.set_vm(vm));
    }

    fn set_kubevirt(&mut self, kubevirt: Option<KubeVirt>) {
        let for_every_vm = |it: &Option<KubeVirt>| {
            it.as_ref().map_or(<_>::default(), |it| {
                (it.eviction_strategy, it.completion_timeout_per_gib)
            })
        };
        let earlier = std::mem::replace(&mut self.kubevirt, kubevirt);
        self.refresh_cluster();
        if for_every_vm(&earlier) != for_every_vm(&self.kubevirt) {
            self.needs_snapshot = true;
            self.rooms.reset();
            self.recheck(
                self.rooms
                    .movers
                    .keys()
                    .chain(self.commanded.keys())
                    .cloned()
                    .collect(),
            );
        }
        // It may name another drain taint.
        for host in self
            .hosts
            .clone()
            .values()
            .filter(|host| !host.taints.is_empty())
        {
            self.set_host(host.name.clone(), Some(Host::clone(host)));
        }
    }

    fn set_migration(&mut self, key: Key, migration: Option<Migration>) {
        let vmi = (migration.as_ref()).map(|migration| Key {
            namespace: key.namespace.clone(),
            name: migration.vmi.clone(),
        });
        let earlier = put(&mut self.migrations, &key, vmi.clone());
        if let Some(earlier) = earlier.filter(|earlier| Some(earlier) != vmi.as_ref()) {
            self.edit(&earlier, |entry| drop(entry.migrations.remove(&key.name)));
        }
        if let Some((vmi, migration)) = vmi.zip(migration) {
            self.edit(&vmi, |entry| {
                drop(entry.migrations.insert(key.name, migration.into()))
            });
        }
    }

    fn store<T: PartialEq>(
        &mut self,
        object: Key,
        new: Option<T>,
        store: fn(&mut Stores) -> &mut HashMap<Key, T>,
    ) {
        let objects = store(&mut self.stores);
        if put(objects, &object, new).as_ref() == objects.get(&object)
            || !self.coverage.has_storage()
        {
            return;
        }
        self.rooms.version += 1;
        let concerned = self.checked.iter().filter(|key| {
            let vm = self.entries.get(key).and_then(|entry| entry.vm.as_deref());
            vm.is_some_and(|vm| self.concerns(&object, key, vm))
        });
        self.recheck(concerned.cloned().collect());
    }
}

/// Sets or removes a value, and returns the earlier one.
fn put<T>(map: &mut HashMap<Key, T>, key: &Key, value: Option<T>) -> Option<T> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

#[cfg(test)]
mod tests;
