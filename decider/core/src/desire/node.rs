//! What a guest's agent is to do about each node.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::{agreed, notice::notice};
use crate::{
    Core, GuestId, NodeName,
    clock::{Clock, after},
    command::{Action, Command, DrainWindow, NodeCommand, NodeIntent, Target},
    fleet::Guest,
    ledger::Entry,
    matching::find_node,
    record::{InheritedCordon, Phase, Record},
    view::{Cordon, Node, Owner},
};

/// A Node stays Ready for 50 s after its kubelet has stopped, and in a tuned cluster for some minutes.
const STALE_READY: SignedDuration = SignedDuration::from_mins(5);

impl Core {
    /// The commands for a guest's nodes. A node that is left out has none.
    pub(crate) fn node_commands(&self, id: &GuestId, clock: &Clock) -> BTreeMap<NodeName, Command> {
        let Some(guest) = self.fleet.synced_guest(id) else {
            return BTreeMap::new();
        };
        let mut claims: BTreeMap<&NodeName, Vec<&Entry>> = guest
            .touched
            .iter()
            .map(|name| (name, Vec::new()))
            .collect();
        for entry in self
            .ledger
            .live_of_guest(id)
            .filter(|entry| self.admits(id, &entry.base.spec.vm()))
        {
            for node in entry
                .versions()
                .filter_map(|record| record.status.node.as_ref())
            {
                claims.entry(&node.name).or_default().push(entry);
            }
        }
        claims
            .into_iter()
            .filter_map(|(name, entries)| {
                Some((
                    name.clone(),
                    self.node_command(id, guest, name, &entries, clock)?,
                ))
            })
            .collect()
    }

    fn node_command(
        &self,
        id: &GuestId,
        guest: &Guest,
        name: &NodeName,
        entries: &[&Entry],
        clock: &Clock,
    ) -> Option<Command> {
        let command = |record: Option<&Record>, intent, notice| Command {
            evacuation: record.map(|record| record.id.clone()),
            action: Action::Node(NodeCommand { intent, notice }),
        };
        let grip = |record: &Record| {
            record
                .status
                .node
                .as_ref()
                .filter(|node| node.name == *name)
                .and_then(|_| self.grip(record))
        };
        let gripping = entries
            .iter()
            .filter(|entry| entry.versions().any(|record| grip(record).is_some()));
        if let Some(entry) = gripping.max_by_key(|entry| {
            (
                entry.base.status.phase.holds_slot(),
                entry.base.spec.attempt,
            )
        }) {
            let (record, intent) = (&entry.base, agreed(entry, grip)?);
            let wanted = command(Some(record), intent, notice(record, self.forces(record)));
            // On a partial view a command that stands may go on, and no new one starts (invariant 11).
            let in_view = self.fleet.infra_presence(&record.spec.infra).synced
                && self.machine_is_in_view(record.spec.machine().as_ref());
            let standing = self
                .commands
                .get(&Target::Node(id.clone(), name.clone()))
                .is_some_and(|issued| issued.command == wanted);
            return (in_view || standing).then_some(wanted);
        }

        let node = guest.nodes.get(name)?;
        let told = entries
            .iter()
            .map(|entry| &entry.base)
            .filter(|record| {
                record
                    .status
                    .node
                    .as_ref()
                    .is_some_and(|node| node.name == *name)
            })
            .find_map(|record| Some((record, notice(record, self.forces(record))?)));
        let (teller, notice) = told.unzip();
        if let Some(cordon) = &node.cordon {
            let owner = self
                .ledger
                .get(&cordon.evacuation)
                .map(|entry| &entry.base)
                .filter(|record| record.spec.guest == *id);
            if self.may_lift(id, guest, (name, node), cordon, owner, clock) {
                return Some(command(owner, NodeIntent::Release, notice));
            }
        }
        (notice.is_some() || node.announced).then(|| command(teller, NodeIntent::Announce, notice))
    }

    /// How a record wants its node kept cordoned, if it does.
    fn grip(&self, record: &Record) -> Option<NodeIntent> {
        let status = &record.status;
        let cordon = Cordon {
            evacuation: record.id.clone(),
            vmi: record.spec.vmi.uid.clone(),
            boot_id: status.node.as_ref()?.boot_id.clone(),
        };
        match (status.phase, status.inherited_cordon) {
            (_, Some(InheritedCordon::Adopting)) => Some(NodeIntent::Adopt(cordon)),
            (Phase::Waiting, Some(InheritedCordon::Adopted)) => Some(NodeIntent::Adopt(cordon)),
            (Phase::Draining, _) => Some(match status.deadline() {
                Some(deadline) => {
                    // Pods are deleted past their PDBs only to spare them a delete that is certain.
                    let force = self.forces(record) && self.delete_is_certain(record);
                    NodeIntent::Drain(
                        cordon,
                        DrainWindow {
                            start: status.phase_since,
                            deadline,
                            force,
                        },
                    )
                }
                None => NodeIntent::Cordon(cordon),
            }),
            (Phase::Restarting, _) => status
                .restart
                .as_ref()
                .is_none_or(|restart| restart.back_at.is_none())
                .then_some(NodeIntent::Cordon(cordon)),
            _ => None,
        }
    }

    fn delete_is_certain(&self, record: &Record) -> bool {
        self.fleet.vms.get(&record.spec.vm()).is_some_and(|vm| {
            let disks_missing = vm
                .preflight
                .iter()
                .flat_map(|way| &way.disk_problems)
                .any(|problem| problem.on_restart && !problem.plan_only);
            let comes_back = vm.owner == Owner::Active && !disks_missing;
            (comes_back || record.status.is_forced())
                && vm.vmi.as_ref().is_some_and(|vmi| !vmi.post_copy)
        })
    }

    /// Whether a cordon of ours that no record asks for can go now (invariant 6).
    fn may_lift(
        &self,
        id: &GuestId,
        guest: &Guest,
        (name, node): (&NodeName, &Node),
        cordon: &Cordon,
        owner: Option<&Record>,
        clock: &Clock,
    ) -> bool {
        // Only a VMI that is down, or was, makes the node wait for a new boot.
        if owner.is_some_and(|record| {
            !matches!(
                record.status.phase,
                Phase::Restarted | Phase::Replaced | Phase::Gone
            )
        }) {
            return true;
        }
        if node.ready && node.boot_id != cordon.boot_id {
            return true;
        }
        let vm = self.members(id).find(|(id, vm)| {
            find_node(id, vm, &guest.nodes)
                .one()
                .is_some_and(|(found, _)| found == name)
        });
        let Some((vm_id, vm)) = vm else {
            // No VM is left to come back, unless its infra cluster has yet to report.
            let home = self.fleet.infra_presence(&self.settings.home_infra);
            return owner.is_some()
                || (home.synced && clock.passed(after(home.since, self.settings.agent_grace)));
        };
        let untouched = vm
            .vmi
            .as_ref()
            .is_some_and(|vmi| vmi.uid == cordon.vmi && vmi.is_live());
        // Someone else may have restarted the VM before the cordon, which then holds the new boot.
        let outlived = || {
            owner.is_none_or(|record| record.status.phase == Phase::Gone)
                && node.ready
                && vm.is_up()
                && clock.passed(after(self.fleet.has_vmi_since(vm_id), STALE_READY))
        };
        self.fleet.infra_presence(&vm_id.infra).synced
            && (untouched || vm.owner != Owner::Active || outlived())
    }
}
