//! What the actuator sees: changes go in, and what the decider has yet to be sent comes out.
//!
//! A change to a VM costs the same whatever the size of the fleet. A change to a host or a disk
//! looks only at the VMs that are being evacuated.

mod coverage;
mod entry;
mod storage;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use decant_proto::v1::{self, InfraCluster, InfraUpdate, WayBack};
use decant_runtime::k8s::Key;

pub use self::entry::{Entry, key, name, owner};
use self::{coverage::Coverage, storage::Stores};
use crate::{
    feed::{Change, Source},
    objects::{Host, KubeVirt, Migration},
    preflight::{self, Hosts, Subject},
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
    kubevirt: Option<KubeVirt>,
    cluster: InfraCluster,
    hosts: Arc<Hosts>,
    entries: HashMap<Key, Entry>,
    /// The VMI that each VMIM names.
    migrations: HashMap<Key, Key>,
    stores: Stores,
    /// The VMs that have a command, and the host that it names.
    commanded: HashMap<Key, String>,
    /// The VMs whose preflight is kept current.
    checked: HashSet<Key>,
    update: InfraUpdate,
    /// So much has changed, or the session is so new, that the decider needs the whole view.
    needs_snapshot: bool,
}

impl View {
    pub fn new(sources: Vec<Source>, flags: Limits) -> Self {
        let coverage = Coverage::new(sources);
        let mut view = Self {
            partial: coverage.partial(),
            coverage,
            flags,
            kubevirt: None,
            cluster: InfraCluster::default(),
            hosts: Arc::default(),
            entries: HashMap::new(),
            migrations: HashMap::new(),
            stores: Stores::default(),
            commanded: HashMap::new(),
            checked: HashSet::new(),
            update: InfraUpdate::default(),
            needs_snapshot: true,
        };
        view.refresh_cluster();
        view
    }

    /// Take the [`delta`](Self::take_delta) after each change: an update does not order its items.
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Vmi(key, vmi) => self.edit(&key, |entry| entry.set_vmi(vmi)),
            Change::Vm(key, vm) => self.edit(&key, |entry| entry.set_vm(vm)),
            Change::Migration(key, migration) => self.set_migration(key, migration),
            Change::Host(key, host) => self.set_host(key.name, host),
            Change::KubeVirt(kubevirt) => {
                let before = self.external_by_default();
                self.kubevirt = kubevirt;
                self.refresh_cluster();
                if before != self.external_by_default() {
                    self.needs_snapshot = true;
                    self.recheck(self.entries.keys().cloned().collect());
                }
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
                self.refresh_cluster();
                self.recheck(self.checked.iter().cloned().collect());
            }
        }
    }

    /// Says which host a VM's command names, or that it has no command.
    pub fn set_commanded(&mut self, key: &Key, host: Option<String>) {
        put(&mut self.commanded, key, host);
        self.edit(key, |_| {});
    }

    pub fn clear_commands(&mut self) {
        let commanded = std::mem::take(&mut self.commanded);
        self.recheck(commanded.into_keys().collect());
    }

    pub fn take_delta(&mut self) -> Option<Delta> {
        let update = std::mem::take(&mut self.update);
        if std::mem::take(&mut self.needs_snapshot) {
            return Some(self.partial.clone().map_or(Delta::Snapshot, Delta::Partial));
        }
        (self.partial.is_none() && update != InfraUpdate::default())
            .then_some(Delta::Update(update))
    }

    /// Has the next delta start afresh, as for a new session.
    pub fn request_snapshot(&mut self) {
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
        hosts
            .map(|(name, host)| v1::Host {
                name: name.clone(),
                cordoned: host.cordoned,
                ..Default::default()
            })
            .collect()
    }

    pub fn describe_vms(
        &self,
        wanted: impl Fn(&Key, &Entry) -> bool,
    ) -> impl Iterator<Item = v1::Vm> {
        (self.entries.iter())
            .filter(move |(key, entry)| wanted(key, entry))
            .filter_map(|(key, entry)| entry.describe(key, self.external_by_default()))
    }

    fn external_by_default(&self) -> bool {
        self.kubevirt
            .as_ref()
            .is_some_and(|kubevirt| kubevirt.external_by_default)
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

    /// Changes one entry, brings its preflight up to date, and adds any difference to the update.
    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Entry)) {
        let (external, complete) = (self.external_by_default(), self.partial.is_none());
        let describe = |entry: &Entry| complete.then(|| entry.describe(key, external)).flatten();
        let (owned, mut entry) = self
            .entries
            .remove_entry(key)
            .unwrap_or_else(|| (key.clone(), Entry::default()));
        let before = describe(&entry);
        change(&mut entry);
        self.check(key, &mut entry);
        match describe(&entry) {
            after if after == before => {}
            Some(vm) => self.update.vms.push(vm),
            None => self.update.removed_vms.push(name(key)),
        }
        if !entry.is_empty() {
            self.entries.insert(owned, entry);
        }
    }

    fn check(&mut self, key: &Key, entry: &mut Entry) {
        let vmi = entry.vmi.as_deref();
        let own_host = vmi.map(|vmi| &vmi.state.host);
        let host = match self.commanded.get(key) {
            Some(host) if !entry.is_marked() => Some(host),
            _ => own_host.filter(|_| entry.is_marked()),
        };
        let ours = || entry.identity()?.guest(key, self.external_by_default());
        let Some(host) = host.filter(|_| ours().is_some()) else {
            self.checked.remove(key);
            entry.preflight = None;
            return;
        };
        self.checked.insert(key.clone());
        let preflight = match entry.vm.as_deref() {
            // A failed watch would make every disk look unknown, and so hide a problem already found.
            Some(vm) if !vm.disks.is_empty() && !self.coverage.has_storage() => return,
            Some(vm) => {
                let subject = Subject { key, vm, vmi, host };
                preflight::check(&subject, self.hosts().map(Arc::as_ref), self)
            }
            None => WayBack::default(),
        };
        entry.preflight = Some(Box::new(preflight));
    }

    fn recheck(&mut self, keys: Vec<Key>) {
        for key in keys {
            self.edit(&key, |_| {});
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

    fn set_host(&mut self, name: String, host: Option<Host>) {
        let earlier = self.hosts.get(&name);
        if earlier == host.as_ref() {
            return;
        }
        let cordoned = host.as_ref().map(|host| host.cordoned);
        if self.coverage.has_hosts() && earlier.map(|host| host.cordoned) != cordoned {
            match cordoned {
                Some(cordoned) => self.update.hosts.push(v1::Host {
                    name: name.clone(),
                    cordoned,
                    ..Default::default()
                }),
                None => self.update.removed_hosts.push(name.clone()),
            }
        }
        let hosts = Arc::make_mut(&mut self.hosts);
        match host {
            Some(host) => hosts.insert(name, host),
            None => hosts.remove(&name),
        };
        if self.coverage.has_hosts() {
            self.recheck(self.checked.iter().cloned().collect());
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
