//! Drained: the VM has one more try at migrating, which would spare its node the reboot.
//!
//! The drain has detached the hotplugged volumes that forbade a migration, and has stopped the pods
//! whose writes to memory kept one from converging.

use decant_guards::fault;

use super::{Next, draining, submitted, waiting};
use crate::{
    command::NodeIntent,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::FallbackCause,
        state::{Drained, Facts, Stage},
        wait::Wait,
    },
};

/// Whether that try is still to be had. A migration that failed has nothing to gain from a drain
/// that did not finish.
pub(super) fn is_worth_trying(facts: &Facts, drained: bool) -> bool {
    let may_work = match facts.fallback_cause() {
        Some(FallbackCause::NotMigratable) => true,
        Some(FallbackCause::MigrationTimeout | FallbackCause::MigrationFailed) => drained,
        _ => false,
    };
    may_work
        && facts.detached.is_none()
        && !facts.attempts.after_drain
        && !facts.orders.forced
        && !fault!("no-migration-after-drain")
}

pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running, drained: bool) -> Option<Next> {
    if !is_worth_trying(facts, drained) || !waiting::could_migrate(facts, cx, it) {
        return None;
    }
    facts.attempts.after_drain = true;
    facts.attempts.ended += 1;
    facts.followed = None;
    let (stage, wait) = submitted::submit(facts, cx, it, None);
    Some(Next::Enter(
        Stage::Drained(Drained::Submitted(stage)),
        Wait::LastMigration(wait.into()),
    ))
}

impl Drained {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        let next = match self {
            Self::Submitted(stage) => stage.step(facts, cx, it),
            Self::Migrating(stage) => stage.step(facts, cx, it),
        };
        match next {
            Next::Stay(wait) => Next::Stay(Wait::LastMigration(wait.into())),
            Next::Enter(Stage::Migrating(stage), wait) => Next::Enter(
                Stage::Drained(Self::Migrating(stage)),
                Wait::LastMigration(wait.into()),
            ),
            Next::Enter(_, Wait::FallingBack(cause) | Wait::MigratingAgain(cause)) => {
                draining::resume(cx, cause)
            }
            Next::Enter(_, wait) => {
                // One that is withdrawn for lack of room is no try. Where only a VMIM can ask for room, it has to count.
                if matches!(wait, Wait::NoRoom(_)) && !facts.attempts.lacked_room {
                    facts.attempts.after_drain = false;
                }
                draining::resume(cx, wait.message())
            }
            Next::Become(_) | Next::End(..) | Next::Rest => next,
        }
    }

    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        Desired {
            vm: match self {
                Self::Submitted(_) => submitted::desired(facts, cx).vm,
                Self::Migrating(_) => None,
            },
            node: desired::cordon(facts, cx).map(NodeIntent::Cordon),
            notice: desired::notice(
                facts,
                "It has been drained, and is restarted unless a last try at migrating works.",
            ),
            skips_remediation: true,
            ..Desired::default()
        }
    }
}
