//! Queued: in line for one of KubeVirt's migration slots.

use super::{Next, submitted, undecided, waiting};
use crate::{
    clock::after,
    evacuation::{
        context::{Context, Running},
        record::FallbackCause,
        state::{Facts, Queued, Stage},
        wait::Wait,
    },
};

pub(super) fn enter(cx: &Context) -> Next {
    let deadline = Some(cx.deadline(cx.rules.stall));
    Next::Enter(Stage::Queued(Queued { deadline }), Wait::MigrationSlot)
}

pub(super) fn unless_migratable(facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
    let message = format!(
        "the VMI cannot migrate: {}",
        it.vmi.not_migratable.as_ref()?
    );
    (!it.vmi.migrating)
        .then(|| waiting::fall_back(facts, cx, FallbackCause::NotMigratable, message))
}

impl Queued {
    pub(super) fn step(
        &mut self,
        facts: &mut Facts,
        cx: &Context,
        it: Running,
        has_turn: bool,
    ) -> Next {
        if let Some(next) = undecided::if_observed(cx).or_else(|| unless_migratable(facts, cx, it))
        {
            return next;
        }
        if let Some(order) = cx.pause {
            self.deadline = None;
            return Next::Stay(Wait::Paused(order.clone()));
        }
        // A migration that is under way has its slot, or its place in KubeVirt's own line.
        if has_turn || it.vm.has_unfinished_migration() || self.line_has_stalled(cx) {
            return submitted::enter(facts, cx, it, None);
        }
        Next::Stay(Wait::MigrationSlot)
    }

    fn line_has_stalled(&mut self, cx: &Context) -> bool {
        let deadline = self.deadline.get_or_insert(cx.deadline(cx.rules.stall));
        if cx.clock.passed(*deadline)
            && let Some(moved) = cx.peers.line_moved_at(&cx.spec.host())
        {
            *deadline = after(moved, cx.rules.stall);
        }
        cx.clock.passed(*deadline)
    }
}
