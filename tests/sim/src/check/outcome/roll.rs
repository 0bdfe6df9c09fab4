//! What a maintenance does to hosts, judged by the truth and by what is really stored.

use std::collections::{BTreeMap, BTreeSet};

use decant_core::{
    HostId, MaintenanceName, NodeName,
    maintenance::{HostPhase, HostStatus, Maintenance, Until},
    record::OrderKind,
};

use crate::{
    agenda::{Ms, ms},
    check::{Checker, Excuse, Verdict, require},
    decider::MOST_SKEW,
    world::World,
};

/// Each maintenance as it was last stored, and when it was deleted.
#[derive(Default)]
pub struct Rolls(BTreeMap<MaintenanceName, (Maintenance, Option<Ms>)>);

fn host_id(it: &Maintenance, host: &HostStatus) -> HostId {
    HostId {
        infra: it.spec.infra.clone().unwrap_or_default(),
        name: host.name.clone(),
    }
}

impl Rolls {
    fn hosts(&self) -> impl Iterator<Item = (&Maintenance, &HostStatus, Option<Ms>)> {
        self.0
            .values()
            .flat_map(|(it, deleted)| it.status.hosts.iter().map(move |host| (it, host, *deleted)))
    }

    /// A maintenance that is stored would restart the node's VM.
    pub fn lists(&self, world: &World, guest: usize, node: &NodeName) -> bool {
        let vm = world
            .vm_of(guest, node)
            .map(|vm| world.vms[vm].id.to_string());
        let mut notices = self
            .hosts()
            .filter(|(.., deleted)| deleted.is_none())
            .flat_map(|(_, host, _)| &host.notice);
        notices.any(|it| {
            world.has_false_nodes(guest) || it.vms.iter().any(|it| Some(it) == vm.as_ref())
        })
    }

    /// An operator has at some time declared an emergency for the host.
    pub fn had_emergency(&self, id: &HostId) -> bool {
        self.hosts().any(|(it, host, _)| {
            it.spec.within.is_some() && host_id(it, host) == *id && host.started_at.is_some()
        })
    }
}

impl Checker {
    pub fn maintenance_deleted(&mut self, name: &MaintenanceName, now: Ms) {
        self.rolls
            .0
            .entry(name.clone())
            .and_modify(|(_, deleted)| *deleted = Some(now));
    }

    pub fn storing_maintenance(&mut self, new: &Maintenance, now: Ms) {
        let old = self.rolls.0.insert(new.name.clone(), (new.clone(), None));
        let before = |host: &HostStatus| Some(old.as_ref()?.0.status.host(&host.name)?.phase);
        let mut changed = new
            .status
            .hosts
            .iter()
            .filter(|it| before(it) != Some(it.phase));
        let verdict =
            changed.try_for_each(|host| self.check_host_step(new, host, before(host), now));
        self.note(verdict);
    }

