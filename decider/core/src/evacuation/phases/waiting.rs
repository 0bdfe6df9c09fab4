//! Waiting: it has given up on migrating, and goes through the gates before a drain.

use decant_guards::fault;
use jiff::SignedDuration;

use super::{Next, draining, queued, submitted, surging};
use crate::{
    clock::show,
    command::NodeIntent,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        gates::{self, BEFORE_DRAIN, Candidate, Effect},
        record::{Fallback, FallbackCause, InheritedCordon, is_our_migration},
        state::{Facts, Forecast, Stage, Waiting},
        wait::Wait,
    },
    policy::OnNoRoom,
    view::{Migration, Owner},
};

/// A drain that has waited this long tries to migrate once more before it begins. It does so again
/// only after a long wait, such as for the weekend, since each try delays the host. One that
/// only asks the scheduler for room does not.
const FIRST_LOOK_AFTER: SignedDuration = SignedDuration::from_secs(15);
const LATER_LOOKS_AFTER: SignedDuration = SignedDuration::from_hours(1);
/// A VMI whose conditions flap must still leave its host.
const MOST_LOOKS: u32 = 3;

pub(super) fn fall_back(
    facts: &mut Facts,
    cx: &Context,
    cause: FallbackCause,
    message: String,
) -> Next {
    facts.note_fallback(cause, message.clone(), cx.now());
    Next::Enter(
        Stage::Waiting(Waiting::default()),
        Wait::FallingBack(message),
    )
}

/// Whether a migration could start now, with its last one out of the way. A VM that could not
/// migrate at first follows someone else's, as it would have then.
pub(super) fn could_migrate(facts: &Facts, cx: &Context, it: Running) -> bool {
    let is_anothers = |it: &Migration| !is_our_migration(&it.name) && !it.withdrawn;
    let follows = facts.fallback_cause() == Some(FallbackCause::NotMigratable)
        && it.vm.unfinished_migrations().any(is_anothers);
    let is_idle = !it.vmi.migrating && !it.vm.has_unfinished_migration();
    (is_idle || follows) && it.vm.lack_of_room().is_none() && may_migrate(facts, cx, it)
}

fn may_migrate(facts: &Facts, cx: &Context, it: Running) -> bool {
    !facts.orders.forced
        && it.vmi.is_live()
        && it.vm.owner == Owner::Active
        && it.vm.preflight.is_some()
        && queued::obstacle(cx, it).is_none()
        && !cx.is_too_late_to_migrate()
}

/// The scheduler found no host for the try after a drain. Its word goes with the VMIM, so the VM
/// waits for room in the queue, where new ones ask again.
fn queue_for_room(facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
    let attempts = &facts.attempts;
    if !(attempts.after_drain && attempts.lacked_room)
        || attempts.second_looks >= MOST_LOOKS
        || cx.rules.on_no_room != OnNoRoom::Wait
        || cx.observed().is_some()
        || !may_migrate(facts, cx, it)
    {
        return None;
    }
    facts.fallback = None;
    facts.attempts.after_drain = false;
    facts.attempts.second_looks += 1;
    let why = Wait::MigratingAgain("no host was found for it after the drain".to_owned());
    Some(queued::enter_again(facts, cx, submitted::ROOM_PAUSE, why))
}

/// Goes back to migrating if the cause of the fallback has gone, or may have (invariant 3).
fn second_look(facts: &mut Facts, cx: &Context, it: Running, may_drain: bool) -> Option<Next> {
    let Fallback { cause, at, .. } = *facts.fallback.as_ref()?;
    let looks = facts.attempts.second_looks;
    let waited = cx.now().duration_since(at)
        >= if looks == 0 || facts.attempts.lacked_room {
            FIRST_LOOK_AFTER
        } else {
            LATER_LOOKS_AFTER
        };
    let why = match cause {
        // Where only the scheduler said that there is no room, the word went with the VMIM.
        FallbackCause::NotMigratable if !facts.attempts.lacked_room => "the VMI can migrate now",
        _ if (cause.is_failed_migration() || cause == FallbackCause::NotMigratable)
            && may_drain
            && waited =>
        {
            "the drain has waited since the last migration"
        }
        _ => return None,
    };
    if looks >= MOST_LOOKS
        || cx.observed().is_some()
        || !could_migrate(facts, cx, it)
        || fault!("no-second-look")
    {
        return None;
    }
    facts.fallback = None;
    facts.attempts.second_looks += 1;
    Some(queued::enter_again(
        facts,
        cx,
        SignedDuration::ZERO,
        Wait::MigratingAgain(why.to_owned()),
    ))
}

impl Waiting {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        if let Some(next) =
            queue_for_room(facts, cx, it).or_else(|| second_look(facts, cx, it, false))
        {
            return next;
        }
        let mut candidate = Candidate::new(cx, facts, it);
        candidate.node = cx.find_node(facts, it);
        let shut = gates::first_shut(BEFORE_DRAIN, &mut candidate);
        let warning = shut.is_none().then(|| gates::warning(&candidate));
        let Candidate {
            node,
            tenant,
            window_extended,
            forecast,
            overridden,
            ..
        } = candidate;
        let until = shut.as_ref().and_then(|(wait, _)| wait.until());
        *self = Self { until, forecast };

        if let Some((wait, Effect::CallsOff)) = shut {
            // The preflight takes a moment, for which nothing is withdrawn and set again.
            if !matches!(wait, Wait::CheckingPreflight) {
                facts.tenant.announced_at = None;
                facts.tenant.notice_given = 0;
                facts
                    .inherited
                    .cordon
                    .take_if(|cordon| *cordon == InheritedCordon::Adopted);
            }
            return Next::Stay(wait);
        }
        facts.node = node;
        facts.tenant = tenant;
        facts.window_extended = window_extended;
        if let Some((wait, _)) = shut {
            return Next::Stay(wait);
        }
        second_look(facts, cx, it, true).unwrap_or_else(|| {
            facts.warning = warning.flatten();
            overridden
                .into_iter()
                .for_each(|what| facts.note_override(what));
            surging::enter(facts, cx, it).unwrap_or_else(|| draining::enter(facts, cx, it))
        })
    }
}

pub(super) fn desired(forecast: &Forecast, facts: &Facts, cx: &Context) -> Desired {
    let when = || match (forecast.earliest_start, forecast.restart_by) {
        (_, Some(latest)) => format!(
            "The restart is due by {} at the latest, unless other nodes are still down then.",
            show(latest)
        ),
        (Some(earliest), None) => format!("The drain begins no earlier than {}.", show(earliest)),
        (None, None) => {
            "The drain begins once the cluster's disruption budget and any hold allow.".to_owned()
        }
    };
    let inherited = facts
        .inherited
        .cordon
        .and_then(|_| desired::cordon(facts, cx));
    Desired {
        vm: desired::withdraw(facts, cx, true),
        node: inherited.map(NodeIntent::Adopt),
        notice: facts
            .tenant
            .announced_at
            .and_then(|_| desired::notice(facts, &when())),
        ..Desired::default()
    }
}
