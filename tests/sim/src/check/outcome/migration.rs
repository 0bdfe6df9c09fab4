//! No VM is stopped that could have migrated (invariant 1).

use decant_core::{VmiUid, record::FallbackCause};

use super::Deed;
use crate::{
    agenda::{Ms, SECOND},
    check::{Excuse, Verdict, require},
    world::{Naming, Stage, VmimId, World},
};

/// Of a window, this much may go on storing it, on dialling, and on clocks that differ.
pub const SLACK: Ms = 10 * SECOND;

/// The migrations of one VMI from one host, whoever asked for them.
#[derive(Default)]
pub struct Tries {
    of: Option<(VmiUid, usize)>,
    tries: Vec<Try>,
    since: Ms,
    observed_at: Ms,
    /// KubeVirt has refused one for good, or a person has deleted one.
    pub given_up: bool,
    /// It had a hotplugged volume or busy memory, which a drain takes away.
    hindered: bool,
}

struct Try {
    id: VmimId,
    stage: Stage,
    /// It is Pending only because KubeVirt's slots are full.
    in_line: bool,
    /// For how long it did not start, other than by standing in line.
    waited: Ms,
    stood_in_line: Ms,
    ran: Ms,
    /// It failed of itself.
    failed: bool,
    lacked_room: bool,
    /// It was made when the node had no pods.
    after_drain: bool,
    /// It was made under a cordon, even one that the tenant had just lifted, or with no Node that could be found to cordon.
    cordoned: bool,
    /// It had not ended when the node's last pod left.
    outlasted_drain: bool,
}

impl Tries {
    pub fn observe(&mut self, world: &World, index: usize, now: Ms) {
        let vm = &world.vms[index];
        let Some((vmi, host)) = vm.live().zip(vm.host()) else {
            return;
        };
        if self
            .of
            .as_ref()
            .is_none_or(|of| (&of.0, of.1) != (&vmi.uid, host))
        {
            *self = Self {
                of: Some((vmi.uid.clone(), host)),
                since: now,
                hindered: vm.hotplug || vm.busy,
                ..Self::default()
            };
        }
        let elapsed = now - std::mem::replace(&mut self.observed_at, now);
        for it in &mut self.tries {
            match it.stage {
                Stage::Pending if it.in_line => it.stood_in_line += elapsed,
                Stage::Pending | Stage::Scheduling => it.waited += elapsed,
                Stage::Running => it.ran += elapsed,
                Stage::Moved | Stage::Succeeded | Stage::Failed => {}
            }
        }
        let drained = world.node_of(index).is_some_and(|node| !node.has_pods);
        let cordoned = world
            .node_of(index)
            .is_none_or(|node| node.shown.cordoned || node.shown.cordon.is_some())
            || matches!(vm.naming, Naming::Nothing | Naming::Twice)
            || world.guests[vm.guest].forged;
        for vmim in &vm.vmims {
            let known = self.tries.iter().position(|it| vmim.is(&it.id));
            let position = match known {
                Some(position) => position,
                None if vmim.is_finished() => continue,
                None => {
                    self.tries.push(Try::new(vmim.id(), drained, cordoned));
                    self.tries.len() - 1
                }
            };
            let it = &mut self.tries[position];
            it.stage = vmim.stage;
            it.outlasted_drain |= drained && !vmim.is_finished();
            it.in_line =
                vmim.stage == Stage::Pending && !vmim.held_up && world.slots_are_full(host);
            it.failed = vmim.stage == Stage::Failed && !vmim.withdrawn;
            if vmim.holds_slot() {
                it.lacked_room = vmim.is_unschedulable();
            }
        }
    }
}

impl Try {
    fn new(id: VmimId, after_drain: bool, cordoned: bool) -> Self {
        Self {
            id,
            stage: Stage::Pending,
            in_line: false,
            waited: 0,
            stood_in_line: 0,
            ran: 0,
            failed: false,
            lacked_room: false,
            after_drain,
            cordoned,
            outlasted_drain: false,
        }
    }
}

