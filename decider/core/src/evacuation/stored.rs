//! The typed state to and from the flat `status` of the CRD.
//!
//! A stage writes only its own fields. Those of earlier stages stay in the record, for people.

use super::{
    record::{Deadline, Method, OrderKind, Phase, Reason, Restart, Status},
    state::*,
};

pub(super) fn read(status: &Status) -> (Facts, Stage) {
    let order = |kind| status.ordered(kind).cloned();
    let facts = Facts {
        host_cordoned: status.host_cordoned,
        needs_cordon: status.needs_cordon,
        migration: status.migration.clone(),
        followed: status.followed.clone(),
        fallback: status.fallback.clone(),
        node: status.node.clone(),
        tenant: TenantClocks {
            announced_at: status.announced_at,
            held_since: status.held_since,
        },
        drain: status.drain.clone(),
        pinned: status.pinned,
        warning: status.warning.clone(),
        inherited: Inherited {
            taken_over: status.taken_over,
            deadline: status.inherited_deadline,
            cordon: status.inherited_cordon,
        },
        orders: Orders {
            cancel: order(OrderKind::Cancel),
            forced: status.is_forced(),
            skip_drain: order(OrderKind::ForceWithoutDrain),
            release: order(OrderKind::Release),
        },
    };
    (facts, read_stage(status))
}

fn read_stage(status: &Status) -> Stage {
    let deadline = status.deadline();
    match status.phase {
        Phase::Queued => Stage::Queued(Queued { deadline }),
        Phase::Submitted => Stage::Submitted(Submitted { deadline }),
        Phase::Migrating => Stage::Migrating(Migrating { deadline }),
        Phase::Waiting if status.fallback.is_none() => Stage::Undecided,
        Phase::Waiting => Stage::Waiting(Waiting {
            until: deadline,
            forecast: Forecast {
                earliest_start: status.earliest_start,
                restart_by: status.restart_by,
            },
            stalled_since: status.stalled_since,
        }),
        Phase::Draining => Stage::Draining(Draining {
            since: status.phase_since,
            deadline,
        }),
        Phase::Restarting => read_restart(status),
        phase @ (Phase::Migrated
        | Phase::Restarted
        | Phase::Replaced
        | Phase::Cancelled
        | Phase::Gone) => Stage::Ended(Ended {
            phase,
            left_mark: status.left_mark.clone(),
        }),
    }
}

fn read_restart(status: &Status) -> Stage {
    let Restart {
        method: _,
        control_plane,
        calling_off,
        overdue,
        new_vmi,
        back_at,
        steady_since,
        catching_up,
        replacement,
    } = status.restart.clone().unwrap_or_default();
    let has_successor = new_vmi.is_some() || replacement.as_ref().is_some_and(|it| it.by.is_some());
    let takedown = Takedown {
        replacement,
        control_plane,
        deadline: status.deadline(),
        overdue,
    };
    if has_successor {
        let held_since = status.held_since;
        Stage::Returning(Returning {
            takedown,
            new_vmi,
            back_at,
            steady_since,
            held_since,
            catching_up,
        })
    } else {
        let said = (status.reason == Reason::Deleting).then(|| status.message.clone());
        Stage::Deleting(Deleting {
            takedown,
            calling_off,
            said,
        })
    }
}

pub(super) fn write(facts: &Facts, stage: &Stage, status: &mut Status) {
    let Facts {
        host_cordoned,
        needs_cordon,
        migration,
        followed,
        fallback,
        node,
        tenant,
        drain,
        pinned,
        warning,
        inherited,
        orders: _,
    } = facts.clone();
    status.host_cordoned = host_cordoned;
    status.needs_cordon = needs_cordon;
    status.migration = migration;
    status.followed = followed;
    status.fallback = fallback;
    status.node = node;
    status.announced_at = tenant.announced_at;
    status.drain = drain;
    status.pinned = pinned;
    status.warning = warning;
    status.taken_over = inherited.taken_over;
    status.inherited_deadline = inherited.deadline;
    status.inherited_cordon = inherited.cordon;
    match stage {
        Stage::Returning(returning) => status.held_since = returning.held_since,
        Stage::Ended(_) => {}
        _ => status.held_since = tenant.held_since,
    }

    let mut waiting = &Waiting::default();
    let (phase, deadline) = match stage {
        Stage::Undecided => (Phase::Waiting, None),
        Stage::Queued(it) => (Phase::Queued, it.deadline),
        Stage::Submitted(it) => (Phase::Submitted, it.deadline),
        Stage::Migrating(it) => (Phase::Migrating, it.deadline),
        Stage::Waiting(it) => {
            waiting = it;
            (Phase::Waiting, it.until)
        }
        Stage::Draining(it) => (Phase::Draining, it.deadline),
        Stage::Deleting(it) => {
            status.restart = Some(Restart {
                calling_off: it.calling_off,
                ..restart(&it.takedown)
            });
            (Phase::Restarting, it.takedown.deadline)
        }
        Stage::Returning(it) => {
            status.restart = Some(Restart {
                new_vmi: it.new_vmi.clone(),
                back_at: it.back_at,
                steady_since: it.steady_since,
                catching_up: it.catching_up,
                ..restart(&it.takedown)
            });
            (Phase::Restarting, it.takedown.deadline)
        }
        Stage::Ended(it) => {
            status.left_mark = it.left_mark.clone();
            (it.phase, None)
        }
    };
    // Post-copy can keep these stages going on an unreadable deadline, which stays as it was typed.
    let keeps_text = matches!(
        stage,
        Stage::Submitted(_) | Stage::Migrating(_) | Stage::Deleting(_) | Stage::Ended(_)
    );
    if !keeps_text || (phase, deadline) != (status.phase, status.deadline()) {
        status.deadline = deadline.map(Deadline::At);
    }
    status.phase = phase;
    status.earliest_start = waiting.forecast.earliest_start;
    status.restart_by = waiting.forecast.restart_by;
    status.stalled_since = waiting.stalled_since;
}

fn restart(takedown: &Takedown) -> Restart {
    let replacement = takedown.replacement.clone();
    Restart {
        method: replacement
            .as_ref()
            .map_or(Method::Restart, |_| Method::Replace),
        control_plane: takedown.control_plane,
        overdue: takedown.overdue,
        replacement,
        ..Restart::default()
    }
}
