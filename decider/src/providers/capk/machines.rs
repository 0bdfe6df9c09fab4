//! Joins each KubevirtMachine to the Machine that owns it. The two need not share a name.

use std::collections::{BTreeMap, HashMap};

use decant_core::{
    GuestId,
    machine::{self, Fence, MachineId, Remediation},
};
use decant_runtime::k8s::Key;

use super::objects::{KubevirtMachine, Machine};

pub struct Machines {
    /// The value that makes a `skip-remediation` ours. Cluster API looks only at the key.
    pub mark: String,
    machines: HashMap<Key, Machine>,
    kubevirt_machines: BTreeMap<MachineId, KubevirtMachine>,
}

/// A KubevirtMachine and a Machine that name each other.
pub struct Pair<'a> {
    pub name: &'a str,
    pub machine: &'a Machine,
    pub kubevirt_machine: &'a KubevirtMachine,
}

/// The pairs that a change concerns, and whether the core would notice it.
pub type Touched = (Vec<MachineId>, bool);

fn id(namespace: &str, name: &str) -> MachineId {
    MachineId {
        namespace: namespace.into(),
        name: name.into(),
    }
}

impl Machines {
    pub fn new(decider_namespace: &str) -> Self {
        Self {
            mark: format!("decant.dev/{decider_namespace}"),
            machines: HashMap::new(),
            kubevirt_machines: BTreeMap::new(),
        }
    }

    pub fn set_machine(&mut self, key: Key, machine: Option<Machine>) -> Touched {
        let names = [self.machines.get(&key), machine.as_ref()]
            .into_iter()
            .flatten();
        let mut ids: Vec<_> = names
            .filter_map(|m| Some(id(&key.namespace, m.kubevirt_machine.as_ref()?)))
            .collect();
        ids.dedup();
        self.edit(ids, |this| {
            match machine.filter(|machine| machine.kubevirt_machine.is_some()) {
                Some(machine) => drop(this.machines.insert(key, machine)),
                None => drop(this.machines.remove(&key)),
            }
        })
    }

    pub fn set_kubevirt_machine(&mut self, key: Key, machine: Option<KubevirtMachine>) -> Touched {
        let id = id(&key.namespace, &key.name);
        self.edit(vec![id.clone()], |this| match machine {
            Some(machine) => drop(this.kubevirt_machines.insert(id, machine)),
            None => drop(this.kubevirt_machines.remove(&id)),
        })
    }

    fn edit(&mut self, ids: Vec<MachineId>, change: impl FnOnce(&mut Self)) -> Touched {
        let describe = |this: &Self| {
            ids.iter()
                .map(|id| this.describe(id, Fence::Unknown))
                .collect::<Vec<_>>()
        };
        let before = describe(self);
        change(self);
        let changed = describe(self) != before;
        (ids, changed)
    }

    pub fn forget_machines(&mut self) {
        self.machines.clear();
    }

    pub fn pair(&self, id: &MachineId) -> Option<Pair<'_>> {
        let kubevirt_machine = self.kubevirt_machines.get(id)?;
        let owner = kubevirt_machine.owner.as_ref()?;
        let key = Key {
            namespace: id.namespace.to_string(),
            name: owner.name.clone(),
        };
        let machine = self.machines.get(&key)?;
        (machine.uid == owner.uid && machine.kubevirt_machine.as_deref() == Some(&id.name))
            .then_some(Pair {
                name: &owner.name,
                machine,
                kubevirt_machine,
            })
    }

    pub fn remediation(&self, machine: &Machine) -> Remediation {
        match &machine.skip_remediation {
            None => Remediation::Allowed,
            Some(value) if *value == self.mark => Remediation::SkippedByUs,
            Some(_) => Remediation::SkippedByOthers,
        }
    }

    pub fn describe(&self, id: &MachineId, fence: Fence) -> Option<machine::Machine> {
        let Pair {
            machine,
            kubevirt_machine,
            ..
        } = self.pair(id)?;
        Some(machine::Machine {
            uid: machine.uid.clone(),
            guest: GuestId {
                namespace: id.namespace.clone(),
                name: machine.cluster.as_str().into(),
            },
            pool: machine.pool.clone(),
            created: machine.created,
            deleting: machine.deleting,
            remediation: self.remediation(machine),
            fence,
            eviction: kubevirt_machine.eviction.clone(),
            ..Default::default()
        })
    }

    pub fn ids(&self) -> impl Iterator<Item = &MachineId> {
        self.kubevirt_machines.keys()
    }

    pub fn ids_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = MachineId> + 'a {
        let from = self.kubevirt_machines.range(id(namespace, "")..);
        from.map(|(id, _)| id)
            .take_while(move |id| *id.namespace == *namespace)
            .cloned()
    }

    /// Skips from each namespace to the next, since this runs in the leader's task.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        let next = |last: &&MachineId| {
            let after = id(&format!("{}\0", last.namespace), "");
            Some(self.kubevirt_machines.range(after..).next()?.0)
        };
        std::iter::successors(self.ids().next(), next).map(|id| &*id.namespace)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::providers::capk::objects::SKIP_REMEDIATION;

    fn key(name: &str) -> Key {
        Key {
            namespace: "ns".into(),
            name: name.into(),
        }
    }

    /// Sets the Machine `m` of the KubevirtMachine `w`.
    fn set(machines: &mut Machines, metadata: Value) -> bool {
        let spec = json!({"clusterName": "blue", "infrastructureRef": {"kind": "KubevirtMachine", "name": "w"}});
        machines
            .set_machine(
                key("m"),
                from_value(json!({"metadata": metadata, "spec": spec})).ok(),
            )
            .1
    }

    fn owned() -> Machines {
        let mut machines = Machines::new("decant-system");
        let owners = json!([{"kind": "Machine", "name": "m", "uid": "1"}]);
        machines.set_kubevirt_machine(
            key("w"),
            from_value(json!({"metadata": {"ownerReferences": owners}})).ok(),
        );
        machines
    }

    #[test]
    fn a_machine_is_found_through_the_owner_reference_and_its_uid() {
        let mut machines = owned();
        assert!(!set(&mut machines, json!({"uid": "2"})));
        assert!(set(&mut machines, json!({"uid": "1"})));
        assert!(!set(
            &mut machines,
            json!({"uid": "1", "resourceVersion": "9"})
        ));
        let machine = machines.describe(&id("ns", "w"), Fence::Absent).unwrap();
        assert_eq!(machine.guest.to_string(), "ns/blue");
        assert_eq!(
            machines.set_machine(key("m"), None),
            (vec![id("ns", "w")], true)
        );
    }

    #[test]
    fn the_mark_of_another_installation_is_not_ours() {
        let mut machines = owned();
        let cases = [
            ("decant.dev/decant-system", Remediation::SkippedByUs),
            ("decant.dev/other", Remediation::SkippedByOthers),
            ("", Remediation::SkippedByOthers),
        ];
        for (value, remediation) in cases {
            set(
                &mut machines,
                json!({"uid": "1", "annotations": {SKIP_REMEDIATION: value}}),
            );
            assert_eq!(
                machines
                    .describe(&id("ns", "w"), Fence::Absent)
                    .unwrap()
                    .remediation,
                remediation
            );
        }
    }
}
