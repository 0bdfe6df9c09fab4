//! Joins each KubevirtMachine to the Machine that owns it. The two need not share a name.

use std::collections::{BTreeMap, HashMap};

use decant_core::{
    GuestId,
    machine::{self, Detachment, Fence, MachineId, Remediation},
};
use decant_runtime::{detached::Detached, k8s::Key};

use super::{
    objects::{KubevirtMachine, Machine},
    owners::{KUBEADM, pool_name},
};

pub struct Machines {
    /// The value that makes an annotation ours. Cluster API and the fence look only at the key.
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
            // Another MachineSet of the same deployment may be paused where this one is not.
            let owner = |id| Some(this.pair(id)?.machine.controller.clone());
            ids.iter()
                .map(|id| (this.describe(id), owner(id)))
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

    /// The health check is held off by an annotation on the Machine, and CAPK's report of a failure
    /// by one on the KubevirtMachine. It takes two writes to set them, or to remove them.
    pub fn remediation(&self, pair: &Pair) -> Remediation {
        let values = [
            &pair.machine.skip_remediation,
            &pair.kubevirt_machine.restarting,
        ];
        let complete = values.iter().all(|value| value.is_some());
        match (
            complete,
            values.into_iter().any(|value| self.is_ours(value)),
        ) {
            (true, true) => Remediation::SkippedByUs,
            (true, false) => Remediation::SkippedByOthers,
            (false, true) => Remediation::Incomplete,
            (false, false) => Remediation::Allowed,
        }
    }

    pub fn is_ours(&self, value: &Option<String>) -> bool {
        value.as_ref() == Some(&self.mark)
    }

    pub fn our_note<'a>(&self, machine: &'a Machine) -> Option<&'a Detached> {
        machine
            .detached
            .as_ref()
            .filter(|note| note.by == self.mark)
    }

    /// As far as the two objects say. The fence, and pauses above the Machine, are not in it.
    pub fn describe(&self, id: &MachineId) -> Option<machine::Machine> {
        let pair = self.pair(id)?;
        let machine = pair.machine;
        let kubeadm = machine.controller.iter().any(|it| it.kind == KUBEADM);
        Some(machine::Machine {
            uid: machine.uid.clone(),
            guest: GuestId {
                namespace: id.namespace.clone(),
                name: machine.cluster.as_str().into(),
            },
            pool: machine.pool().map(pool_name),
            paused: machine.paused,
            control_plane: machine.control_plane || kubeadm,
            kubeadm,
            etcd_healthy: machine.etcd_healthy,
            created: machine.created,
            deleting: machine.deleting,
            joining: machine.joining,
            trouble: machine.trouble.clone(),
            skips_drain: machine.skips_drain,
            hooks: machine.hooks.clone(),
            detachable: machine.note(&self.mark, machine.created).is_some(),
            detachment: self.our_note(machine).map(|note| Detachment {
                complete: machine.is_out_of_pool(),
                newer_than: note.newer_than,
            }),
            surplus: machine.delete_first.is_some(),
            remediation: self.remediation(&pair),
            fence: Fence::Unknown,
            eviction: pair.kubevirt_machine.eviction.clone(),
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
    use crate::providers::capk::objects::{RESTARTING, SKIP_REMEDIATION};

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

    fn owned(annotations: Value) -> Machines {
        let mut machines = Machines::new("decant-system");
        let owners = json!([{"kind": "Machine", "name": "m", "uid": "1"}]);
        let metadata = json!({"ownerReferences": owners, "annotations": annotations});
        machines.set_kubevirt_machine(key("w"), from_value(json!({"metadata": metadata})).ok());
        machines
    }

    #[test]
    fn a_machine_is_found_through_the_owner_reference_and_its_uid() {
        let mut machines = owned(json!({}));
        assert!(!set(&mut machines, json!({"uid": "2"})));
        assert!(set(&mut machines, json!({"uid": "1"})));
        assert!(!set(
            &mut machines,
            json!({"uid": "1", "resourceVersion": "9"})
        ));
        let machine = machines.describe(&id("ns", "w")).unwrap();
        assert_eq!(machine.guest.to_string(), "ns/blue");
        assert_eq!(
            machines.set_machine(key("m"), None),
            (vec![id("ns", "w")], true)
        );
    }

    #[test]
    fn remediation_is_held_off_only_with_both_annotations_and_another_installations_are_not_ours() {
        let (ours, theirs) = (Some("decant.dev/decant-system"), Some("decant.dev/other"));
        let annotations =
            |key: &str, value: Option<&str>| value.map_or(json!({}), |it| json!({key: it}));
        for (skip, restarting, remediation) in [
            (ours, ours, Remediation::SkippedByUs),
            (Some(""), ours, Remediation::SkippedByUs),
            (theirs, theirs, Remediation::SkippedByOthers),
            (ours, None, Remediation::Incomplete),
            (None, ours, Remediation::Incomplete),
            (Some(""), None, Remediation::Allowed),
            (None, None, Remediation::Allowed),
        ] {
            let mut machines = owned(annotations(RESTARTING, restarting));
            set(
                &mut machines,
                json!({"uid": "1", "annotations": annotations(SKIP_REMEDIATION, skip)}),
            );
            let machine = machines.describe(&id("ns", "w")).unwrap();
            assert_eq!(machine.remediation, remediation, "{skip:?} {restarting:?}");
        }
    }
}
