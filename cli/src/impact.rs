//! What some evacuations have cost a guest, summed up for `timeline` and `report`.

use std::collections::BTreeSet;

use decant_proto::v1::Evacuation;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::words;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Impact {
    /// Each node counts once, however often it was out.
    pub nodes_out_of_service: usize,
    /// The time for which any of them was.
    pub out_of_service_seconds: i64,
    pub pods_evicted: u64,
    pub pods_forced: u64,
    pub pods_stopped: u64,
    pub pods_lost: u64,
    /// VMs that were stopped without a sight of their pods, which are in none of the counts.
    pub undrained: usize,
}

impl Impact {
    pub fn of(evacuations: &[&Evacuation], now: Timestamp) -> Self {
        let mut sum = Self::default();
        let (mut nodes, mut stretches) = (BTreeSet::new(), Vec::new());
        for e in evacuations {
            let impact = e.impact.clone().unwrap_or_default();
            for stretch in &impact.out_of_service {
                let time = |stamp| words::time(stamp).unwrap_or(now);
                stretches.push((time(stretch.start_time), time(stretch.end_time)));
                nodes.insert((&e.infra, words::vm(&e.vm)));
            }
            sum.pods_stopped += u64::from(impact.pods_stopped());
            sum.undrained += usize::from(impact.vm_stopped && impact.pods_stopped.is_none());
            if let Some(drain) = &e.drain {
                sum.pods_evicted += u64::from(drain.pods_done.saturating_sub(drain.pods_forced));
                sum.pods_forced += u64::from(drain.pods_forced);
                sum.pods_lost += u64::from(drain.pods_lost);
            }
        }
        let runs = merged(stretches, SignedDuration::ZERO).into_iter();
        let time: SignedDuration = runs.map(|(from, to)| to.duration_since(from)).sum();
        sum.nodes_out_of_service = nodes.len();
        sum.out_of_service_seconds = time.as_secs_f64().round() as i64;
        sum
    }

    pub fn out_of_service(&self) -> String {
        match self.out_of_service_seconds {
            0 if self.nodes_out_of_service > 0 => "<1s".into(),
            seconds => words::length(SignedDuration::from_secs(seconds)),
        }
    }

    pub fn sentence(&self) -> String {
        if self.nodes_out_of_service == 0 {
            return "no node out of service, no pod evicted".into();
        }
        let extras = [
            (self.pods_forced, "deleted by force"),
            (self.pods_lost, "lost"),
            (self.pods_stopped, "stopped with the VM"),
        ];
        let extras = extras.into_iter().filter(|(n, _)| *n > 0);
        let mut pods = vec![words::count(self.pods_evicted, "pod") + " evicted"];
        pods.extend(extras.map(|(n, what)| format!("{n} {what}")));
        if self.undrained > 0 {
            pods.push(words::count(self.undrained, "node") + " stopped without a drain");
        }
        format!(
            "{} out of service, {} in all; {}",
            words::count(self.nodes_out_of_service, "node"),
            self.out_of_service(),
            words::list(pods)
        )
    }
}

/// The harm that one evacuation did, each kind under its label.
pub fn harm(e: &Evacuation) -> Vec<(&'static str, String)> {
    let impact = e.impact.clone().unwrap_or_default();
    let mut harm = Vec::new();
    if !e.overridden.is_empty() {
        harm.push((
            "Emergency:",
            format!("went past {}", words::list(&e.overridden)),
        ));
    }
    if let Some(drain) = &e.drain {
        if drain.pods_forced > 0 {
            let pods = words::pods(drain.pods_forced, &drain.forced);
            harm.push(("Forced:", format!("deleted past what held them: {pods}")));
        }
        if impact.pods_stopped() > 0 {
            let pods = words::pods(impact.pods_stopped(), &drain.blockers);
            harm.push((
                "Stopped:",
                format!("still on the node when the VM went down: {pods}"),
            ));
        }
        harm.extend(words::losses(drain).map(|lost| ("Lost:", lost)));
    }
    if impact.vm_stopped && impact.pods_stopped.is_none() {
        harm.push((
            "Stopped:",
            "the node was not drained; its pods went down with the VM".into(),
        ));
    }
    harm
}

/// Joins the spans that overlap or are at most `gap` apart.
pub fn merged(
    mut spans: Vec<(Timestamp, Timestamp)>,
    gap: SignedDuration,
) -> Vec<(Timestamp, Timestamp)> {
    spans.sort();
    spans.dedup_by(|next, run| {
        let joins = next.0.duration_since(run.1) <= gap;
        if joins {
            run.1 = run.1.max(next.1);
        }
        joins
    });
    spans
}
