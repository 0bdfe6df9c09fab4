//! What goes wrong, and what people do meanwhile.
//!
//! Each run has only some kinds of fault, so that rare ones meet each other often. They strike at
//! random times and also between any two steps, since the races worth finding last milliseconds.

mod machinery;
mod mend;
mod people;

use decant_core::{command::Target, record::Phase};

pub use self::people::Retry;
use crate::{
    agenda::{Agenda, MINUTE, Ms, SECOND, emit},
    coverage::CoveragePoint,
    sim::Sim,
};

macro_rules! faults {
    ($($group:ident: $($name:ident)*;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Fault {
            $($($name,)*)*
        }

        impl Fault {
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];
        }

        impl Sim {
            /// Returns `None` if there was nothing to strike at.
            fn inflict(&mut self, fault: Fault, vm: usize) -> Option<()> {
                match fault {
                    $($(Fault::$name)|* => self.$group(fault, vm),)*
                }
            }
        }
    };
}

faults! {
    upset_leader: LeaderKilled LeaderFrozen TwoLeaders Outage StoreFails StoreWatchLags
        StoreRelisted MachinesLost;
    upset_agent: StreamBroken Partition LinkStalls AgentKilled ViewGap ViewStale CallsFail;
    edit_record: RecordDeleted RecordDamaged DeadlineGarbled DeadlineRemoved RecordTouched;
    operate: Cancel Force ForceWithoutDrain Release Pause Resume PolicyChanged;
    maintain: MaintenanceStarted EmergencyDeclared MaintenancePaused MaintenanceDeleted HostReleased HostFails;
    meddle_with_infra: HostDrained DrainTimesOut HostUncordoned DrainAbandoned RoomTaken RoomFreed
        Descheduled WrongMark MarkCleared MigratedByHand MigrationEnds PostCopyBegins VmimDeleted
        QuotaFlipped VmiDeleted VmiFinished VmStopped VmStarted VmDeleted VmOrphaned Unlabelled
        DisksLost VolumesChange;
    meddle_with_machine: MachineDeleted ScaledDown RolledOut PoolsPaused RemediationSkipped
        FenceFlipped EtcdFails TakenBack;
    stop_successor: SuccessorStopped;
    meddle_with_guest: NodeCordoned NodeUncordoned NodeHeld RestartAllowed NodeFails NodeDeleted NodeRegistered
        PodsBlocked NodeForged AgentLies AgentGone;
}

/// A fault, and the VM at or near which it strikes.
pub struct Aimed(pub Fault, pub usize);

#[derive(Default)]
pub struct Storm {
    pub until: Ms,
    kinds: Vec<Fault>,
    /// The most steps from one fault to the next.
    spacing: u32,
    steps_to_next: u32,
    left: u32,
    /// A fault that has had nothing to strike at yet.
    lurking: Option<Fault>,
    /// How many more commands are met with faults while they are on their way.
    ambushes: u32,
}

