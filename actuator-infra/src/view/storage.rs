//! The storage objects that the watches have shown.

use std::collections::HashMap;

use decant_runtime::k8s::{Gap, Key};

use super::View;
use crate::{
    feed::Kind,
    objects::{Claim, DataVolume, Vm, Volume},
    way_back::{Lookup, Storage},
};

#[derive(Default)]
pub struct Stores {
    pub claims: HashMap<Key, Claim>,
    pub data_volumes: HashMap<Key, DataVolume>,
    pub volumes: HashMap<Key, Volume>,
}

impl Stores {
    /// Whether a VM's way back depends on a storage object of this name.
    pub fn concerns(&self, object: &Key, key: &Key, vm: &Vm) -> bool {
        vm.disks.iter().any(|disk| {
            let own = disk.key(key);
            let volume = self.claims.get(&own).and_then(Claim::volume_key);
            [Some(own), disk.image(key), volume]
                .iter()
                .flatten()
                .any(|key| key == object)
        })
    }
}

impl View {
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

    fn volume(&self, key: &Key) -> Lookup<&Volume> {
        self.lookup(Kind::Volume, &self.stores.volumes, key)
    }
}
