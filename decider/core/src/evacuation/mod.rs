//! The life of one evacuation: from its record and the present view to its next record and its commands.
//!
//! A step works on the typed state of `state.rs`, and sees only its [`Context`]. Each stage has a file
//! in `phases`. What can hold a VM back is listed in `gates`.

pub(crate) mod budget;
pub(crate) mod context;
pub(crate) mod desired;
mod emergency;
mod etcd;
mod gates;
pub(crate) mod orders;
pub(crate) mod outlook;
mod phases;
pub mod record;
mod state;
mod stored;
mod successor;
mod wait;
mod window;

use decant_guards::fault;

use self::{
    budget::Holder,
    context::Context,
    desired::Desired,
    phases::Next,
    record::{InheritedCordon, Phase, Record, Status},
    state::{Facts, Stage},
    wait::Wait,
};
use crate::{
    NodeName,
    clock::after,
    command::NodeIntent,
    machine::{Machine, MachineCommand},
    model::fleet::Fleet,
};

/// One version of a record, read.
#[derive(Clone, Debug)]
pub(crate) struct Evacuation {
    pub record: Record,
    facts: Facts,
    stage: Stage,
}

impl From<Record> for Evacuation {
    fn from(record: Record) -> Self {
        let (facts, stage) = stored::read(&record.status);
        Self {
            record,
            facts,
            stage,
        }
    }
}

/// Several times the longest way through the stages.
const MOST_STAGES: usize = 64;

/// Two stages hand the evacuation back and forth, which is a fault in their rules.
pub(crate) struct Circling;

/// Decides on an evacuation. A stage that it enters runs at once, until one says what it waits for.
pub(crate) fn step(status: &mut Status, cx: &Context, has_turn: bool) -> Result<(), Circling> {
    let now = cx.now();
    let say = |status: &mut Status, wait: Wait, may_alert: bool| {
        let shown = wait.show();
        status.say(shown.reason, shown.message, shown.alert && may_alert, now);
    };
    // Invariant 11: nothing is decided on a partial view.
    if !cx.infra.synced && !fault!("decide-on-partial-view") {
        if !status.phase.is_final() && cx.clock.passed(after(cx.infra.since, cx.agent_grace)) {
            say(status, Wait::InfraAway(cx.vm_id.infra.clone()), true);
        }
        return Ok(());
    }
    if !cx.machine_is_in_view {
        return Ok(());
    }
    if !status.phase.is_final() {
        status.note_policies(&cx.rules.policies);
    }
    let (mut facts, mut stage) = stored::read(status);
    phases::note_adoption(&mut facts, cx);
    if !status.phase.is_final() && cx.host_cordoned == Some(true) {
        facts.host_cordoned = true;
        facts.host_unschedulable |= !cx.host_by_taint;
    }
    for _ in 0..MOST_STAGES {
        emergency::shorten(&mut stage, &mut facts, cx);
        let next = phases::step(&mut stage, &mut facts, cx, has_turn);
        stored::write(&facts, &stage, status);
        match next {
            Next::Rest => return Ok(()),
            Next::Stay(wait) => {
                say(status, wait, true);
                return Ok(());
            }
            Next::Become(next) => stage = next,
            Next::Enter(next, wait) => {
                stage = next;
                facts.window_extended = false;
                stored::write(&facts, &stage, status);
                status.phase_since = now;
                say(status, wait, false);
            }
            Next::End(ended, reason, message) => {
                stage = Stage::Ended(ended);
                stored::write(&facts, &stage, status);
                status.phase_since = now;
                status.finished_at = Some(now);
                status.say(reason, message, false, now);
            }
        }
    }
    Err(Circling)
}

impl Evacuation {
    pub fn desired(&self, cx: &Context) -> Desired {
        if self.record.is_newer() {
            return Desired::default();
        }
        let facts = &self.facts;
        let mut desired = phases::desired(&self.stage, facts, cx);
        if let (Some(notice), Some(summons)) = (&mut desired.notice, &cx.summons) {
            let kind = summons.emergency.map_or("maintenance", |_| "an emergency");
            *notice = format!("{notice} The cause is {kind}: {}", summons.reason);
        }
        let post_copy = cx
            .vm
            .and_then(|vm| vm.vmi.as_ref())
            .is_some_and(|vmi| vmi.post_copy);
        if post_copy || !cx.machine_is_in_view {
            desired.vm = None;
        }
        if facts.inherited.cordon == Some(InheritedCordon::Adopting) {
            desired.node = desired::cordon(facts, cx).map(NodeIntent::Adopt);
        }
        let detached = facts.detached.as_ref().filter(|_| self.takes_node_down());
        desired.detached = detached.is_some();
        desired.machine = cx.machine().and_then(|machine| {
            let is_out = machine.deleting || machine.detachment.is_some_and(|it| it.complete);
            // A new leader commands what is stored before the gates have seen that the pool is paused.
            let may_detach = !is_out && !machine.paused;
            if let Some(it) = detached.filter(|it| it.machine_uid == machine.uid && may_detach) {
                return Some(MachineCommand::Detach {
                    uid: machine.uid.clone(),
                    newer_than: it.newer_than,
                });
            }
            let exposed = machine.remediation.is_possible() && !machine.deleting;
            if desired.skips_remediation
                && exposed
                && !self.deletes_machine()
                && !fault!("remediation-stays-on")
            {
                return Some(MachineCommand::SkipRemediation);
            }
            if machine.deleting
                && !machine.skips_drain
                && self.hurries(machine, cx)
                && !fault!("cluster-api-drains-again")
            {
                return Some(MachineCommand::Delete {
                    uid: machine.uid.clone(),
                });
            }
            let inherited = facts.inherited.taken_over && machine.eviction.is_some();
            desired
                .machine
                .take()
                .or(inherited.then_some(MachineCommand::ClearEviction))
        });
        desired
    }

