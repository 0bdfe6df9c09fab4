//! The gates ahead of an evacuation, or of a VM that nobody has marked yet.

use jiff::Timestamp;

use crate::{
    Core, VmId,
    clock::Clock,
    evacuation::{
        context::Peers,
        outlook::{Outlook, outlook},
    },
    maintenance::Notice,
    record::{Phase, Record},
    view::{Preflight, Vm},
};

impl Core {
    /// Empty unless it waits for its drain.
    pub fn outlook(&self, record: &Record, now: Timestamp) -> Outlook {
        let waits = record.status.phase == Phase::Waiting
            && self.fleet.guests.contains_key(&record.spec.guest);
        let clock = Clock::new(now);
        let ahead = waits.then(|| outlook(&record.status, &self.context(record, &clock), true));
        ahead.flatten().unwrap_or_default()
    }

    /// What a drain of its host would meet. `None` if the VM is not Decant's.
    pub(crate) fn prospect(
        &self,
        id: &VmId,
        vm: &Vm,
        preflight: Option<&Preflight>,
        notice: Option<&Notice>,
        clock: &Clock,
    ) -> Option<Outlook> {
        self.suppose(id, vm, preflight, notice, false, clock)
    }

    pub(crate) fn suppose(
        &self,
        id: &VmId,
        vm: &Vm,
        preflight: Option<&Preflight>,
        notice: Option<&Notice>,
        restarted: bool,
        clock: &Clock,
    ) -> Option<Outlook> {
        let mut record = Record::supposed(self.spec_if_marked(id, vm)?, clock.now);
        if let Some(notice) = notice.filter(|it| it.lists(id)) {
            // Until the nodes show it, the notice is expected to start when it was listed.
            record.status.announced_at = Some(notice.announced_at.unwrap_or(notice.listed_at));
            record.status.held_since = notice.held_since;
        }
        let preflight = preflight
            .or(vm.preflight.as_deref())
            .cloned()
            .unwrap_or_default();
        let vm = Vm {
            preflight: Some(preflight.into()),
            ..vm.clone()
        };
        let mut cx = self.context(&record, clock);
        cx.vm = Some(&vm);
        outlook(&record.status, &cx, restarted)
    }

    pub(crate) fn budget_of(&self, guest: &crate::GuestId) -> usize {
        self.budget(guest).limit.max(1)
    }
}
