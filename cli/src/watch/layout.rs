//! Fitting the rows to the terminal: what matters most comes first, and the rest is folded.

use std::collections::BTreeMap;

use decant_proto::v1::{Evacuation, Phase};
use jiff::Timestamp;

use crate::{
    progress,
    screen::{Line, Screen, Tone},
    words,
};

/// The order of the rows. They are folded from the last kind up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Alerting,
    Active,
    Waiting,
    EndedOddly,
    Ended,
    Queued,
}

fn kind(e: &Evacuation) -> Kind {
    match e.phase() {
        _ if e.alert => Kind::Alerting,
        _ if words::has_ended(e) && progress::is_plain(e) => Kind::Ended,
        _ if words::has_ended(e) => Kind::EndedOddly,
        Phase::Queued => Kind::Queued,
        Phase::Waiting => Kind::Waiting,
        _ => Kind::Active,
    }
}

/// The fullest picture that takes no more than `room` lines, or else the shortest.
pub fn rows(
    mut all: Vec<Evacuation>,
    room: Option<usize>,
    now: Timestamp,
    screen: &Screen,
) -> Vec<Line> {
    all.sort_by_cached_key(|e| (kind(e), e.infra.clone(), e.host.clone(), words::vm(&e.vm)));
    let mut lines = Vec::new();
    for last_shown in [
        Kind::Queued,
        Kind::Ended,
        Kind::EndedOddly,
        Kind::Waiting,
        Kind::Active,
    ] {
        let (shown, folded) = all.split_at(all.partition_point(|e| kind(e) <= last_shown));
        lines = if shown.is_empty() {
            Vec::new()
        } else {
            progress::table(shown, now, screen)
        };
        lines.extend(fold(folded, screen));
        if room.is_none_or(|room| lines.len() <= room) {
            break;
        }
    }
    lines
}

/// One line for all that share a phase and a reason.
fn fold(folded: &[Evacuation], screen: &Screen) -> Vec<Line> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for e in folded {
        let key = (kind(e), e.phase(), e.reason.as_str());
        groups.entry(key).or_default().push(e);
    }
    let lines = groups.into_iter().map(|((kind, phase, reason), group)| {
        let why = match kind {
            Kind::Ended | Kind::Queued => String::new(),
            _ if group.iter().any(|e| words::disruption(e).is_some()) => " with pods forced".into(),
            _ => format!(" ({reason})"),
        };
        let names = group.iter().filter_map(|e| Some(&e.vm.as_ref()?.name));
        let phase = words::phase_name(phase).to_lowercase();
        Line::from(format!("{} {phase}{why}: ", group.len()))
            .and(Tone::Dim.of(words::list(names)))
            .cut(screen.width.unwrap_or(usize::MAX))
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{at, evacuation, screen, text};

    #[test]
    fn thirty_two_vms_fit_a_small_terminal_with_the_alert_on_top() {
        let vm = |n: usize| {
            let (phase, reason) = match n {
                0..8 => (Phase::Migrated, "Migrated"),
                8..20 => (Phase::Queued, "MigrationSlot"),
                20..28 => (Phase::Waiting, "Budget"),
                28..30 => (Phase::Migrating, "MigrationRunning"),
                _ => (Phase::Draining, "Evicting"),
            };
            Evacuation {
                reason: reason.into(),
                message: "a message that is too long to stand beside its row".into(),
                alert: n == 31,
                ..evacuation(&format!("tenant/vm-{n:02}"), &[(0, phase)])
            }
        };
        let lines = rows(
            (0..32).map(vm).collect(),
            Some(19),
            at(5),
            &screen(Some(80)),
        );
        let shown = text(&lines);
        assert!(
            lines.len() <= 19 && lines.iter().all(|it| it.width() <= 80),
            "{shown}"
        );
        assert!(
            lines[1].render(false).starts_with("tenant/vm-31"),
            "{shown}"
        );
        for part in [
            "vm-28  Migrating",
            "8 waiting (Budget): vm-20",
            "12 queued",
            "8 migrated",
        ] {
            assert!(shown.contains(part), "{part}\n{shown}");
        }
    }
}
