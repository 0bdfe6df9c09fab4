//! `decant timeline`: a host's evacuations as a Gantt chart, and what each guest lost by them.

mod chart;
mod svg;
pub mod terminal;

use std::path::Path;

use anyhow::Context;
use decant_proto::v1::{Evacuation, Filter, ListEvacuationsRequest, ListEvacuationsResponse};
use jiff::{SignedDuration, Timestamp};

pub use self::chart::Chart;
use self::chart::{end, merged, start};
use crate::{
    args::Timeline,
    decider::Decider,
    failure::{Failure, Result, note},
    screen::{self, Screen},
    words,
};

/// `kubectl drain` marks all of a host's VMs within seconds, so a lull this long ends a drain.
const LULL: SignedDuration = SignedDuration::from_mins(10);

pub async fn run(decider: &Decider, screen: &Screen, args: Timeline) -> Result {
    let mut answer = fetch(decider, &args.host).await?;
    let now = words::now(answer.now);
    let from = match args.since {
        Some(since) => now.saturating_sub(since).unwrap_or(Timestamp::MIN),
        None => latest_drain(&answer.evacuations, now),
    };
    answer.evacuations.retain(|e| end(e, now) >= from);
    let chart = Chart::of(&answer.evacuations, now);
    let none = format!(
        "no evacuation of {} is recorded{}",
        args.host,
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

async fn fetch(decider: &Decider, host: &str) -> Result<ListEvacuationsResponse> {
    let filter = Some(Filter {
        host: host.into(),
        ..Filter::default()
    });
    let mut all = ListEvacuationsResponse::default();
    loop {
        let request = ListEvacuationsRequest {
            filter: filter.clone(),
            page_size: 0,
            page_token: all.next_page_token,
        };
        let page = decider
            .ask(request, async |mut api, r| api.list_evacuations(r).await)
            .await?;
        all.evacuations.extend(page.evacuations);
        all = ListEvacuationsResponse {
            evacuations: all.evacuations,
            ..page
        };
        if all.next_page_token.is_empty() {
            return Ok(all);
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
