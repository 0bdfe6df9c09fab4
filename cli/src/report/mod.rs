//! `decant report`: what happened to each guest over a period, from the records that are kept.

mod csv;
mod period;
mod table;

use std::collections::BTreeMap;

use decant_proto::v1::{Evacuation, Filter, Phase, Retention};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

pub use self::{period::Moment, table::view};
use crate::{
    args,
    decider::Decider,
    failure::{Failure, Result, note},
    feed,
    impact::Impact,
    policy::known_guest,
    screen::{self, Format, Screen},
    words,
};

pub struct Report {
    /// The one that was asked for.
    guest: Option<String>,
    since: Option<Timestamp>,
    before: Option<Timestamp>,
    now: Timestamp,
    retention: Retention,
    /// Oldest first.
    evacuations: Vec<Evacuation>,
}

/// What happened to one guest.
struct Summary<'a> {
    guest: &'a str,
    evacuations: Vec<&'a Evacuation>,
    impact: Impact,
}

pub async fn run(decider: &Decider, screen: &Screen, args: args::Report) -> Result {
    let guest = known_guest(decider, args.only).await?;
    let filter = Filter {
        guest: guest.clone().unwrap_or_default(),
        ..Filter::default()
    };
    let mut answer = feed::list(decider, filter).await?;
    let now = words::now(answer.now);
    let [since, before] = [args.since, args.before].map(|it| Some(it?.at(now, &screen.zone)));
    if since.is_some_and(|since| since >= before.unwrap_or(now)) {
        return Err(Failure::Usage(
            "the period is empty: --since must be the earlier".into(),
        ));
    }
    answer
        .evacuations
        .retain(|e| match words::time(e.end_time) {
            Some(end) => since.is_none_or(|it| it <= end) && before.is_none_or(|it| end < it),
            None => before.is_none_or(|it| now < it),
        });
    let report = Report {
        guest,
        since,
        before,
        now,
        retention: answer.retention.ok_or_else(|| {
            Failure::Error("this decider is too old to report what evacuations cost".into())
        })?,
        evacuations: answer.evacuations,
    };
    match screen.format {
        Format::Table | Format::Wide => screen.print(&view(&report, screen)),
        Format::Json | Format::Yaml => screen.document(report.document()),
        Format::Csv => {
            note(&report.reach(screen));
            screen::write(&csv::write(&report))
        }
    }
}

impl Report {
    #[cfg(test)]
    pub fn of_guest(evacuations: Vec<Evacuation>, now: Timestamp) -> Self {
        Self {
            guest: evacuations.first().map(|e| e.guest.clone()),
            since: None,
            before: None,
            now,
            retention: Retention::default(),
            evacuations,
        }
    }

    fn summaries(&self) -> Vec<Summary<'_>> {
        let mut guests = BTreeMap::<_, Vec<_>>::new();
        guests.extend(self.guest.as_deref().map(|guest| (guest, Vec::new())));
        for e in &self.evacuations {
            guests.entry(e.guest.as_str()).or_default().push(e);
        }
        let summaries = guests.into_iter().map(|(guest, evacuations)| Summary {
            guest,
            impact: Impact::of(&evacuations, self.now),
            evacuations,
        });
        summaries.collect()
    }

    fn max_age(&self) -> SignedDuration {
        SignedDuration::from_secs(self.retention.max_age.map_or(0, |it| it.seconds))
    }

    /// How far back the records reach, in a sentence.
    fn reach(&self, screen: &Screen) -> String {
        let kept = format!(
            "Finished evacuations are kept for {}, and {} at most.",
            words::length(self.max_age()),
            self.retention.max_count
        );
        match words::time(self.retention.oldest_end_time) {
            Some(oldest) => format!(
                "The records reach back to {}; of the time before, this report knows nothing. {kept}",
                table::date(oldest, screen)
            ),
            None => format!("No finished evacuation is on record. {kept}"),
        }
    }

    fn document(&self) -> Value {
        let guests = self.summaries().into_iter().map(|it| {
            let rows = it.evacuations.iter().map(|e| {
                let cells = csv::row(e, self.now).into_iter();
                Value::Object(cells.map(|(name, value)| (name.into(), value)).collect())
            });
            json!({
                "guest": it.guest,
                "migrated": it.count(Phase::Migrated),
                "restarted": it.count(Phase::Restarted),
                "replaced": it.count(Phase::Replaced),
                "cancelled": it.count(Phase::Cancelled),
                "gone": it.count(Phase::Gone),
                "underWay": it.under_way(),
                "impact": it.impact,
                "evacuations": rows.collect::<Vec<_>>(),
            })
        });
        json!({
            "since": self.since,
            "before": self.before,
            "now": self.now,
            "retention": {
                "oldestEndTime": words::time(self.retention.oldest_end_time),
                "maxAgeSeconds": self.max_age().as_secs(),
                "maxCount": self.retention.max_count,
            },
            "guests": guests.collect::<Vec<_>>(),
        })
    }
}

impl Summary<'_> {
    fn count(&self, phase: Phase) -> usize {
        let all = self.evacuations.iter();
        all.filter(|e| e.phase() == phase).count()
    }

    fn under_way(&self) -> usize {
        let all = self.evacuations.iter();
        all.filter(|e| !words::has_ended(e)).count()
    }
}
