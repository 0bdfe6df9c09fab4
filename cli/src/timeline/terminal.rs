//! The chart in characters. Each phase has a glyph of its own, so it reads without colour.

use decant_proto::v1::Phase;

use super::chart::{Chart, Row};
use crate::{
    screen::{Line, Screen, Tone},
    words,
};

const PIPE_WIDTH: usize = 80;
const WIDEST: usize = 200;
/// Room for `  Restarting 59m59s`.
const OUTCOME_WIDTH: usize = 19;
const TICK_SPACING: usize = 9;

pub fn draw(chart: &Chart, screen: &Screen) -> Vec<Line> {
    let width = screen.width.unwrap_or(PIPE_WIDTH).min(WIDEST);
    let names = chart
        .rows()
        .map(|row| Line::from(&row.vm).width())
        .max()
        .unwrap_or(0)
        .min(width / 3);
    let margin = names + 4;
    let cells = width.saturating_sub(margin + OUTCOME_WIDTH).max(1);

    let mut lines = screen.paragraph(
        Tone::Bold
            .of(&chart.subject)
            .and(": ")
            .and(chart.title(&screen.zone)),
    );
    lines.extend([
        Line::default(),
        Line::spaces(margin).and(axis(chart, cells)),
    ]);
    for guest in &chart.guests {
        lines.push(Tone::Bold.of(&guest.name).elided(width));
        lines.extend(guest.rows.iter().map(|row| {
            let name = Line::spaces(2)
                .and(Line::from(&row.vm).elided(names))
                .padded(margin);
            let outcome = words::phase(row.outcome)
                .and(Tone::Dim.of(format!(" {}", words::length(row.length))));
            name.and(bars(chart, row, cells)).and("  ").and(outcome)
        }));
    }
    let legend = chart.phases().fold(Line::default(), |line, phase| {
        line.and(glyph(phase))
            .and(Tone::Dim.of(format!(" {}  ", words::phase_name(phase))))
    });
    lines.push(Line::default());
    lines.extend(screen.paragraph(legend));
    lines.push(Line::default());
    let guests = chart
        .guests
        .iter()
        .map(|guest| Line::from(&guest.name).width())
        .max()
        .unwrap_or(0)
        .min(width / 3);
    for guest in &chart.guests {
        lines.extend(screen.hang(
            Tone::Bold.of(&guest.name).elided(guests).padded(guests + 2),
            &guest.disruption,
        ));
    }
    lines
}

fn axis(chart: &Chart, cells: usize) -> Line {
    chart
        .ticks(cells / TICK_SPACING)
        .into_iter()
        .fold(Line::default(), |line, (share, label)| {
            line.padded((share * cells as f64) as usize)
                .and(Tone::Dim.of(format!("|{label}")))
        })
}

/// A phase shorter than a cell still gets one, unless the next phase needs it.
fn bars(chart: &Chart, row: &Row, cells: usize) -> Line {
    let mut phases = vec![None; cells];
    let cell = |time| (chart.share(time) * cells as f64).round() as usize;
    for bar in &row.bars {
        let from = cell(bar.from).min(cells - 1);
        phases[from..cell(bar.to).max(from + 1)].fill(Some(bar.phase));
    }
    phases.into_iter().fold(Line::default(), |line, phase| {
        line.and(phase.map_or(Line::spaces(1), glyph))
    })
}

fn glyph(phase: Phase) -> Line {
    words::phase_tone(phase).of(match phase {
        Phase::Queued => "·",
        Phase::Submitted => "═",
        Phase::Migrating => "■",
        Phase::Draining => "▒",
        Phase::Restarting => "█",
        _ => "─",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, at, screen, text};

    #[test]
    fn each_phase_takes_its_share_of_the_row() {
        let chart = Chart::of(&samples::history(""), at(500)).unwrap();
        let shown = text(&draw(&chart, &screen(Some(40))));
        assert!(
            shown.contains("  gpu-1  ──▒▒▒████     Restarted 1m30s\n"),
            "{shown}"
        );
        assert!(
            shown.contains("  web-1  ═■■■          Migrated 40s\n"),
            "{shown}"
        );
    }
}
