//! A forecast of a maintenance of every host, made with the roll's own assessment and order.
//!
//! It goes in whole rounds, while the roll starts a host as soon as a place is free. Whether VMs fit
//! on hosts that are done is estimated from memory, while the roll asks the infra actuator.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::pace::Pace;
use crate::{
    Core, GuestId, HostId, HostName, InfraName, VmId,
    clock::after,
    evacuation::outlook::Gate,
    maintenance::{Spec, assess::Assessment, order},
    plan::PlannedAction,
    policy::OnDrainTimeout,
    view::{MigrationLimits, Survey},
};

#[derive(Debug, Default)]
pub struct RollPlan {
    pub places: usize,
    pub rounds: Vec<Round>,
    /// The hosts that would never start.
    pub blocked: Vec<HostName>,
    pub guests: BTreeMap<GuestId, GuestPlan>,
    /// The gates at which VMs would stand.
    pub gates: Vec<(HostName, VmId, Gate)>,
    pub warnings: Vec<String>,
    /// Of the hosts that can start.
    pub expected: SignedDuration,
    /// `None` if there is no limit.
    pub longest: Option<SignedDuration>,
    pub pace: Pace,
}

#[derive(Debug)]
pub struct Round {
    pub hosts: Vec<HostName>,
    pub start: Timestamp,
    pub migrations: usize,
    pub restarts: usize,
    /// Its VMs go to hosts that still await their turn.
    pub moves_twice: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GuestPlan {
    pub migrate: usize,
    pub restart: usize,
    pub replace: usize,
    pub blocked: usize,
}

impl Core {
    /// The hosts of an infra cluster that are for VMs.
    pub fn vm_hosts(&self, infra: &InfraName) -> Result<BTreeSet<HostId>, String> {
        let hosts = self.fleet.hosts_in_view(infra)?.iter().map(|(name, host)| {
            (
                HostId {
                    infra: infra.clone(),
                    name: name.clone(),
                },
                host,
            )
        });
        let for_vms =
            hosts.filter(|(id, host)| host.runs_vms().is_some() || self.fleet.vms_by_host.has(id));
        Ok(for_vms.map(|(id, _)| id).collect())
    }

    /// Why a maintenance with this spec would find no hosts.
    pub fn check_hosts(&self, spec: &Spec) -> Result<(), String> {
        let infra = spec.infra.as_ref().unwrap_or(&self.settings.home_infra);
        spec.select(self.fleet.hosts_in_view(infra)?).map(drop)
    }

    /// `surveys` has each host, with the infra actuator's answer. Of `spec` only `maxParallel` is read.
    pub fn plan_roll(
        &self,
        spec: &Spec,
        surveys: &BTreeMap<HostId, Result<Survey, String>>,
        now: Timestamp,
    ) -> Result<RollPlan, String> {
        let mut plan = RollPlan {
            places: spec.places(surveys.len())?,
            pace: self.pace(),
            ..RollPlan::default()
        };
        let hosts = surveys
            .iter()
            .map(|(id, survey)| Assessment::of(self, id.clone(), survey.as_ref().ok(), None, now));
        let hosts: Vec<_> = hosts.collect();
        hosts.iter().for_each(|it| plan.count(it));
        plan.warnings = self.roll_warnings(&plan, surveys);

        let is_down = |it: &Assessment| self.fleet.host(&it.host).is_none_or(|it| it.down);
        let is_cordoned = |it: &Assessment| self.fleet.is_cordoned(&it.host) == Some(true);
        let (mut blocked, mut pending): (Vec<_>, Vec<_>) = hosts
            .iter()
            .partition(|it| is_down(it) || it.gates().any(|(_, gate)| gate.blocks()));
        // A host that is out of service stays so, and takes a place all through the roll.
        let out = hosts
            .iter()
            .filter(|it| is_down(it) || is_cordoned(it))
            .count();
        if out >= plan.places {
            plan.warnings.push(format!(
                "hosts that are down or cordoned take all of maxParallel: {out}"
            ));
            blocked.extend(pending.extract_if(.., |it| !is_cordoned(it)));
        }
        plan.blocked = blocked.iter().map(|it| it.host.name.clone()).collect();
        pending.sort_by_cached_key(|it| order::cost(it));

        let limits = surveys
            .keys()
            .next()
            .and_then(|it| self.fleet.infras.get(&it.infra));
        let limits = limits.map(|it| it.limits).unwrap_or_default();
        let (mut time, mut latest, mut spare) = (now, Some(now), 0);
        while !pending.is_empty() {
            let (start, hosts, moves_twice) = self.next_round(
                &mut pending,
                plan.places.saturating_sub(out).max(1),
                &mut spare,
                time,
            );
            let vms = hosts.iter().flat_map(|it| &it.vms);
            let restarts = vms.clone().filter(|it| it.restarts()).count();
            time = after(start, plan.pace.round(&hosts, limits));
            latest =
                latest.and_then(|latest| self.slowest_round(&hosts, limits, latest.max(start)));
            plan.rounds.push(Round {
                hosts: hosts.iter().map(|it| it.host.name.clone()).collect(),
                migrations: vms.count() - restarts,
                start,
                restarts,
                moves_twice,
            });
        }
        plan.expected = time.duration_since(now);
        plan.longest = latest
            .filter(|_| blocked.is_empty())
            .map(|it| it.max(time).duration_since(now));
        Ok(plan)
    }

