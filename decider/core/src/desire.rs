//! From records and the view to commands.
//!
//! A command stands only while the stored record and the next one both ask for it, so nothing is
//! commanded that is not stored (invariant 2), and nothing goes on that is about to be called off.
//! Undoing follows from what is seen, not from a to-do list: a cordon, VMIM or remediation mark of
//! ours that no record asks for is removed (invariant 6), whatever crash or edit left it there.

use std::collections::BTreeMap;

use crate::{
    Core, GuestId, NodeName, VmId,
    clock::{Clock, after, show},
    command::{Action, Command, DrainWindow, NodeCommand, NodeIntent, Target, VmCommand, VmIntent},
    fleet::Guest,
    ledger::Entry,
    machine::{MachineCommand, MachineId, Remediation},
    matching::find_node,
    policy::OnDrainTimeout,
    record::{FallbackCause, InheritedCordon, Phase, Record},
    view::{Cordon, MigrationState, Node, Outcome, Owner, Vm},
};

/// What both versions of a record ask for.
fn agreed<T: PartialEq>(entry: &Entry, wish: impl Fn(&Record) -> Option<T>) -> Option<T> {
    wish(&entry.base).filter(|stored| {
        entry
            .next
            .as_deref()
            .is_none_or(|next| wish(next).as_ref() == Some(stored))
    })
}

impl Core {
    pub(crate) fn vm_command(&self, id: &VmId) -> Option<Command> {
        let vm = self
            .fleet
            .vms
            .get(id)
            .filter(|_| self.fleet.infra_presence(&id.infra).synced)?;
        let wishes = self.ledger.of_vm(id).filter_map(|entry| {
            Some((
                agreed(entry, |record| self.vm_intent(record, vm))?,
                &entry.base,
            ))
        });
        // A VMIM of an earlier evacuation would block a new one, so it goes first.
        let urgency = |intent: &VmIntent| match intent {
            VmIntent::Migrate => 0,
            VmIntent::ClearMark { .. } => 1,
            VmIntent::Withdraw => 2,
            VmIntent::Confirm | VmIntent::Restart { .. } => 3,
        };
        let Some((intent, record)) =
            wishes.max_by_key(|(intent, record)| (urgency(intent), record.spec.attempt))
        else {
            return self.wrong_mark_command(id, vm);
        };
        let command = VmCommand {
            intent,
            vmi: record.spec.vmi.uid.clone(),
            host: record.spec.host.clone(),
            migration: record.status.migration.clone(),
        };
        Some(Command {
            evacuation: Some(record.id.clone()),
            action: Action::Vm(command),
        })
    }

    fn vm_intent(&self, record: &Record, vm: &Vm) -> Option<VmIntent> {
        let status = &record.status;
        if vm.vmi.as_ref().is_some_and(|vmi| vmi.post_copy)
            || !self.machine_is_in_view(record.spec.machine().as_ref())
        {
            return None;
        }
        let acting = self.only_observed(&record.spec).is_none();
        let restart = status.restart.clone().unwrap_or_default();
        match status.phase {
            Phase::Submitted => return acting.then_some(VmIntent::Migrate),
            Phase::Queued | Phase::Migrating => return None,
            Phase::Restarting if restart.calling_off => return Some(VmIntent::Confirm),
            Phase::Restarting if restart.replacement.is_some() => {
                let machine = record
                    .spec
                    .machine()
                    .and_then(|id| self.fleet.machines.get(&id));
                return machine
                    .is_some_and(|machine| !machine.deleting)
                    .then_some(VmIntent::Confirm);
            }
            Phase::Restarting if restart.new_vmi.is_none() => {
                return Some(VmIntent::Restart {
                    forced: status.is_forced(),
                });
            }
            _ => {}
        }
        // The VMI moves before its VMIM succeeds, and deleting that VMIM would ask for an abort.
        let to_withdraw = status
            .migration
            .as_ref()
            .and_then(|name| vm.migration(name))
            .is_some_and(|own| {
                !own.withdrawn
                    && (own.state == MigrationState::Pending
                        || (own.state == MigrationState::Started
                            && status.phase != Phase::Migrated))
            });
        if to_withdraw {
            return Some(VmIntent::Withdraw);
        }
        status
            .left_mark
            .as_ref()
            .filter(|_| acting)
            .map(|left| VmIntent::ClearMark {
                mark: left.mark.clone(),
            })
    }

    /// A mark that names another host than the VMI's would block every drain of its real host.
    fn wrong_mark_command(&self, id: &VmId, vm: &Vm) -> Option<Command> {
        let spec = self.spec_for(id, vm)?;
        let mark = vm
            .vmi
            .as_ref()?
            .mark
            .clone()
            .filter(|mark| *mark != spec.host)?;
        let acting =
            self.machine_is_in_view(spec.machine().as_ref()) && self.only_observed(&spec).is_none();
        (acting && !self.is_covered(&spec)).then_some(Command {
            evacuation: None,
            action: Action::Vm(VmCommand {
                intent: VmIntent::ClearMark { mark },
                vmi: spec.vmi.uid,
                host: spec.host,
                migration: None,
            }),
        })
    }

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

