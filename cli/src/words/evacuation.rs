//! The words and colours for an evacuation, its phases and its pods.

use decant_core::record::Reason;
use decant_guards::{BlockerCause, LossCause};
use decant_proto::v1::{Blocker, DrainProgress, Evacuation, Gate, Order, Phase, VmName};
use jiff::Timestamp;

use super::{count, list, time};
use crate::screen::{Line, Tone};

pub fn vm(name: &Option<VmName>) -> String {
    name.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn has_ended(evacuation: &Evacuation) -> bool {
    evacuation.end_time.is_some() || is_final(evacuation.phase())
}

pub fn is_final(phase: Phase) -> bool {
    use Phase::*;
    match phase {
        Unspecified | Queued | Submitted | Migrating | Waiting | Draining | Restarting => false,
        Migrated | Restarted | Replaced | Cancelled | Gone => true,
    }
}

/// `None` or `Unknown` for a word from a later release, which is shown as it came.
pub fn reason(evacuation: &Evacuation) -> Option<Reason> {
    serde_json::from_value(evacuation.reason.as_str().into()).ok()
}

pub fn phase_name(phase: Phase) -> String {
    match phase {
        Phase::Unspecified => "Unknown".into(),
        known => format!("{known:?}"),
    }
}

pub fn phase_tone(phase: Phase) -> Tone {
    match phase {
        Phase::Unspecified | Phase::Queued | Phase::Cancelled | Phase::Gone => Tone::Dim,
        Phase::Submitted => Tone::Cyan,
        Phase::Migrating => Tone::Blue,
        Phase::Waiting => Tone::Plain,
        Phase::Draining => Tone::Yellow,
        Phase::Restarting => Tone::Magenta,
        Phase::Migrated | Phase::Restarted | Phase::Replaced => Tone::Green,
    }
}

pub fn phase(phase: Phase) -> Line {
    phase_tone(phase).of(phase_name(phase))
}

/// What an evacuation waits for, or how it ended.
pub fn detail(evacuation: &Evacuation) -> Line {
    let is_blocked =
        evacuation.phase() == Phase::Draining && reason(evacuation) == Some(Reason::PodsBlocked);
    let text = match evacuation.drain.as_ref().and_then(|d| d.blockers.first()) {
        Some(first) if is_blocked => blocker(first),
        _ if evacuation.message.is_empty() => evacuation.reason.clone(),
        _ => evacuation.message.clone(),
    };
    let ahead = list(also_ahead(evacuation).map(|gate| &gate.reason));
    let text = if ahead.is_empty() {
        text
    } else {
        format!("{text}; also ahead: {ahead}")
    };
    let mut line = match evacuation.alert {
        true => Tone::Red.of("needs you: ").and(text),
        false if has_ended(evacuation) => Tone::Dim.of(text),
        false => text.into(),
    };
    let failing = evacuation
        .failing_calls
        .iter()
        .map(|call| format!("failing: {call}"));
    for trouble in disruption(evacuation).into_iter().chain(failing) {
        line = line.and("; ").and(Tone::Yellow.of(trouble));
    }
    line
}

/// The gates that are shut, besides the one that it waits at.
pub fn also_ahead(evacuation: &Evacuation) -> impl Iterator<Item = &Gate> {
    let gates = &evacuation.gates;
    let present = gates
        .iter()
        .position(|gate| gate.reason == evacuation.reason);
    let others = gates
        .iter()
        .enumerate()
        .filter(move |(n, _)| Some(*n) != present);
    others.map(|(_, gate)| gate)
}

/// When its drain may begin, if that is after the end of its present wait.
pub fn later_start(evacuation: &Evacuation) -> Option<Timestamp> {
    let start = time(evacuation.earliest_start)?;
    let is_later = time(evacuation.deadline).is_some_and(|deadline| start > deadline);
    (is_later && evacuation.phase() == Phase::Waiting).then_some(start)
}

/// The pods that did not leave in order, if there were any.
pub fn disruption(evacuation: &Evacuation) -> Option<String> {
    let forced = evacuation.drain.as_ref().map_or(0, |it| it.pods_forced);
    let stopped = evacuation.impact.as_ref().map_or(0, |it| it.pods_stopped());
    let kinds = [
        (forced, "deleted by force"),
        (stopped, "stopped with the VM"),
    ];
    let kinds = kinds.into_iter().filter(|(n, _)| *n > 0);
    let all = list(kinds.map(|(n, how)| format!("{} {how}", count(n, "pod"))));
    (!all.is_empty()).then_some(all)
}

pub fn blocker(blocker: &Blocker) -> String {
    let Blocker {
        pod,
        pdb,
        cause,
        message,
        ..
    } = blocker;
    match (pdb.is_empty(), message.is_empty()) {
        _ if cause.parse() == Ok(BlockerCause::Terminating) => {
            format!("pod {pod} is still terminating")
        }
        (false, _) => format!("pod {pod} is held by PodDisruptionBudget {pdb}"),
        (true, false) => format!("pod {pod} is held ({cause}): {message}"),
        (true, true) => format!("pod {pod} is held ({cause})"),
    }
}

/// `count` pods, of which some are known by name and by what held them.
pub fn pods(count: u32, named: &[Blocker]) -> String {
    let names = named.iter().map(|it| match it.pdb.as_str() {
        "" => format!("{} ({})", it.pod, it.cause),
        pdb => format!("{} (PodDisruptionBudget {pdb})", it.pod),
    });
    match (count as usize).saturating_sub(named.len()) {
        0 => list(names),
        _ if named.is_empty() => self::count(count, "pod"),
        more => format!("{}, and {more} more", list(names)),
    }
}

/// The pods that a drain loses, if there are any.
pub fn losses(drain: &DrainProgress) -> Option<String> {
    let named = drain.lost.iter().map(|lost| match lost.cause.parse() {
        Ok(LossCause::NoController) => format!("{} (no controller)", lost.pod),
        Ok(LossCause::EmptyDir) => format!("{} (emptyDir data)", lost.pod),
        Err(_) => format!("{} ({})", lost.pod, lost.cause),
    });
    let more = (drain.pods_lost as usize).saturating_sub(drain.lost.len());
    let all = list(named.chain((more > 0).then(|| format!("{more} more"))));
    (!all.is_empty()).then_some(all)
}

pub fn order(order: &Order) -> String {
    match order.reason.as_str() {
        "" => format!("by {}", order.by),
        reason => format!("by {}: {reason}", order.by),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_from_a_later_release_are_shown_as_they_came() {
        let mut drain = crate::samples::drain("");
        drain.blockers[0] = Blocker {
            pod: "a/b".into(),
            cause: "Hibernating".into(),
            ..Blocker::default()
        };
        drain.lost[0].cause = "LocalCache".into();
        assert_eq!(blocker(&drain.blockers[0]), "pod a/b is held (Hibernating)");
        assert!(losses(&drain).unwrap().contains("(LocalCache)"));
        let later = Evacuation {
            phase: 99,
            reason: "Teleporting".into(),
            drain: Some(drain),
            ..Evacuation::default()
        };
        assert_eq!(
            crate::samples::text(&[detail(&later)]).trim(),
            "Teleporting"
        );
        assert!(!has_ended(&later));
    }
}
