//! The `Evacuation` objects in the API server: compare-and-swap, and a watch.

use std::{collections::BTreeMap, rc::Rc};

use decant_core::{EvacuationId, record::Record};

#[derive(Clone)]
pub struct Object {
    pub version: u64,
    pub record: Rc<Record>,
    /// False once its status has been damaged by hand.
    pub readable: bool,
}

/// A watch event: the object as of a version, or its deletion.
pub type Change = (EvacuationId, u64, Option<Object>);

#[derive(Default)]
pub struct Store {
    pub objects: BTreeMap<EvacuationId, Object>,
    /// What the watches have yet to be given.
    pub changes: Vec<Change>,
    version: u64,
}

impl Store {
    pub fn version_of(&self, id: &EvacuationId) -> Option<u64> {
        self.objects.get(id).map(|object| object.version)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> + Clone {
        let readable = self.objects.values().filter(|object| object.readable);
        readable.map(|object| &*object.record)
    }

    pub fn put(&mut self, record: Rc<Record>, readable: bool) -> u64 {
        self.version += 1;
        let (id, version) = (record.id.clone(), self.version);
        let object = Object {
            version,
            record,
            readable,
        };
        self.objects.insert(id.clone(), object.clone());
        self.changes.push((id, version, Some(object)));
        version
    }

    pub fn delete(&mut self, id: &EvacuationId) {
        if self.objects.remove(id).is_some() {
            self.version += 1;
            self.changes.push((id.clone(), self.version, None));
        }
    }
}