    fn check_host_step(
        &self,
        it: &Maintenance,
        host: &HostStatus,
        before: Option<HostPhase>,
        now: Ms,
    ) -> Verdict {
        let (id, spec) = (host_id(it, host), &it.spec);
        require!(Roll, before != Some(HostPhase::Done), "{id} is begun again");
        let Some(facts) = self.facts.hosts.get(&id) else {
            return Ok(());
        };
        if host.phase == HostPhase::Done
            && host
                .released
                .iter()
                .all(|it| it.action != OrderKind::Cancel)
        {
            let rebooted = facts.boots.to_string() != host.boot_id;
            let worked = host.released.is_some() || (spec.until == Until::Reboot && rebooted);
            require!(Roll, worked, "{id} is called done without its reboot");
            require!(
                Roll,
                !facts.down.has_held_since(now - self.view_delay()),
                "{id} is called done, and is down"
            );
        }
        if !host.phase.is_under_way() || before.is_some_and(HostPhase::is_under_way) {
            return Ok(());
        }
        require!(Roll, !spec.paused, "{id} is begun during a pause");
        require!(
            Roll,
            spec.not_before
                .is_none_or(|time| ms(time) <= now + MOST_SKEW),
            "{id} is begun too early"
        );
        let known = now - self.view_delay();
        // A start that was decided later may have been stored sooner, and was judged then.
        let ours = self.rolls.hosts().filter(|(_, other, deleted)| {
            other.phase.is_under_way() && deleted.is_none() && other.started_at <= host.started_at
        });
        let others = self
            .facts
            .hosts
            .iter()
            .filter(|(_, it)| it.unavailable.has_held_since(known));
        let others =
            others.filter(|(id, facts)| facts.has_had_vms || it.status.host(&id.name).is_some());
        let out: BTreeSet<_> = ours
            .map(|(it, host, _)| host_id(it, host))
            .chain(others.map(|(id, _)| id.clone()))
            .filter(|it| it.infra == id.infra)
            .collect();
        let places = spec.places(it.status.hosts.len()).unwrap_or(0);
        // An emergency may join a drain whose start is still on its way into the store.
        let shared = self
            .rolls
            .hosts()
            .filter(|(it, host, _)| {
                host_id(it, host) == id && (host.started_at.is_some() || spec.within.is_some())
            })
            .count()
            > 1;
        require!(
            Roll,
            out.len() <= places
                || facts.unavailable.has_held_after(known)
                || shared
                || self.excuse_lease(),
            "{id} is begun, which makes {} hosts out of service where {places} may be",
            out.len()
        );
        let frozen = facts.frozen.has_held_since(known)
            && facts.frozen_until > now + MOST_SKEW
            && spec.within.is_none();
        require!(
            Roll,
            !frozen
                || self
                    .excuses
                    .allow(Excuse::PolicyChanged, self.facts.policies_changed()),
            "{id} is cordoned to wait for a freeze"
        );
        Ok(())
    }

    pub fn writing_host(&mut self, world: &World, host: usize, cordoned: bool, now: Ms) {
        let (it, known) = (&world.hosts[host], now - self.view_delay());
        let id = &it.id;
        let check = || {
            let ours = it.mark.iter().any(|it| it.cordoned);
            require!(
                Undo,
                cordoned || !it.cordoned || ours,
                "someone else's cordon of {id} is lifted"
            );
            let mut claims = self
                .rolls
                .hosts()
                .filter(|(it, host, _)| host_id(it, host) == *id);
            let begun = claims.any(|(_, host, deleted)| {
                host.started_at.is_some() && deleted.is_none_or(|at| at > known)
            });
            require!(
                Roll,
                !cordoned || it.cordoned || begun,
                "{id} is cordoned, and no stored maintenance asks for that"
            );
            Ok(())
        };
        self.note(check());
    }

    /// Faults have stopped and nothing is due.
    pub fn hosts_at_rest(&mut self, world: &World) {
        let verdict = world.hosts.iter().enumerate().try_for_each(|(index, it)| {
            let claims = self
                .rolls
                .hosts()
                .filter(|(of, host, deleted)| host_id(of, host) == it.id && deleted.is_none());
            let claims: Vec<_> = claims
                .filter(|(_, host, _)| host.phase != HostPhase::Done)
                .collect();
            require!(
                Roll,
                it.mark.is_none() || !claims.is_empty(),
                "{} is left with our mark",
                it.id
            );
            claims.iter().try_for_each(|(_, host, _)| {
                let occupied = world.vms_on(index).next().is_some();
                require!(
                    Roll,
                    host.phase != HostPhase::Empty || !occupied,
                    "{} is called empty, and is not",
                    it.id
                );
                let waits_for_others = [
                    "Paused",
                    "MaxParallel",
                    "OtherMaintenance",
                    "AwaitingRelease",
                    "VmsLeft",
                    "AwaitingGuest",
                    "Budget",
                    "Quorum",
                    "Held",
                    "Competing",
                    "AwaitingDoneHosts",
                    "VmStopping",
                ];
                require!(
                    Roll,
                    host.alert || waits_for_others.contains(&host.reason.as_str()),
                    "{} rests in {}/{} with no alert",
                    it.id,
                    host.phase,
                    host.reason
                );
                Ok(())
            })
        });
        self.note(verdict);
    }
}
