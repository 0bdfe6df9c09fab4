//! What an infra actuator is to do about each VM.

use super::agreed;

use crate::{
    Core, VmId,
    command::{Action, Command, VmCommand, VmIntent},
    ledger::Entry,
    record::{Phase, Record, Spec},
    view::{MigrationState, Vm},
};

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
        let wish = wishes.max_by_key(|(intent, record)| (urgency(intent), record.spec.attempt));
        let can_wait = wish
            .as_ref()
            .is_none_or(|(intent, _)| urgency(intent) < urgency(&VmIntent::Withdraw));
        if can_wait && let Some(command) = self.stray_migration_command(id, vm) {
            return Some(command);
        }
        let Some((intent, record)) = wish else {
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
                let machine = self.fleet.machine_of(&record.spec);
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

    /// A VMIM whose record has expired or was destroyed is withdrawn, unless another may still use it.
    fn stray_migration_command(&self, id: &VmId, vm: &Vm) -> Option<Command> {
        let stray = self.stray_migration(id, vm)?;
        let vmi = vm.vmi.as_ref().filter(|vmi| !vmi.post_copy)?;
        let mut records = self.ledger.of_vm(id).flat_map(Entry::versions);
        let wanted = records.any(|record| record.is_active() && record.status.fallback.is_none());
        let acting = self
            .spec_if_marked(id, vm)
            .is_none_or(|spec| self.may_act(&spec));
        (acting && !wanted).then_some(Command {
            evacuation: None,
            action: Action::Vm(VmCommand {
                intent: VmIntent::Withdraw,
                vmi: vmi.uid.clone(),
                host: vmi.host.clone()?,
                migration: Some(stray.name.clone()),
            }),
        })
    }

    fn may_act(&self, spec: &Spec) -> bool {
        self.machine_is_in_view(spec.machine().as_ref()) && self.only_observed(spec).is_none()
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
        (self.may_act(&spec) && !self.is_covered(&spec)).then_some(Command {
            evacuation: None,
            action: Action::Vm(VmCommand {
                intent: VmIntent::ClearMark { mark },
                vmi: spec.vmi.uid,
                host: spec.host,
                migration: None,
            }),
        })
    }
}