    fn deletes_machine(&self) -> bool {
        let stays = matches!(&self.stage, Stage::Deleting(it) if it.calling_off || it.is_held());
        self.stage.takedown().is_some_and(|it| it.replacing) && !stays
    }

    /// Cluster API drains a deleted Machine again, without a limit. That is skipped where the delete
    /// is ours, or an operator has forced the VM off its host.
    fn hurries(&self, machine: &Machine, cx: &Context) -> bool {
        let ours = self.stage.takedown().is_some_and(|it| {
            it.replacing
                && it
                    .machine
                    .as_ref()
                    .is_some_and(|it| it.machine_uid == machine.uid)
        });
        ours || (self.facts.orders.forced
            && self.record.is_active()
            && cx.running().is_some()
            && cx.observed().is_none())
    }

    pub fn node(&self) -> Option<&NodeName> {
        self.facts.node.as_ref().map(|node| &node.name)
    }

    /// It would take a migration slot if it were given one.
    pub fn is_queued(&self) -> bool {
        let ready = matches!(&self.stage, Stage::Queued(it) if it.retry_at.is_none() && it.deadline.is_some());
        ready && !self.record.is_newer()
    }

    /// It counts against KubeVirt's limits on migrations.
    pub fn is_migration(&self) -> bool {
        matches!(
            self.stage,
            Stage::Submitted(_) | Stage::Migrating(_) | Stage::Drained(_)
        )
    }

    pub fn may_migrate(&self) -> bool {
        self.record.is_active() && self.facts.fallback.is_none()
    }

    pub fn owns_migration(&self, name: &str) -> bool {
        self.facts.migration.as_deref() == Some(name)
    }

    pub fn gave_up_on_migration(&self, name: &str) -> bool {
        let follows = match &self.stage {
            Stage::Queued(_) | Stage::Submitted(_) | Stage::Migrating(_) | Stage::Drained(_) => {
                true
            }
            Stage::Ended(ended) => ended.phase == Phase::Migrated,
            Stage::Undecided
            | Stage::Waiting(_)
            | Stage::Surging(_)
            | Stage::Draining(_)
            | Stage::Deleting(_)
            | Stage::Returning(_) => false,
        };
        !follows && self.facts.followed.as_deref() == Some(name)
    }

    pub fn is_returning(&self) -> bool {
        matches!(self.stage, Stage::Returning(_))
    }

    /// It has cordoned its node or may have, whether or not an operator has released its slot.
    pub fn takes_node_down(&self) -> bool {
        self.record.status.phase.holds_slot()
    }

    pub fn holds_slot(&self) -> bool {
        self.takes_node_down() && self.facts.orders.release.is_none()
    }

    /// The evacuation as its guest's budget counts it.
    pub fn holder(&self, fleet: &Fleet) -> Holder {
        let Record { id, spec, .. } = &self.record;
        let vm = fleet.vm(&spec.vm());
        let returning = match &self.stage {
            Stage::Returning(returning) => Some(returning),
            _ => None,
        };
        let stuck = self.facts.pinned
            && returning.is_none_or(|it| it.back_at.is_none())
            && !vm.is_some_and(|vm| vm.runs_another_than(&spec.vmi.uid))
            && fleet.is_cordoned(&spec.host()) == Some(true);
        let nodes = fleet.synced_guest(&spec.guest).map(|guest| &guest.nodes);
        let node = nodes
            .zip(self.node())
            .and_then(|(nodes, name)| nodes.get(name));
        let is_missing = fleet
            .synced_guest(&spec.guest)
            .is_some_and(|guest| guest.node_of(&spec.vm()).is_none());
        let has_failed = node.is_some_and(|node| !node.ready);
        Holder {
            id: id.clone(),
            vm: spec.vm(),
            node: self.node().cloned(),
            control_plane: self
                .facts
                .node
                .as_ref()
                .is_some_and(|node| node.control_plane)
                || self.stage.takedown().is_some_and(|it| it.control_plane)
                || vm.is_some_and(|vm| vm.control_plane)
                || spec
                    .machine()
                    .and_then(|id| fleet.machine(&id))
                    .is_some_and(|it| it.control_plane),
            taken_down: has_failed
                || match &self.stage {
                    Stage::Deleting(it) => !it.is_held(),
                    _ => returning.is_some() || self.record.is_newer(),
                },
            down_anyway: node.map_or(is_missing, |node| node.cordoned && node.cordon.is_none()),
            surging: matches!(self.stage, Stage::Surging(_)),
            catching_up: returning.is_some_and(|it| it.catching_up),
            pinned_to: stuck.then(|| spec.host()),
        }
    }
}
