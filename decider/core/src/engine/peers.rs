//! Makes the context of a step, and answers its questions about the other evacuations.

use std::{cell::Cell, sync::Arc};

use jiff::Timestamp;

use super::Core;
use crate::{
    EvacuationId, GuestId, HostId, MaintenanceName, VmId,
    clock::{Clock, after},
    command::{Issued, Target},
    evacuation::{
        budget::DisruptionBudget,
        context::{Context, Interest, Peers},
    },
    machine::MachineId,
    policy::Rules,
    record::{Fallback, Record, Spec, is_our_migration},
    view::{Migration, Vm},
};

impl Core {
    /// For a version of a record that is in the cache.
    pub(crate) fn context<'a>(&'a self, record: &'a Record, clock: &'a Clock) -> Context<'a> {
        let (fleet, spec) = (&self.fleet, &record.spec);
        let (vm_id, machine, guest) = (spec.vm(), spec.machine(), &fleet.guests[&spec.guest]);
        Context {
            id: &record.id,
            spec,
            started_at: record.status.started_at,
            vm: fleet.vm(&vm_id),
            host_cordoned: fleet.is_cordoned(&spec.host()),
            host_by_taint: fleet.host(&spec.host()).is_some_and(|it| it.by_taint),
            summons: self.summons(&spec.host()),
            infra: fleet.infra_presence(&spec.infra),
            pause: self.pause(&spec.infra),
            named_machine: machine.as_ref().and_then(|id| fleet.machine(id)),
            machine_is_in_view: fleet.machine_is_in_view(machine.as_ref()),
            guest,
            granted: fleet.admits(&spec.guest, &vm_id),
            rules: &guest.rules,
            agent_grace: self.settings.agent_grace,
            peers: self,
            clock,
            interest: Cell::new(None),
            vm_id,
        }
    }
}

impl Peers for Core {
    fn issued(&self, target: &Target) -> Option<&Issued> {
        self.outbox.get(target)
    }

    fn budget(&self, guest: &GuestId) -> Arc<DisruptionBudget> {
        let fleet = &self.fleet;
        self.lines.budget(guest, || {
            let holders = self.cache.holders(guest).map(|it| it.holder(fleet));
            let holders = holders.filter(|it| fleet.admits(guest, &it.vm)).collect();
            let unseen = fleet.infras.iter().filter(|(_, it)| !it.presence.synced);
            let unseen = unseen.map(|(name, _)| name.clone()).collect();
            DisruptionBudget::count(&fleet.guests[guest], holders, unseen).into()
        })
    }

    fn is_far_back(&self, cx: &Context, line: Interest) -> bool {
        let place = (cx.started_at, cx.vm_id.clone(), cx.id.clone());
        self.lines
            .is_far_back(&(cx.spec.guest.clone(), line), &place)
    }

    fn is_superseded(&self, spec: &Spec) -> bool {
        self.cache
            .of_vm(&spec.vm())
            .any(|it| it.spec().attempt > spec.attempt && it.base.is_returning())
    }

    fn maintenance_has_let_go(&self, name: &MaintenanceName, host: &HostId) -> bool {
        let mut claims = self.maintenances.of_host(host);
        let unreadable = self
            .maintenances
            .get(name)
            .is_some_and(|it| it.unreadable.is_some());
        self.maintenances.synced && !unreadable && !claims.any(|(_, it)| it.phase.is_under_way())
    }

    fn restarts_left(&self, spec: &Spec) -> usize {
        let own = spec.vm();
        let has_fallen_back = |id| {
            self.cache
                .of_vm(id)
                .any(|it| it.latest().record.is_active() && !it.latest().may_migrate())
        };
        let others = self.fleet.running_on(&spec.host()).filter(|(id, vm)| {
            let vmi = vm.vmi.as_ref().filter(|vmi| vmi.is_live());
            **id != own
                && vm.guest.as_ref() == Some(&spec.guest)
                && vmi.is_some_and(|vmi| vmi.not_migratable.is_some() || has_fallen_back(id))
        });
        1 + others.count()
    }

    fn is_claimed(&self, machine: &MachineId, by_other_than: &EvacuationId) -> bool {
        self.cache
            .by_successor
            .get(machine)
            .any(|id| id != by_other_than)
    }

    fn breaker_stops(&self, cx: &Context, fallback: &Fallback) -> bool {
        let state = self.infras.get(&cx.spec.infra);
        state.is_some_and(|it| {
            // A migration that an emergency has cut short says nothing of KubeVirt.
            let asking = cx.emergency().is_none().then_some((&cx.vm_id, fallback));
            it.breaker.is_open(&self.settings, asking)
        })
    }

    fn line_moved_at(&self, host: &HostId, now: Timestamp) -> Option<Timestamp> {
        let limits = self.fleet.infras.get(&host.infra)?.limits;
        self.infras
            .get(&host.infra)?
            .pacing
            .moved_at(&host.name, limits, now)
    }

    fn slots_are_full(&self, cx: &Context) -> bool {
        let host = cx.spec.host();
        // As in our own line, a migration that overstays counts until the stall time has passed too.
        let counts = |window_ends: Timestamp| {
            !cx.clock
                .passed(after(window_ends.max(cx.started_at), cx.rules.stall))
        };
        let both = self
            .fleet
            .infras
            .get(&host.infra)
            .zip(self.infras.get(&host.infra));
        both.is_some_and(|(view, state)| {
            state
                .pacing
                .others_fill(&cx.vm_id, &host.name, view.limits, counts)
        })
    }

    fn stray_migration<'a>(&self, id: &VmId, vm: &'a Vm) -> Option<&'a Migration> {
        let stored = || self.cache.of_vm(id).map(|entry| &entry.base);
        let is_wanted = |name| {
            stored().any(|it| it.owns_migration(name))
                && !stored().any(|it| it.gave_up_on_migration(name))
        };
        vm.unfinished_migrations()
            .find(|it| is_our_migration(&it.name) && !it.withdrawn && !is_wanted(&it.name))
    }

    fn unseen_infra_since(&self, rules: &Rules) -> Option<Timestamp> {
        self.fleet.unseen_infra_since(rules)
    }
}
