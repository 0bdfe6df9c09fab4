//! The chart as one self-contained SVG, with its own background so that it reads on a dark page.

use decant_proto::v1::Phase;
use jiff::tz::TimeZone;

use super::chart::{Chart, Row};
use crate::{screen::Line, words};

const WIDTH: f64 = 920.0;
const PAD: f64 = 24.0;
const ROW: f64 = 26.0;
const BAR: f64 = 16.0;
/// Room for the outcome, to the right of the bars.
const OUTCOME: f64 = 140.0;
/// A generous width for one character at 13 px, since the viewer chooses the font.
const CHARACTER: f64 = 7.6;
const LONGEST_NAME: usize = 36;
const INK: &str = "#1f2328";
const FAINT: &str = "#59636e";
const RULE: &str = "#d1d9e0";

struct Canvas {
    body: String,
    /// Where the axis starts, and its length.
    left: f64,
    span: f64,
    y: f64,
}

pub fn draw(chart: &Chart, zone: &TimeZone) -> String {
    let names = chart
        .rows()
        .map(|row| Line::from(&row.vm).width())
        .max()
        .unwrap_or(0);
    let left = PAD + 28.0 + names.clamp(8, LONGEST_NAME) as f64 * CHARACTER;
    let mut canvas = Canvas {
        body: String::new(),
        left,
        span: WIDTH - left - OUTCOME - PAD,
        y: PAD + 14.0,
    };
    let heading = format!(
        r#"<tspan font-size="17" font-weight="600" fill="{INK}">{}</tspan>"#,
        escape(&chart.subject)
    );
    canvas.text(
        PAD,
        FAINT,
        "",
        &format!(
            r#"{heading}<tspan dx="12">{}</tspan>"#,
            escape(&chart.title(zone))
        ),
    );
    canvas.y += ROW + 8.0;
    let ticks = chart.ticks(8);
    for (share, label) in &ticks {
        canvas.text(
            canvas.x(*share),
            FAINT,
            r#" text-anchor="middle" font-size="12""#,
            label,
        );
    }
    for guest in &chart.guests {
        canvas.y += 10.0;
        canvas.rect(PAD, canvas.y, WIDTH - 2.0 * PAD, 1.0, RULE, "");
        canvas.y += ROW - 4.0;
        canvas.text(
            PAD,
            INK,
            r#" font-weight="600""#,
            &escape(&Line::from(&guest.name).elided(100).render(false)),
        );
        for (share, _) in &ticks {
            canvas.rect(
                canvas.x(*share),
                canvas.y + 7.0,
                1.0,
                guest.rows.len() as f64 * ROW + 2.0,
                RULE,
                "",
            );
        }
        for row in &guest.rows {
            canvas.y += ROW;
            canvas.row(chart, row);
        }
        canvas.y += ROW;
        canvas.text(PAD + 12.0, FAINT, "", &escape(&guest.disruption));
        canvas.y += 4.0;
    }
    canvas.y += 10.0;
    canvas.rect(PAD, canvas.y, WIDTH - 2.0 * PAD, 1.0, RULE, "");
    canvas.y += ROW;
    let mut x = PAD;
    for phase in chart.phases() {
        let name = words::phase_name(phase);
        canvas.rect(x, canvas.y - 11.0, 12.0, 12.0, colour(phase), "");
        canvas.text(x + 18.0, FAINT, "", &name);
        x += 36.0 + name.len() as f64 * CHARACTER;
    }
    let height = canvas.y + PAD - 4.0;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13">
<title>Evacuation of {}</title>
<rect x="0.5" y="0.5" width="{}" height="{}" rx="6" fill="#fff" stroke="{RULE}"/>
{}</svg>
"##,
        escape(&chart.subject),
        WIDTH - 1.0,
        height - 1.0,
        canvas.body
    )
}

impl Canvas {
    fn x(&self, share: f64) -> f64 {
        self.left + share * self.span
    }

    fn row(&mut self, chart: &Chart, row: &Row) {
        self.text(
            PAD + 12.0,
            INK,
            "",
            &escape(&Line::from(&row.vm).elided(LONGEST_NAME).render(false)),
        );
        for bar in &row.bars {
            let (from, to) = (self.x(chart.share(bar.from)), self.x(chart.share(bar.to)));
            let length = escape(&words::length(bar.to.duration_since(bar.from)));
            let tip = format!(
                "<title>{} for {length}</title>",
                words::phase_name(bar.phase)
            );
            self.rect(
                from,
                self.y - BAR + 3.5,
                (to - from).max(1.5),
                BAR,
                colour(bar.phase),
                &tip,
            );
        }
        let length = format!(
            r#"<tspan dx="6" fill="{FAINT}">{}</tspan>"#,
            escape(&words::length(row.length))
        );
        self.text(
            self.x(1.0) + 16.0,
            INK,
            "",
            &(words::phase_name(row.outcome) + &length),
        );
    }

    /// `markup` is written as it is: pass every name through [`escape`].
    fn text(&mut self, x: f64, fill: &str, attributes: &str, markup: &str) {
        self.body += &format!(
            "<text x=\"{x:.1}\" y=\"{}\" fill=\"{fill}\"{attributes}>{markup}</text>\n",
            self.y
        );
    }

    fn rect(&mut self, x: f64, y: f64, width: f64, height: f64, fill: &str, markup: &str) {
        self.body += &format!(
            "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{fill}\">{markup}</rect>\n"
        );
    }
}

/// Cool colours cost the tenant nothing; warm ones are a node out of service.
fn colour(phase: Phase) -> &'static str {
    match phase {
        Phase::Queued => "#dde3ea",
        Phase::Submitted => "#9ecbf0",
        Phase::Migrating => "#1f77c4",
        Phase::Draining => "#f0b429",
        Phase::Restarting => "#d1492e",
        _ => "#98a2ad",
    }
}

fn escape(text: &str) -> String {
    let text = decant_runtime::text::line(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, HOSTILE, at, is_harmless};

    #[test]
    fn a_tenants_markup_stays_text() {
        let svg = draw(
            &Chart::of(&samples::history(HOSTILE), at(500)).unwrap(),
            &TimeZone::UTC,
        );
        assert!(
            is_harmless(&svg) && !svg.contains("<script") && svg.contains("&lt;script&gt;"),
            "{svg}"
        );
        assert!(svg.contains("<title>Draining for 30s</title>"));
    }
}
