//! Whether a VM's disks are there, or could be made again.

use std::collections::HashMap;

use decant_proto::v1::DiskProblem;
use decant_runtime::k8s::Key;

use super::{HostSelector, Rule};
use crate::objects::{Bytes, Claim, DataSource, DataVolume, Disk, DiskTemplate, Vm, Volume};

#[derive(Clone, Copy, Debug)]
pub enum Lookup<T> {
    Found(T),
    Missing,
    /// It may not be read.
    Unknown,
}

impl<T> Lookup<T> {
    pub fn as_ref(&self) -> Lookup<&T> {
        match self {
            Self::Found(object) => Lookup::Found(object),
            Self::Missing => Lookup::Missing,
            Self::Unknown => Lookup::Unknown,
        }
    }
}

impl<'a, T> Lookup<&'a T> {
    pub fn found(self) -> Option<&'a T> {
        match self {
            Self::Found(object) => Some(object),
            _ => None,
        }
    }

    /// Counts an object as missing when `doomed` holds for it.
    fn unless(self, doomed: impl Fn(&T) -> bool) -> Self {
        if self.found().is_some_and(doomed) {
            Self::Missing
        } else {
            self
        }
    }

    fn is_missing(self) -> bool {
        matches!(self, Self::Missing)
    }
}

/// A source of storage objects: the watches, or fresh reads.
pub trait Storage {
    fn claim(&self, key: &Key) -> Lookup<&Claim>;
    fn data_volume(&self, key: &Key) -> Lookup<&DataVolume>;
    fn data_source(&self, key: &Key) -> Lookup<&DataSource>;
    fn volume(&self, key: &Key) -> Lookup<&Volume>;
}

/// What was read for one VM. Anything else is unknown.
#[derive(Default)]
pub struct Reads {
    pub claims: HashMap<Key, Lookup<Claim>>,
    pub data_volumes: HashMap<Key, Lookup<DataVolume>>,
    pub data_sources: HashMap<Key, Lookup<DataSource>>,
    pub volumes: HashMap<Key, Lookup<Volume>>,
}

fn read<'a, T>(reads: &'a HashMap<Key, Lookup<T>>, key: &Key) -> Lookup<&'a T> {
    reads.get(key).map_or(Lookup::Unknown, Lookup::as_ref)
}

impl Storage for Reads {
    fn claim(&self, key: &Key) -> Lookup<&Claim> {
        read(&self.claims, key)
    }

    fn data_volume(&self, key: &Key) -> Lookup<&DataVolume> {
        read(&self.data_volumes, key)
    }

    fn data_source(&self, key: &Key) -> Lookup<&DataSource> {
        read(&self.data_sources, key)
    }

    fn volume(&self, key: &Key) -> Lookup<&Volume> {
        read(&self.volumes, key)
    }
}

impl Disk {
    /// The name of its claim, which is that of its DataVolume too.
    pub fn key(&self, vm: &Key) -> Key {
        Key {
            namespace: vm.namespace.clone(),
            name: self.claim.clone(),
        }
    }

    /// The name of the DataSource that names its golden image.
    pub fn data_source(&self, vm: &Key) -> Option<Key> {
        Some(beside(vm, self.template.as_ref()?.data_source.as_ref()?))
    }

    /// The name of the golden image that it is cloned from.
    pub fn image(&self, vm: &Key, storage: &impl Storage) -> Option<Key> {
        Some(match self.data_source(vm) {
            Some(key) => beside(&key, storage.data_source(&key).found()?.image.as_ref()?),
            None => beside(vm, self.template.as_ref()?.image.as_ref()?),
        })
    }
}

/// A reference without a namespace has that of the object which holds it.
fn beside(holder: &Key, reference: &Key) -> Key {
    let mut key = reference.clone();
    if key.namespace.is_empty() {
        key.namespace.clone_from(&holder.namespace);
    }
    key
}

impl Claim {
    pub fn volume_key(&self) -> Option<Key> {
        Some(Key {
            namespace: String::new(),
            name: self.volume.clone()?,
        })
    }
}

