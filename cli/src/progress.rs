//! The row that `status` and `watch` show for an evacuation: phase, bar and blocker.

use decant_core::record::Reason;
use decant_proto::v1::{Evacuation, Phase};
use jiff::Timestamp;

use crate::{
    screen::{Line, Screen, Table, Tone},
    words,
};

/// Fits `10/110 pods`, and keeps the columns from jumping as a countdown changes its length.
const LABEL_WIDTH: usize = 11;
/// From this width on, a longer bar and the detail fit beside names of usual length.
const ROOMY: usize = 120;
const PHASE_WIDTH: usize = "Restarting".len();

pub fn table(evacuations: &[Evacuation], now: Timestamp, screen: &Screen) -> Vec<Line> {
    let mut table = Table::new(
        &[
            (
                "INFRA",
                screen.wide || words::differ(evacuations.iter().map(|e| &e.infra)),
            ),
            (
                "HOST",
                screen.wide || words::differ(evacuations.iter().map(|e| &e.host)),
            ),
            ("VM", true),
            ("GUEST", screen.wide),
            ("NODE", screen.wide),
            ("PHASE", true),
            ("PROGRESS", true),
            ("REASON", screen.wide),
        ],
        "DETAIL",
    );
    let is_roomy = screen.width.is_none_or(|width| width >= ROOMY);
    let bar_width = if is_roomy { 20 } else { 10 };
    for e in evacuations {
        // Only a drain knows how far it has come. A bar for a window would pass for that too.
        let progress = match (pods(e), screen.width) {
            (Some((done, all)), Some(_)) => {
                let share = f64::from(done) / f64::from(all);
                bar(share, bar_width, words::phase_tone(e.phase()))
                    .and(format!(" {done}/{all} pods"))
            }
            (Some((done, all)), None) => format!("{done}/{all} pods").into(),
            (None, _) => time_used(e, now).into(),
        };
        let progress = progress.padded(screen.width.map_or(0, |_| bar_width + 1) + LABEL_WIDTH);
        let cells = [
            (&e.infra).into(),
            (&e.host).into(),
            words::vm(&e.vm).into(),
            (&e.guest).into(),
            (&e.node).into(),
            words::phase(e.phase()).padded(PHASE_WIDTH),
            progress,
            (&e.reason).into(),
        ];
        // On a narrow screen the detail takes a line of its own, which a plain one is not worth.
        let detail = words::detail(e).and(drain_window(e, now));
        table.row(cells, (is_roomy || !is_plain(e)).then_some(detail));
    }
    table.lines(screen)
}

/// Its phase says it all.
pub fn is_plain(e: &Evacuation) -> bool {
    use Reason::*;
    let is_usual = matches!(
        words::reason(e),
        Some(MigrationRunning | Migrated | Recovered)
    );
    // A drained VM has a last try at migrating, of which its phase says nothing.
    is_usual
        && e.phase() != Phase::Draining
        && !e.alert
        && words::disruption(e).is_none()
        && e.failing_calls.is_empty()
}

/// As in `2 migrating, 1 draining, 1 needs you`.
pub fn tally(evacuations: &[Evacuation]) -> Line {
    let mut phases: Vec<_> = evacuations.iter().map(Evacuation::phase).collect();
    phases.sort();
    let line = Line::from(words::tally(
        phases
            .into_iter()
            .map(|p| words::phase_name(p).to_lowercase()),
    ));
    match evacuations.iter().filter(|e| e.alert).count() {
        0 => line,
        1 => line.and("; ").and(Tone::Red.of("1 needs you")),
        n => line.and("; ").and(Tone::Red.of(format!("{n} need you"))),
    }
}

/// The pods that are gone and those there were, while a drain has any.
pub fn pods(evacuation: &Evacuation) -> Option<(u32, u32)> {
    let drain = evacuation.drain.as_ref()?;
    let all = drain.pods_done.saturating_add(drain.pods_left);
    (evacuation.phase() == Phase::Draining && all > 0).then_some((drain.pods_done, all))
}

fn time_used(e: &Evacuation, now: Timestamp) -> String {
    let between = |start, end: Timestamp| {
        words::length(end.duration_since(words::time(start).unwrap_or(now)))
    };
    if words::has_ended(e) {
        let end = words::time(e.end_time).unwrap_or(now);
        return format!("took {}", between(e.start_time, end));
    }
    if let Some(start) = words::later_start(e) {
        return format!("not for {}", words::length(start.duration_since(now)));
    }
    let limit = words::time(e.deadline).map_or("no limit".into(), |end| left(end, now));
    format!("{}, {limit}", between(e.phase_time, now))
}

/// The bar shows a drain's pods, so its window goes with the detail.
fn drain_window(e: &Evacuation, now: Timestamp) -> Line {
    let deadline = pods(e).and(words::time(e.deadline));
    deadline
        .map(|deadline| Tone::Dim.of(format!(" ({})", left(deadline, now))))
        .unwrap_or_default()
}

fn left(deadline: Timestamp, now: Timestamp) -> String {
    let side = if deadline > now { "left" } else { "over" };
    format!(
        "{} {side}",
        words::length(deadline.duration_since(now).abs())
    )
}

fn bar(share: f64, cells: usize, tone: Tone) -> Line {
    let full = (share.clamp(0.0, 1.0) * cells as f64).round() as usize;
    tone.of("█".repeat(full))
        .and(Tone::Dim.of("░".repeat(cells - full)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{at, drain, evacuation, frozen, screen, text};

    fn row(evacuation: &Evacuation, now: i64) -> String {
        text(&table(
            std::slice::from_ref(evacuation),
            at(now),
            &screen(Some(100)),
        ))
    }

    #[test]
    fn a_window_shows_its_time_and_no_bar() {
        let mut e = evacuation("a/b", &[(0, Phase::Submitted), (100, Phase::Migrating)]);
        assert!(row(&e, 130).contains("Migrating   30s, no limit"));
        e.deadline = Some(decant_proto::timestamp(at(200)));
        assert!(row(&e, 130).contains("Migrating   30s, 1m10s left"));
        assert!(row(&e, 230).contains("Migrating   2m10s, 30s over"));
    }

    #[test]
    fn a_drain_shows_its_pods_and_its_blocker() {
        let e = Evacuation {
            reason: "PodsBlocked".into(),
            drain: Some(drain("")),
            ..evacuation("a/b", &[(0, Phase::Draining)])
        };
        let shown = row(&e, 10);
        assert!(
            shown.contains("████████░░ 4/5 pods") && shown.contains("PodDisruptionBudget db"),
            "{shown}"
        );
    }

    #[test]
    fn a_wait_with_a_longer_one_behind_it_shows_the_true_start() {
        let shown = row(&frozen(""), 20);
        assert!(
            shown.contains("not for 2d") && !shown.contains("left"),
            "{shown}"
        );
        assert!(shown.contains("also ahead: Schedule"), "{shown}");
    }
}
