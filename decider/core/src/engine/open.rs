//! Which marks get a record.

use jiff::Timestamp;

use super::{Core, cache::Entry};
use crate::{
    VmId,
    command::{Action, Target, VmCommand, VmIntent},
    evacuation::context::Observed,
    record::{Record, Spec, VmiRef},
    view::{Report, Vm},
};

impl Core {
    pub(super) fn open_if_marked(&mut self, id: &VmId, now: Timestamp) {
        let Some(vm) = self.fleet.current_vm(id) else {
            return;
        };
        let (Some(spec), Some(vmi)) = (self.uncovered_mark(id, vm), &vm.vmi) else {
            return;
        };
        // A mark that names another host is cleared. If it cannot be, a drain of the real host can
        // never set its own, so the cordon has to stand for it.
        let stands_for_drain = vmi.mark.as_ref() == Some(&spec.host)
            || (self.cannot_clear_mark(id) && self.fleet.is_cordoned(&spec.host()) == Some(true));
        if stands_for_drain && self.fleet.machine_is_in_view(spec.machine().as_ref()) {
            let mut record = Record::open(spec, now);
            record.status.needs_cordon = vmi.descheduled || self.fleet.found_marks.contains(id);
            let earlier = self.cache.of_vm(id).max_by_key(|it| it.spec().attempt);
            earlier
                .iter()
                .for_each(|it| record.carry_on_from(&it.latest().record));
            if let Some(summons) = self.summons(&record.spec.host()) {
                record.join(
                    summons.maintenance,
                    summons.notice.filter(|it| it.lists(id)),
                );
            }
            self.set_entry(&record.id.clone(), Some(Entry::new(record, false)));
        }
    }

    fn cannot_clear_mark(&self, id: &VmId) -> bool {
        self.outbox
            .get(&Target::Vm(id.clone()))
            .is_some_and(|issued| {
                let clears = matches!(
                    issued.command.action,
                    Action::Vm(VmCommand {
                        intent: VmIntent::ClearMark { .. },
                        ..
                    })
                );
                clears && issued.report.as_ref().is_some_and(Report::is_failing)
            })
    }

    /// The spec for a running VMI of Decant's that has a mark for which no record stands.
    pub(crate) fn uncovered_mark(&self, id: &VmId, vm: &Vm) -> Option<Spec> {
        let vmi = vm
            .vmi
            .as_ref()
            .filter(|vmi| vmi.mark.is_some() && vmi.is_live())?;
        let mut records = self
            .cache
            .of_vm(id)
            .flat_map(Entry::versions)
            .map(|it| &it.record);
        let covered =
            records.any(|it| (it.spec.vmi.uid == vmi.uid || it.is_newer()) && it.covers_mark());
        (!covered).then(|| self.spec_if_marked(id, vm))?
    }

    /// The spec that an evacuation of this VM would have now.
    pub(crate) fn spec_if_marked(&self, id: &VmId, vm: &Vm) -> Option<Spec> {
        let vmi = vm.vmi.as_ref()?;
        let latest = self.cache.of_vm(id).map(|entry| entry.spec().attempt).max();
        Some(Spec {
            infra: id.infra.clone(),
            host: vmi.host.clone()?,
            guest: vm.guest.clone()?,
            vmi: VmiRef {
                namespace: id.namespace.clone(),
                name: id.name.clone(),
                uid: vmi.uid.clone(),
            },
            attempt: latest.map_or(1, |attempt| attempt.saturating_add(1)),
            machine: vm.capk_machine.clone(),
        })
    }

    pub(crate) fn observed(&self, spec: &Spec) -> Option<Observed> {
        let machine = spec.machine().and_then(|id| self.fleet.machine(&id));
        Observed::of(spec, &self.fleet.rules(&spec.guest), machine)
    }

    pub(crate) fn may_act(&self, spec: &Spec) -> bool {
        self.fleet.machine_is_in_view(spec.machine().as_ref()) && self.observed(spec).is_none()
    }
}