/// The constraints that bound volumes put on the host.
pub(super) fn local_volumes<'a>(
    key: &'a Key,
    vm: &'a Vm,
    storage: &'a impl Storage,
) -> impl Iterator<Item = Rule<'a>> {
    vm.disks.iter().filter_map(move |disk| {
        let hosts = volume_hosts(&disk.key(key), storage)?;
        Some((format!("the volume of its disk {}", disk.claim), hosts))
    })
}

/// The hosts that can reach a claim's volume, if not all can.
pub fn volume_hosts<'a>(claim: &Key, storage: &'a impl Storage) -> Option<&'a HostSelector> {
    let claim = storage
        .claim(claim)
        .found()
        .filter(|claim| !claim.terminating)?;
    storage.volume(&claim.volume_key()?).found()?.hosts.as_ref()
}

pub fn disk_problems(key: &Key, vm: &Vm, storage: &impl Storage) -> Vec<DiskProblem> {
    let mut problems = Vec::new();
    for disk in &vm.disks {
        let own = disk.key(key);
        let claim = storage.claim(&own).unless(|claim| claim.terminating);
        let data_volume = storage.data_volume(&own);
        // A DataVolume owns its claim, and takes it along.
        let doomed = data_volume.found().is_some_and(|volume| volume.terminating);
        let lost = doomed || claim.is_missing();
        let remade = data_volume.unless(|v| v.failed || v.terminating).found();
        let causes = match &disk.template {
            Some(template) => match (
                data_source_problem(disk, key, storage),
                disk.image(key, storage),
            ) {
                (Some(cause), _) => vec![(cause, false)],
                (None, Some(image)) => clone_problems(template, &image, storage),
                (None, None) => Vec::new(),
            },
            None if lost && remade.is_none() => {
                let cause = "its claim is gone or being deleted, and nothing would make it again";
                vec![(cause.into(), false)]
            }
            None => Vec::new(),
        };
        problems.extend(causes.into_iter().map(|(cause, plan_only)| DiskProblem {
            message: format!("disk {}: {cause}", disk.claim),
            on_restart: lost,
            plan_only,
        }));
    }
    problems
}

/// CDI's verdict also covers a snapshot, and an image that we may not read.
fn data_source_problem(disk: &Disk, vm: &Key, storage: &impl Storage) -> Option<String> {
    let key = disk.data_source(vm)?;
    match storage.data_source(&key) {
        Lookup::Found(source) => {
            let why = source.not_ready.as_ref()?;
            Some(format!("its DataSource {key} is not ready: {why}"))
        }
        Lookup::Missing => Some(format!("its DataSource {key} is missing")),
        Lookup::Unknown => None,
    }
}

/// What a new clone would meet, and for each whether it is an error in a plan alone.
fn clone_problems(disk: &DiskTemplate, image: &Key, storage: &impl Storage) -> Vec<(String, bool)> {
    let data_volume = storage
        .data_volume(image)
        .unless(|volume| volume.terminating);
    let claim = storage.claim(image).unless(|claim| claim.terminating);
    if data_volume.is_missing() && claim.is_missing() {
        let cause = format!("its golden image {image} has neither a DataVolume nor a PVC");
        return vec![(cause, false)];
    }
    let (data_volume, claim) = (data_volume.found(), claim.found());
    if data_volume.is_some_and(|volume| volume.failed) {
        return vec![(
            format!("the DataVolume of its golden image {image} has failed"),
            false,
        )];
    }
    // The DataVolume comes first, since CDI adds file system overhead to the size of a claim.
    let size = (data_volume.map_or(Bytes(0), |volume| volume.size))
        .or(claim.map_or(Bytes(0), |claim| claim.size));
    let class = (data_volume.and_then(|volume| volume.class.as_ref()))
        .or(claim.and_then(|claim| claim.class.as_ref()));
    let mut problems = Vec::new();
    // A disk that states no size gets that of its source.
    if disk.size.or(size) < size {
        let cause = format!(
            "{} is less than the {size} of its golden image {image}",
            disk.size
        );
        problems.push((cause, false));
    }
    if let (Some(own), Some(class)) = (&disk.class, class)
        && own != class
    {
        let cause = format!(
            "its storage class is {own} and that of its golden image {image} is {class}, \
             so a clone would be a slow copy"
        );
        problems.push((cause, true));
    }
    problems
}