    /// Takes the next hosts out of `pending`. `spare` is the memory that is free on the hosts that are done.
    fn next_round<'a>(
        &self,
        pending: &mut Vec<&'a Assessment>,
        places: usize,
        spare: &mut u128,
        from: Timestamp,
    ) -> (Timestamp, Vec<&'a Assessment>, bool) {
        let start_of = |it: &Assessment| it.find_start(self, from, from).unwrap_or(from);
        let start = match pending.iter().any(|it| start_of(it) == from) {
            true => from,
            false => pending.iter().map(|it| start_of(it)).min().unwrap_or(from),
        };
        let (mut round, mut moves_twice) = (Vec::new(), false);
        while round.len() < places
            && let Some(next) = pending.iter().position(|it| {
                (round.is_empty() || order::need(it) <= *spare)
                    && order::rival(it, &round).is_none()
                    && start_of(it) <= start
            })
        {
            let need = order::need(pending[next]);
            moves_twice |= need > *spare;
            *spare = spare.saturating_sub(need);
            round.push(pending.remove(next));
        }
        let done = round
            .iter()
            .filter_map(|it| self.fleet.host(&it.host))
            .filter(|it| !it.cordoned);
        *spare += done.map(|it| u128::from(it.memory_bytes)).sum::<u128>();
        (start, round, moves_twice)
    }

    /// When a round ends if every migration fails and every window runs out.
    fn slowest_round(
        &self,
        hosts: &[&Assessment],
        limits: MigrationLimits,
        start: Timestamp,
    ) -> Option<Timestamp> {
        let mut tries = Vec::new();
        let mut guests = BTreeMap::<&GuestId, (usize, usize)>::new();
        for host in hosts {
            let mut on_host = SignedDuration::ZERO;
            for it in &host.vms {
                let rules = it
                    .guest
                    .as_ref()
                    .map(|it| self.rules(it))
                    .unwrap_or_default();
                let vm = self.fleet.vm(&it.vm)?;
                let attempt = rules.submission + rules.migration_window(vm.vmi.as_ref()?);
                if !it.restarts() {
                    on_host = on_host.saturating_add(
                        attempt.saturating_mul(rules.migration_attempts.cast_signed()),
                    );
                } else if rules.on_drain_timeout == OnDrainTimeout::Hold {
                    return None;
                }
                if let Some(guest) = &it.guest {
                    let (count, members) = guests.entry(guest).or_default();
                    *count += 1;
                    *members += usize::from(vm.control_plane);
                }
            }
            tries.push(on_host);
        }
        let migrated = after(start, Pace::through_slots(&tries, limits));
        let ends = guests.into_iter().map(|(guest, (count, members))| {
            let rules = self.rules(guest);
            // After the drain there is one more try at migrating, and the drain again.
            let restart = rules.drain * 2
                + rules.submission
                + rules.migration
                + rules.r#return
                + rules.settle;
            let rounds = count.div_ceil(self.budget_of(guest)).max(members);
            (0..rounds).fold(after(migrated, rules.notice), |time, _| {
                after(rules.earliest(time), restart)
            })
        });
        Some(after(
            ends.fold(migrated, Timestamp::max),
            self.settings.host_timeout,
        ))
    }

    fn roll_warnings(
        &self,
        plan: &RollPlan,
        surveys: &BTreeMap<HostId, Result<Survey, String>>,
    ) -> Vec<String> {
        let unchecked = surveys.values().filter_map(|it| it.as_ref().err());
        let unchecked = unchecked
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(|why| format!("room and disks were not checked: {why}"));
        let away = plan
            .guests
            .keys()
            .filter(|it| self.fleet.synced_guest(it).is_none());
        let away = away.map(|guest| {
            format!("the agent of {guest} is away, so its nodes would be restarted undrained")
        });
        let down = surveys
            .keys()
            .filter(|id| self.fleet.host(id).is_some_and(|it| it.down));
        unchecked
            .chain(away)
            .chain(down.map(|id| format!("{} is not Ready", id.name)))
            .collect()
    }
}

impl RollPlan {
    fn count(&mut self, host: &Assessment) {
        for it in &host.vms {
            let Some(guest) = &it.guest else { continue };
            let guest = self.guests.entry(guest.clone()).or_default();
            *match it.action() {
                PlannedAction::Migrate => &mut guest.migrate,
                PlannedAction::Restart => &mut guest.restart,
                PlannedAction::Replace => &mut guest.replace,
                PlannedAction::Blocked => &mut guest.blocked,
            } += 1;
        }
        let gates = host
            .gates()
            .map(|(vm, gate)| (host.host.name.clone(), vm.clone(), gate.clone()));
        self.gates.extend(gates);
    }
}