impl Storm {
    /// Has the kinds of fault in `only`, or else some of all.
    pub fn random(agenda: &mut Agenda, only: Option<&[Fault]>) -> Self {
        let share = agenda.pick(&[5, 15, 100]);
        let mut kinds = vec![Fault::HostDrained];
        match only {
            Some(only) => kinds.extend(only),
            None => kinds.extend(Fault::ALL.iter().filter(|_| agenda.percent(share))),
        }
        let until = agenda.pick(&[2 * MINUTE, 10 * MINUTE, 30 * MINUTE]);
        for _ in 0..agenda.rng.u8(..6) {
            let fault = agenda.pick(&kinds);
            agenda.after(SECOND..until, fault);
        }
        Self {
            until,
            kinds,
            spacing: agenda.pick(&[6, 30, 100]),
            steps_to_next: agenda.rng.u32(10..200),
            left: agenda.rng.u32(..20),
            lurking: None,
            ambushes: agenda.pick(&[0, 2, 6]),
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.kinds.contains(&fault)
    }

    pub fn between_steps(&mut self, agenda: &mut Agenda) -> Option<Fault> {
        if agenda.now >= self.until {
            return None;
        }
        if self.left == 0 || self.steps_to_next > 0 {
            self.steps_to_next = self.steps_to_next.saturating_sub(1);
            return self.lurking.take_if(|_| agenda.percent(15));
        }
        (self.left, self.steps_to_next) = (self.left - 1, agenda.rng.u32(..self.spacing));
        Some(agenda.pick(&self.kinds))
    }
}

impl Sim {
    /// Mostly strikes at or near a VM that is being evacuated.
    pub fn strike(&mut self, fault: Fault) {
        let active = self.store.records().filter(|record| record.is_active());
        let evacuated = active.filter_map(|record| self.world.find_vm(&record.spec.vm()));
        let evacuated = self.agenda.any(evacuated);
        let vm = evacuated
            .filter(|_| self.agenda.percent(75))
            .or_else(|| {
                let vms = self.world.vms.iter().enumerate();
                self.agenda
                    .any(vms.filter(|(_, vm)| !vm.neighbour).map(|it| it.0))
            })
            .unwrap_or_default();
        self.strike_at(fault, vm);
    }

    /// Stops the successor of a detached Machine, once it is up.
    fn stop_successor(&mut self, _: Fault, _: usize) -> Option<()> {
        let mut records = self.store.records();
        let draining =
            records.find(|it| it.status.phase == Phase::Draining && it.status.detached.is_some());
        let guest = self.world.vms[self.world.find_vm(&draining?.spec.vm())?].guest;
        drop(records);
        let newest = self
            .world
            .vms
            .iter()
            .rposition(|it| it.guest == guest && it.machine.is_some())?;
        let it = &self.world.vms[newest];
        (it.seat != newest && it.is_up()).then(|| self.inflict(Fault::VmStopped, newest))?
    }

    /// Now and then, changes things between a decision and the call that it leads to.
    pub fn ambush(&mut self, target: &Target) {
        let (storm, agenda) = (&mut self.storm, &mut self.agenda);
        if storm.ambushes == 0 || agenda.now >= storm.until || !agenda.percent(25) {
            return;
        }
        storm.ambushes -= 1;
        let vm = self.world.vms.iter().position(|vm| match target {
            Target::Vm(id) => vm.id == *id,
            Target::Node(_, name) => vm.node.as_ref() == Some(name),
            Target::Host(id) => vm
                .host()
                .is_some_and(|host| self.world.hosts[host].id == *id),
            Target::Machine(id) => vm.machine_id.as_ref() == Some(id),
        });
        let Some(vm) = vm else { return };
        let mut at = agenda.now;
        for _ in 0..agenda.rng.u8(1..4) {
            let gap = agenda.pick(&[5, 5, 60, 3 * SECOND]);
            at += agenda.rng.i64(0..gap);
            let fault = agenda.pick(&storm.kinds);
            let vms = self.world.vms.iter().enumerate();
            let peers = vms.filter(|(_, it)| it.guest == self.world.vms[vm].guest && !it.neighbour);

            let peer = agenda.any(peers).map_or(vm, |it| it.0);

            let victim = agenda.pick(&[vm, vm, peer]);
            agenda.at(at, Aimed(fault, victim));
        }
    }

    pub fn strike_at(&mut self, fault: Fault, vm: usize) {
        if self.inflict(fault, vm).is_some() {
            emit!(self.agenda, "* {fault:?}, near {}", self.world.vms[vm].id);
            self.agenda.coverage.count(CoveragePoint::Fault(fault));
        } else {
            self.storm.lurking = Some(fault);
        }
    }

    /// The end of a trouble, which may be over before anyone notices or outlast every window.
    fn a_while(&mut self) -> Ms {
        let longest = (self.agenda).pick(&[SECOND, 20 * SECOND, MINUTE, 12 * MINUTE]);
        self.agenda.within(1..longest)
    }
}
