//! The storage objects that the watches have shown.

use std::collections::HashMap;

use decant_runtime::k8s::{Gap, Key};

use super::View;
use crate::{
    feed::Kind,
    objects::{Claim, DataSource, DataVolume, Vm, Volume},
    preflight::{Lookup, Storage},
};

#[derive(Default)]
pub struct Stores {
    pub claims: HashMap<Key, Claim>,
    pub data_volumes: HashMap<Key, DataVolume>,
    pub data_sources: HashMap<Key, DataSource>,
    pub volumes: HashMap<Key, Volume>,
}

impl View {
    /// Whether a VM's preflight depends on a storage object of this name.
    pub(super) fn concerns(&self, object: &Key, key: &Key, vm: &Vm) -> bool {
        vm.disks.iter().any(|disk| {
            let own = disk.key(key);
            let volume = self.stores.claims.get(&own).and_then(Claim::volume_key);
            [
                Some(own),
                disk.data_source(key),
                disk.image(key, self),
                volume,
            ]
            .iter()
            .flatten()
            .any(|key| key == object)
        })
    }

    fn lookup<'a, T>(&self, kind: Kind, objects: &'a HashMap<Key, T>, key: &Key) -> Lookup<&'a T> {
        match self.coverage.of(kind, key) {
            Some(None) => objects.get(key).map_or(Lookup::Missing, Lookup::Found),
            Some(Some(Gap::NotInstalled)) => Lookup::Missing,
            _ => Lookup::Unknown,
        }
    }
}

impl Storage for View {
    fn claim(&self, key: &Key) -> Lookup<&Claim> {
        self.lookup(Kind::Claim, &self.stores.claims, key)
    }

    fn data_volume(&self, key: &Key) -> Lookup<&DataVolume> {
        self.lookup(Kind::DataVolume, &self.stores.data_volumes, key)
    }

    fn data_source(&self, key: &Key) -> Lookup<&DataSource> {
        self.lookup(Kind::DataSource, &self.stores.data_sources, key)
    }

    fn volume(&self, key: &Key) -> Lookup<&Volume> {
        self.lookup(Kind::Volume, &self.stores.volumes, key)
    }
}
