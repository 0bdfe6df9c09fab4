//! The typed state to and from the flat `status` of the CRD.
//!
//! A record that has ended keeps what its last stage had stored of the restart, for people.

use super::{
    record::{Deadline, LastMigration, Method, OrderKind, Phase, Reason, Restart, Status},
    state::*,
};

pub(super) fn read(status: &Status) -> (Facts, Stage) {
    let order = |kind| status.ordered(kind).cloned();
    let facts = Facts {
        host_cordoned: status.host_cordoned,
        host_unschedulable: status.host_unschedulable,
        needs_cordon: status.needs_cordon,
        migration: status.migration.clone(),
        followed: status.followed.clone(),
        fallback: status.fallback.clone(),
        attempts: status.attempts,
        window_extended: status.window_extended,
        node: status.node.clone(),
        tenant: TenantClocks {
            announced_at: status.announced_at,
            held_since: status.held_since,
            stalled_since: status.stalled_since,
            notice_given: status.notice_given,
            hold_given: status.hold_given,
        },
        drain: status.drain.clone(),
        pinned: status.pinned,
        detached: status.detached.clone(),
        no_successor: status.no_successor.clone(),
        warning: status.warning.clone(),
        maintenance: status.maintenance.clone(),
        emergency: status.emergency.clone(),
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
    let Status {
        behind_others,
        retry_at,
        drained_at,
        earliest_start,
        restart_by,
        ..
    } = *status;
    let deadline = status.deadline();
    let submitted = Submitted {
        behind_others,
        deadline,
    };
    match status.phase {
        Phase::Queued => Stage::Queued(Queued { retry_at, deadline }),
        Phase::Submitted => Stage::Submitted(submitted),
        Phase::Migrating => Stage::Migrating(Migrating { deadline }),
        Phase::Waiting if status.fallback.is_none() => Stage::Undecided,
        Phase::Waiting => Stage::Waiting(Waiting {
            until: deadline,
            forecast: Forecast {
                earliest_start,
                restart_by,
            },
        }),
        Phase::Draining if status.awaiting_successor => Stage::Surging(Surging { deadline }),
        Phase::Draining => match status.last_migration {
            None => Stage::Draining(Draining {
                since: status.phase_since,
                deadline,
                drained_at,
                node_found_at: status.node_found_at,
                held: status.delete_held,
            }),
            Some(LastMigration::Submitted) => Stage::Drained(Drained::Submitted(submitted)),
            Some(LastMigration::Started) => {
                Stage::Drained(Drained::Migrating(Migrating { deadline }))
            }
        },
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
        machine,
        nodes_before,
    } = status.restart.clone().unwrap_or_default();
    let takedown = Takedown {
        replacing: replacement.is_some(),
        machine: replacement.or(machine),
        nodes_before,
        control_plane,
        deadline: status.deadline(),
        overdue,
    };
    if new_vmi.is_some() || back_at.is_some() {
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
            held_since: status
                .delete_held
                .then(|| status.delete_held_since.unwrap_or(status.phase_since)),
            said,
        })
    }
}

pub(super) fn write(facts: &Facts, stage: &Stage, status: &mut Status) {
    let Facts {
        host_cordoned,
        host_unschedulable,
        needs_cordon,
        migration,
        followed,
        fallback,
        attempts,
        window_extended,
        node,
        tenant,
        drain,
        pinned,
        detached,
        no_successor,
        warning,
        maintenance: _,
        emergency,
        inherited,
        orders: _,
    } = facts.clone();
    status.host_cordoned = host_cordoned;
    status.host_unschedulable = host_unschedulable;
    status.needs_cordon = needs_cordon;
    status.migration = migration;
    status.followed = followed;
    status.fallback = fallback;
    status.attempts = attempts;
    status.window_extended = window_extended;
    status.node = node;
    status.announced_at = tenant.announced_at;
    status.stalled_since = tenant.stalled_since;
    status.notice_given = tenant.notice_given;
    status.hold_given = tenant.hold_given;
    status.drain = drain;
    status.pinned = pinned;
    status.detached = detached;
    status.no_successor = no_successor;
    status.warning = warning;
    status.emergency = emergency;
    status.taken_over = inherited.taken_over;
    status.inherited_deadline = inherited.deadline;
    status.inherited_cordon = inherited.cordon;
    if !matches!(stage, Stage::Ended(_)) {
        status.held_since = tenant.held_since;
        status.restart = None;
    }
    write_stage(stage, status);
}

fn write_stage(stage: &Stage, status: &mut Status) {
    status.behind_others = false;
    status.retry_at = None;
    status.last_migration = None;
    status.earliest_start = None;
    status.restart_by = None;
    status.drained_at = None;
    status.node_found_at = None;
    status.delete_held = false;
    status.delete_held_since = None;
    status.awaiting_successor = false;
    let (phase, deadline) = match stage {
        Stage::Undecided => (Phase::Waiting, None),
        Stage::Queued(it) => {
            status.retry_at = it.retry_at;
            (Phase::Queued, it.deadline)
        }
        Stage::Submitted(it) => {
            status.behind_others = it.behind_others;
            (Phase::Submitted, it.deadline)
        }
        Stage::Migrating(it) => (Phase::Migrating, it.deadline),
        Stage::Waiting(it) => {
            status.earliest_start = it.forecast.earliest_start;
            status.restart_by = it.forecast.restart_by;
            (Phase::Waiting, it.until)
        }
        Stage::Surging(it) => {
            status.awaiting_successor = true;
            (Phase::Draining, it.deadline)
        }
        Stage::Draining(it) => {
            status.drained_at = it.drained_at;
            status.node_found_at = it.node_found_at;
            status.delete_held = it.held;
            (Phase::Draining, it.deadline)
        }
        Stage::Drained(Drained::Submitted(it)) => {
            status.last_migration = Some(LastMigration::Submitted);
            status.behind_others = it.behind_others;
            (Phase::Draining, it.deadline)
        }
        Stage::Drained(Drained::Migrating(it)) => {
            status.last_migration = Some(LastMigration::Started);
            (Phase::Draining, it.deadline)
        }
        Stage::Deleting(it) => {
            status.delete_held = it.held_since.is_some();
            status.delete_held_since = it.held_since;
            status.restart = Some(Restart {
                calling_off: it.calling_off,
                ..restart(&it.takedown)
            });
            (Phase::Restarting, it.takedown.deadline)
        }
        Stage::Returning(it) => {
            status.held_since = it.held_since;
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
            status.stalled_since = None;
            status.left_mark = it.left_mark.clone();
            (it.phase, None)
        }
    };
    status.phase = phase;
    status.deadline = deadline.map(Deadline::At);
}

fn restart(takedown: &Takedown) -> Restart {
    let machine = takedown.machine.clone();
    let (method, replacement, machine) = if takedown.replacing {
        (Method::Replace, machine, None)
    } else {
        (Method::Restart, None, machine)
    };
    Restart {
        method,
        replacement,
        machine,
        nodes_before: takedown.nodes_before,
        control_plane: takedown.control_plane,
        overdue: takedown.overdue,
        ..Restart::default()
    }
}
