//! What a drain of one host would do to each VM on it. The roll and `plan --all` share this.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::Notice;
use crate::{
    Core, GuestId, HostId, VmId,
    clock::{Clock, after},
    evacuation::outlook::{Gate, GateKind, Outlook},
    plan::PlannedAction,
    record::Reason,
    view::{Survey, Unhandled, Vm},
};

/// About how long a node is out of service for a restart, its drain included.
pub(crate) const USUAL_RESTART: SignedDuration = SignedDuration::from_mins(5);
/// From a host's start until its first node is cordoned.
const LEAD: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Assessment {
    pub host: HostId,
    pub vms: Vec<Prospect>,
    pub restarts: BTreeMap<GuestId, Restarts>,
    /// When the tenants' times allow all its restarts, if that is not now.
    pub earliest_start: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Prospect {
    pub vm: VmId,
    pub guest: Option<GuestId>,
    pub memory_bytes: u64,
    pub outlook: Outlook,
}

/// The restarts of one guest's nodes that a host needs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Restarts {
    pub count: usize,
    pub members: usize,
    /// The guest's budget.
    pub limit: usize,
}

impl Restarts {
    /// Members go one at a time, and the rest a budget at a time.
    pub fn rounds(self) -> usize {
        self.count.div_ceil(self.limit.max(1)).max(self.members)
    }
}

impl Prospect {
    pub fn blocker(&self) -> Option<&Gate> {
        self.outlook.gates.iter().find(|it| it.blocks())
    }

    pub fn action(&self) -> PlannedAction {
        self.blocker()
            .map_or(self.outlook.action, |_| PlannedAction::Blocked)
    }

    pub fn restarts(&self) -> bool {
        self.guest.is_some() && self.outlook.action != PlannedAction::Migrate
    }
}

impl Assessment {
    pub fn of(
        core: &Core,
        host: HostId,
        survey: Option<&Survey>,
        notice: Option<&Notice>,
        now: Timestamp,
    ) -> Self {
        let clock = &Clock::new(now);
        let vms = core.fleet.running_on(&host).map(|(id, vm)| {
            let preflight = survey.and_then(|it| it.preflights.get(id));
            let outlook = core.prospect(id, vm, preflight, notice, clock);
            Prospect {
                vm: id.clone(),
                guest: vm.guest.clone(),
                memory_bytes: vm.vmi.as_ref().map_or(0, |vmi| vmi.memory_bytes),
                outlook: outlook.unwrap_or_else(|| not_ours(vm, preflight)),
            }
        });
        let mut it = Self {
            vms: vms.collect(),
            host,
            restarts: BTreeMap::new(),
            earliest_start: None,
        };
        it.count_restarts();
        it.earliest_start = it.find_start(core, now, now);
        it.earliest_start.take_if(|start| *start <= now);
        it
    }

    /// A pinned VM keeps its slot until the host is uncordoned, so too many of them never all go.
    fn count_restarts(&mut self) {
        let mut pinned = BTreeMap::<GuestId, Restarts>::new();
        self.vms.sort_by_key(|it| it.outlook.pinned);
        for it in self.vms.iter_mut().filter(|it| it.restarts()) {
            let guest = it.guest.clone().unwrap_or_default();
            let add = |restarts: &mut Restarts| {
                restarts.count += 1;
                restarts.members += usize::from(it.outlook.is_member);
                restarts.limit = it.outlook.budget;
                *restarts
            };
            add(self.restarts.entry(guest.clone()).or_default());
            if it.outlook.pinned && add(pinned.entry(guest).or_default()).rounds() > 1 {
                let message =
                    "more of its guest's VMs are pinned to this host than may be down at once";
                it.outlook
                    .gates
                    .push(Gate::blocking(Reason::Deadlock, message.to_owned()));
            }
        }
    }

    /// The first time from `from` on at which each guest's last restart, too, can begin without a
    /// wait for its calendar. A schedule that is too short for that is taken from its start.
    pub fn find_start(&self, core: &Core, from: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let restarted = self
            .vms
            .iter()
            .filter(|it| it.restarts() && it.outlook.may_tell && !it.outlook.waived);
        let mut start = restarted
            .clone()
            .filter_map(|it| it.outlook.earliest_start)
            .fold(from.max(now), Timestamp::max);
        let guests: BTreeMap<_, _> = restarted
            .filter_map(|it| self.restarts.get_key_value(it.guest.as_ref()?))
            .collect();
        // Guests' schedules may never overlap. The host then waits cordoned for the later one.
        let first_choice = start;
        for _ in 0..32 {
            let latest = guests.iter().map(|(guest, restarts)| {
                let rules = core.rules(guest);
                let needed =
                    LEAD + USUAL_RESTART * i32::try_from(restarts.rounds() - 1).unwrap_or(0).min(3);
                let lasts = |time| rules.earliest(after(time, needed)) == after(time, needed);
                let open = rules.earliest(start);
                let next = rules.earliest(after(open, needed));
                if lasts(open) || !lasts(next) {
                    open
                } else {
                    next
                }
            });
            match latest.max() {
                Some(latest) if latest > start => start = latest,
                _ => return Some(start),
            }
        }
        guests
            .keys()
            .map(|guest| core.rules(guest).earliest(first_choice))
            .min()
    }

    /// The gates of the VMs that would be restarted, and whatever blocks any other.
    pub fn gates(&self) -> impl Iterator<Item = (&VmId, &Gate)> + Clone {
        self.vms
            .iter()
            .flat_map(|it| it.outlook.gates.iter().map(|gate| (&it.vm, gate)))
    }

    /// When a gate opens by itself. Other times would be counted from a start that has not come.
    pub fn next_change(&self) -> Option<Timestamp> {
        let told = self
            .vms
            .iter()
            .filter(|it| it.outlook.may_tell)
            .flat_map(|it| &it.outlook.gates);
        let fixed = told.filter(|it| {
            it.kind == GateKind::Timed || it.reason == Reason::AwaitingGuest.to_string()
        });
        fixed
            .filter_map(|it| it.until)
            .chain(self.earliest_start)
            .min()
    }

    /// Its drain would stand still for a while, at a gate that a timer opens.
    pub fn would_stall(&self) -> bool {
        self.gates().any(|(_, gate)| gate.kind == GateKind::Stall)
    }
}

/// KubeVirt migrates or stops it.
fn not_ours(vm: &Vm, preflight: Option<&crate::view::Preflight>) -> Outlook {
    let unhandled =
        Unhandled::of(vm).map(|it| Gate::blocking("Unhandled", it.message().to_owned()));
    let lack = preflight
        .filter(|it| it.pinned.is_none())
        .and_then(|it| it.room.lack());
    let no_room = lack.map(|lack| Gate::blocking(Reason::NoRoom, lack.clone()));
    Outlook {
        gates: unhandled.into_iter().chain(no_room).collect(),
        ..Outlook::default()
    }
}
