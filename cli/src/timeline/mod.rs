//! `decant timeline`: a host's evacuations as a Gantt chart, and what each guest lost by them.

mod chart;
mod svg;
pub mod terminal;

use std::path::Path;

use anyhow::Context;
use decant_proto::v1::{Evacuation, Filter};
use jiff::{SignedDuration, Timestamp};

pub use self::chart::Chart;
use self::chart::{end, start};
use crate::{
    args::Timeline,
    decider::Decider,
    failure::{Failure, Result, note},
    feed,
    impact::merged,
    policy::known_guest,
    screen::{self, Screen},
    words,
};

/// `kubectl drain` marks all of a host's VMs within seconds, so a lull this long ends a drain.
const LULL: SignedDuration = SignedDuration::from_mins(10);

pub async fn run(decider: &Decider, screen: &Screen, args: Timeline) -> Result {
    let filter = Filter {
        host: args.host.unwrap_or_default(),
        guest: known_guest(decider, args.only).await?.unwrap_or_default(),
        active_only: false,
    };
    let subject = [filter.guest.as_str(), &filter.host].map(str::to_owned);
    let subject: Vec<_> = subject.into_iter().filter(|it| !it.is_empty()).collect();
    let mut answer = feed::list(decider, filter).await?;
    let now = words::now(answer.now);
    let from = match args.since {
        Some(since) => now.saturating_sub(since).unwrap_or(Timestamp::MIN),
        None => latest_drain(&answer.evacuations, now),
    };
    answer.evacuations.retain(|e| end(e, now) >= from);
    let chart = Chart::of(&answer.evacuations, now);
    let none = format!(
        "no evacuation of {} is recorded{}",
        subject.join(" on "),
        args.since.map_or("", |_| " in that time")
    );
    match (args.svg, &chart) {
        (None, Some(chart)) => screen.show("ListEvacuationsResponse", &answer, || {
            terminal::draw(chart, screen)
        }),
        (None, None) => screen.show("ListEvacuationsResponse", &answer, || {
            screen.paragraph(format!("There is nothing to draw: {none}."))
        }),
        (Some(_), None) => Err(Failure::Error(format!("there is nothing to draw: {none}"))),
        (Some(path), Some(chart)) if path == Path::new("-") => {
            screen::write(&svg::draw(chart, &screen.zone))
        }
        (Some(path), Some(chart)) => {
            std::fs::write(&path, svg::draw(chart, &screen.zone))
                .with_context(|| format!("cannot write {}", path.display()))?;
            note(&format!("wrote {}", path.display()));
            Ok(())
        }
    }
}

/// When the last run of evacuations without a [`LULL`] began.
fn latest_drain(evacuations: &[Evacuation], now: Timestamp) -> Timestamp {
    let spans = evacuations.iter().map(|e| (start(e, now), end(e, now)));
    merged(spans.collect(), LULL)
        .last()
        .map_or(now, |run| run.0)
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::Phase;

    use super::*;
    use crate::samples::{at, evacuation};

    #[test]
    fn only_the_latest_drain_is_drawn_unless_more_is_asked_for() {
        let migrated =
            |from, to| evacuation("a/b", &[(from, Phase::Migrating), (to, Phase::Migrated)]);
        let all = [
            migrated(0, 10),
            migrated(5000, 7000),
            migrated(5010, 5020),
            migrated(7100, 7110),
        ];
        assert_eq!(latest_drain(&all, at(90_000)), at(5000));
    }
}
