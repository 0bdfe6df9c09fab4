//! Waiting: it has given up on migrating, and goes through the gates before a drain.

use super::{Next, draining};
use crate::{
    clock::show,
    command::NodeIntent,
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        gates::{self, BEFORE_DRAIN, Candidate, Effect},
        record::{FallbackCause, InheritedCordon},
        state::{Facts, Forecast, Stage, Waiting},
        wait::Wait,
    },
};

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

impl Waiting {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Next {
        let mut candidate = Candidate::new(cx, facts, it);
        candidate.node = cx.find_node(facts, it);
        candidate.stalled_since = self.stalled_since;
        let shut = gates::first_shut(BEFORE_DRAIN, &mut candidate);
        let warning = shut.is_none().then(|| gates::warning(&candidate));
        let Candidate {
            node,
            tenant,
            stalled_since,
            forecast,
            ..
        } = candidate;
        let until = shut.as_ref().and_then(|(wait, _)| wait.until());
        *self = Self {
            until,
            forecast,
            stalled_since,
        };

        if let Some((wait, Effect::CallsOff)) = shut {
            facts.tenant.announced_at = None;
            // The preflight takes a moment, for which CAPK's cordon is not lifted and set again.
            if !matches!(wait, Wait::CheckingPreflight) {
                facts
                    .inherited
                    .cordon
                    .take_if(|cordon| *cordon == InheritedCordon::Adopted);
            }
            return Next::Stay(wait);
        }
        facts.node = node;
        facts.tenant = tenant;
        if let Some((wait, _)) = shut {
            return Next::Stay(wait);
        }
        facts.warning = warning.flatten();
        draining::enter(facts, cx, it)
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