    fn forces(&self, record: &Record) -> bool {
        record.status.is_forced()
            || self.rules(&record.spec.guest).on_drain_timeout == OnDrainTimeout::Force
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
                .way_back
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
        self.fleet.infra_presence(&vm_id.infra).synced && (untouched || vm.owner != Owner::Active)
    }

    pub(crate) fn machine_command(&self, id: &MachineId) -> Option<Command> {
        let machine = self
            .fleet
            .machines
            .get(id)
            .filter(|_| self.fleet.machines_synced)?;
        let entries: Vec<_> = self
            .ledger
            .live_of_machine(id)
            .filter(|entry| {
                entry.base.spec.guest == machine.guest
                    && self.admits(&machine.guest, &entry.base.spec.vm())
            })
            .collect();
        let wish = |record: &Record| {
            let status = &record.status;
            let replacement = status
                .restart
                .as_ref()
                .filter(|restart| !restart.calling_off)
                .and_then(|restart| restart.replacement.as_ref());
            if shields(record)
                && machine.remediation == Remediation::Allowed
                && !machine.deleting
                && replacement.is_none()
            {
                Some(MachineCommand::SkipRemediation)
            } else if let Some(replacement) = replacement.filter(|_| {
                status.phase == Phase::Restarting && !machine.deleting && self.is_confirmed(record)
            }) {
                (replacement.machine_uid == machine.uid).then(|| MachineCommand::Delete {
                    uid: machine.uid.clone(),
                })
            } else {
                (status.taken_over && machine.eviction.is_some())
                    .then_some(MachineCommand::ClearEviction)
            }
        };
        let (evacuation, command) = match entries
            .iter()
            .find_map(|entry| Some((entry.base.id.clone(), agreed(entry, wish)?)))
        {
            Some((evacuation, command)) => (Some(evacuation), command),
            None if machine.remediation == Remediation::SkippedByUs
                && !entries
                    .iter()
                    .flat_map(|entry| entry.versions())
                    .any(shields) =>
            {
                (None, MachineCommand::AllowRemediation)
            }
            None => return None,
        };
        Some(Command {
            evacuation,
            action: Action::Machine(command),
        })
    }

    /// The infra actuator has just read the VMI afresh, and found it still on its host (invariant 4).
    fn is_confirmed(&self, record: &Record) -> bool {
        self.commands.get(&Target::Vm(record.spec.vm())).is_some_and(|issued| {
            issued.command.evacuation.as_ref() == Some(&record.id)
                && issued.report.as_ref().is_some_and(|report| report.outcome == Outcome::Done)
                && matches!(&issued.command.action, Action::Vm(command) if command.intent == VmIntent::Confirm)
        })
    }
}

/// The record wants MachineHealthCheck held off: from before the delete until back or overdue.
fn shields(record: &Record) -> bool {
    let over = record
        .status
        .restart
        .as_ref()
        .is_some_and(|restart| restart.overdue || restart.back_at.is_some());
    record.status.phase.holds_slot() && !over
}

/// What the tenant is told. It names neither the host nor KubeVirt's words, which are not theirs.
fn notice(record: &Record, forces: bool) -> Option<String> {
    let status = &record.status;
    let restart = status.restart.as_ref();
    let when = match status.phase {
        Phase::Waiting if status.announced_at.is_some() => {
            match (status.earliest_start, status.restart_by) {
                (_, Some(latest)) => format!(
                    "The restart is due by {} at the latest, unless other nodes are still down then.",
                    show(latest)
                ),
                (Some(earliest), None) => {
                    format!("The drain begins no earlier than {}.", show(earliest))
                }
                (None, None) => {
                    "The drain begins once the cluster's disruption budget and any hold allow."
                        .to_owned()
                }
            }
        }
        Phase::Draining => match status.deadline().filter(|_| forces) {
            Some(latest) => format!(
                "It is being drained, and is restarted by {} at the latest.",
                show(latest)
            ),
            None => "It is being drained, and is restarted once its pods have left.".to_owned(),
        },
        Phase::Restarting if restart.is_none_or(|restart| restart.back_at.is_none()) => {
            "It is being restarted now.".to_owned()
        }
        _ => return None,
    };
    let why = match status.fallback.as_ref().map(|fallback| fallback.cause) {
        Some(FallbackCause::NotMigratable) => "cannot be live-migrated",
        Some(FallbackCause::Forced) => "must leave it at once",
        _ => "could not be live-migrated",
    };
    Some(format!(
        "The machine that hosts this node is being emptied, and the node's VM {why}. {when}"
    ))
}
