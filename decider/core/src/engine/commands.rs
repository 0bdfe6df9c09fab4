//! From what the records ask for to one command for each VM, node and Machine.
//!
//! A command stands only while the stored record and the next one both ask for it, so nothing is
//! commanded that is not stored (invariant 2), and nothing goes on that is about to be called off.
//! Where no record asks for anything, `cleanup` has its say.

use decant_guards::fault;

use super::{Core, cache::Entry};
use crate::{
    GuestId, NodeName, VmId, cleanup,
    clock::Clock,
    command::{Action, Command, NodeCommand, NodeIntent, Target, VmCommand, VmIntent},
    evacuation::{Evacuation, desired::Desired},
    machine::MachineId,
};

impl Core {
    fn desired(&self, version: &Evacuation, clock: &Clock) -> Desired {
        version.desired(&self.context(&version.record, clock))
    }

    /// What both versions of a record ask for.
    fn agreed<T: PartialEq>(entry: &Entry, asks: impl Fn(&Evacuation) -> Option<T>) -> Option<T> {
        if fault!("command-before-store") {
            return asks(entry.latest());
        }
        let stored = asks(&entry.base)?;
        entry
            .next
            .as_ref()
            .is_none_or(|next| asks(next).as_ref() == Some(&stored))
            .then_some(stored)
    }

    pub(super) fn vm_command(&self, id: &VmId, clock: &Clock) -> Option<Command> {
        let vm = self.fleet.current_vm(id)?;
        if self.cache.of_vm(id).any(is_left_alone) {
            return None;
        }
        let asks = |it: &Evacuation| {
            let Desired { vm, needs_room, .. } = self.desired(it, clock);
            Some((vm?, needs_room, it.record.status.migration.clone()))
        };
        let asked = self
            .cache
            .of_vm(id)
            .filter_map(|entry| Some((Self::agreed(entry, asks)?, entry)));
        let asked =
            asked.max_by_key(|((intent, ..), entry)| (urgency(intent), entry.spec().attempt));
        let can_wait = asked
            .as_ref()
            .is_none_or(|((intent, ..), _)| urgency(intent) < urgency(&VmIntent::Withdraw));
        let (evacuation, command) = match (
            can_wait
                .then(|| cleanup::stray_migration(self, id, vm))
                .flatten(),
            asked,
        ) {
            (Some(withdrawal), _) => (None, withdrawal),
            (None, Some(((intent, needs_room, migration), entry))) => {
                let record = &entry.base.record;
                let command = VmCommand {
                    intent,
                    vmi: record.spec.vmi.uid.clone(),
                    host: record.spec.host.clone(),
                    migration,
                    needs_room,
                };
                (Some(record.id.clone()), command)
            }
            (None, None) => (None, cleanup::wrong_mark(self, id, vm)?),
        };
        Some(Command {
            evacuation,
            action: Action::Vm(command),
        })
    }

    pub(super) fn node_command(
        &self,
        id: &GuestId,
        name: &NodeName,
        clock: &Clock,
    ) -> Option<Command> {
        let guest = self.fleet.synced_guest(id)?;
        let entries = self.cache.live_of_node(id, name);
        let entries: Vec<_> = entries
            .filter(|it| self.fleet.admits(id, &it.spec().vm()))
            .collect();
        if entries.iter().copied().any(is_left_alone) {
            return None;
        }
        let desired = |it: &Evacuation| (it.node() == Some(name)).then(|| self.desired(it, clock));
        let cordon = |it: &Evacuation| desired(it)?.node;
        let command = |entry: Option<&Entry>, intent, notice| Command {
            evacuation: entry.map(|it| it.id().clone()),
            action: Action::Node(NodeCommand { intent, notice }),
        };

        let cordoning = entries
            .iter()
            .filter(|entry| entry.versions().any(|it| cordon(it).is_some()));
        if let Some(entry) =
            cordoning.max_by_key(|it| (it.base.takes_node_down(), it.spec().attempt))
        {
            let notice = desired(&entry.base).and_then(|it| it.notice);
            let wanted = command(Some(entry), Self::agreed(entry, cordon)?, notice);
            // On a partial view a command that stands may go on, and no new one starts (invariant 11).
            let in_view = self.fleet.infra_presence(&entry.spec().infra).synced
                && self
                    .fleet
                    .machine_is_in_view(entry.spec().machine().as_ref());
            let standing = self.outbox.get(&Target::Node(id.clone(), name.clone()));
            return (in_view || standing.is_some_and(|it| it.command == wanted)).then_some(wanted);
        }

        let node = guest.nodes.get(name)?;
        let (announcer, notice) = entries
            .iter()
            .find_map(|it| Some((*it, desired(&it.base)?.notice?)))
            .unzip();
        let notice = notice.or_else(|| {
            guest
                .vms_by_node
                .get(name)
                .find_map(|vm| self.advance_notice(vm))
        });
        if let Some(cordon) = &node.cordon {
            let owner = self
                .cache
                .get(&cordon.evacuation)
                .filter(|it| it.spec().guest == *id);
            if owner.is_some_and(is_left_alone) {
                return None;
            }
            if cleanup::may_uncordon(self, guest, name, owner, clock) {
                return Some(command(owner, NodeIntent::Release, notice));
            }
        }
        (notice.is_some() || node.announced)
            .then(|| command(announcer, NodeIntent::Announce, notice))
    }

    pub(super) fn machine_command(&self, id: &MachineId, clock: &Clock) -> Option<Command> {
        let machine = self.fleet.machine(id)?;
        let may_touch = |it: &&Entry| {
            it.spec().guest == machine.guest && self.fleet.admits(&machine.guest, &it.spec().vm())
        };
        let entries = || self.cache.live_of_machine(id).filter(may_touch);
        if !self.fleet.machines_synced || entries().any(is_left_alone) {
            return None;
        }
        let asks = |it: &Evacuation| self.desired(it, clock).machine;
        let (evacuation, command) = match entries()
            .find_map(|it| Some((it.id(), Self::agreed(it, asks)?)))
        {
            Some((id, command)) => (Some(id.clone()), command),
            None => {
                let versions = entries().flat_map(Entry::versions);
                let all: Vec<_> = versions.map(|it| self.desired(it, clock)).collect();
                let unwanted = |is: fn(&Desired) -> bool| !all.iter().any(is);
                let reattach = unwanted(|it| it.detached).then(|| cleanup::reattach(self, machine));
                let remediate =
                    unwanted(|it| it.skips_remediation).then(|| cleanup::remediation(machine));
                (None, reattach.flatten().or(remediate.flatten())?)
            }
        };
        Some(Command {
            evacuation,
            action: Action::Machine(command),
        })
    }
}

/// A later release may be in the middle of something with its VM, node and Machine (invariant 13).
fn is_left_alone(entry: &Entry) -> bool {
    entry.is_newer() && entry.base.record.is_active()
}

/// A VMIM of an earlier evacuation would block a new one, so its withdrawal goes first.
fn urgency(intent: &VmIntent) -> u8 {
    match intent {
        VmIntent::Migrate => 0,
        VmIntent::ClearMark { .. } => 1,
        VmIntent::Withdraw => 2,
        VmIntent::Confirm | VmIntent::Restart { .. } => 3,
    }
}