impl Deed<'_> {
    /// There is one try after the drain. Where room is unchecked, nothing says that it has come since.
    fn last_try_lacked_room(&self) -> bool {
        let mut versions = self.checker.versions(self.evacuation);
        let last = self.checker.facts.vms[self.vm].tries.tries.last();
        !self.world.infras[self.world.vms[self.vm].infra].checks_room
            && last.is_some_and(|it| it.lacked_room)
            && versions.any(|it| it.status.last_migration.is_some())
    }

    pub(super) fn check_migration(&self) -> Verdict {
        let (vm, facts) = (&self.world.vms[self.vm], &self.checker.facts.vms[self.vm]);
        let (id, terms) = (&vm.id, &self.checker.facts.guests[vm.guest].terms);
        let tries = &facts.tries;
        let could_since =
            |time| facts.migratable.has_held_since(time) && facts.room.has_held_since(time);
        if !could_since(self.known) || tries.given_up {
            return Ok(());
        }
        let windows = terms
            .policies
            .iter()
            .map(|it| it.migration.unwrap_or(vm.migration_timeout));
        let window = windows.min().unwrap_or(0);
        // What failed for lack of room says nothing, now that there is room.
        let telling = tries.tries.iter().filter(|it| !it.lacked_room);
        // One that fails after its window has run out was given up on before.
        let timed_out = self
            .checker
            .versions(self.evacuation)
            .flat_map(|it| &it.status.fallback)
            .any(|it| {
                matches!(
                    it.cause,
                    FallbackCause::SubmissionTimeout | FallbackCause::MigrationTimeout
                )
            });
        let had_its_window = |it: &Try| {
            (timed_out || !it.failed)
                && (it.ran >= window - SLACK || it.waited >= terms.submission - SLACK)
        };
        // One that had not begun when the room went was withdrawn for that.
        let begun = telling
            .clone()
            .filter(|it| it.ran > 0 || it.failed || !facts.has_lacked_room);
        let last_try = |it: &Try| {
            it.failed
                && ((it.after_drain && tries.hindered)
                    || (it.cordoned && begun.clone().count() == 1))
        };
        let tried = telling.clone().any(|it| had_its_window(it) || last_try(it))
            || telling.clone().filter(|it| it.failed).count() >= terms.attempts
            || self.last_try_lacked_room();
        let stalled = self.has_stalled()
            && telling
                .clone()
                .any(|it| it.stood_in_line + it.waited >= terms.submission - SLACK);
        let taken_over = self
            .checker
            .versions(self.evacuation)
            .any(|it| it.status.taken_over);
        let excused = || {
            self.excuse(Excuse::TakenOver, taken_over)
                || self.excuse(
                    Excuse::SuccessorServes,
                    self.has_successor()
                        && !could_since(self.slot_taken_at() - self.checker.view_delay()),
                )
                || self.window_may_be_short()
                || self.excuse(
                    Excuse::DeleteDecided,
                    !could_since(self.delete_decided_at() - self.checker.view_delay())
                        || tries.since > self.known,
                )
        };
        require!(
            CouldMigrate,
            tried || excused() || self.excuse(Excuse::LineStalled, stalled),
            "{id} is stopped, and none of its {} migrations had a fair try",
            tries.tries.len()
        );
        let drained = facts.emptied.has_held_since(self.known);
        let unhindered = telling.clone().any(|it| it.after_drain);
        require!(
            CouldMigrate,
            !(tries.hindered && drained)
                || self.has_successor()
                || unhindered
                || excused()
                || telling.clone().any(|it| it.ran < window - SLACK)
                || self.excuse(
                    Excuse::AbortOutlastsDrain,
                    telling.clone().any(|it| it.outlasted_drain)
                ),
            "{id} is stopped without a try after its drain"
        );
        Ok(())
    }
}
