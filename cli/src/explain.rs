//! `decant explain`: one evacuation's history, what it awaits, and what an operator can do.

use decant_proto::v1::{Evacuation, GetEvacuationRequest, GetEvacuationResponse, Phase};
use jiff::Timestamp;

use crate::{
    decider::Decider,
    failure::Result,
    impact, progress,
    screen::{Line, Screen, Tone},
    words,
};

const LABEL_WIDTH: usize = 13;

pub async fn run(decider: &Decider, screen: &Screen, target: String) -> Result {
    let answer = fetch(decider, target).await?;
    let evacuation = answer.evacuation.clone().unwrap_or_default();
    screen.show("GetEvacuationResponse", &answer, || {
        view(&evacuation, &answer.earlier, words::now(answer.now), screen)
    })
}

pub async fn fetch(decider: &Decider, target: String) -> Result<GetEvacuationResponse> {
    let request = GetEvacuationRequest { target };
    decider
        .ask(request, async |mut api, r| api.get_evacuation(r).await)
        .await
}

pub fn view(e: &Evacuation, earlier: &[Evacuation], now: Timestamp, screen: &Screen) -> Vec<Line> {
    let fields = |fields: Vec<(&str, Line)>| -> Vec<Line> {
        let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
        filled
            .flat_map(|(label, value)| screen.hang(Tone::Bold.of(label).padded(LABEL_WIDTH), value))
            .collect()
    };
    let titled = |title, body: Vec<Line>| match body.is_empty() {
        true => body,
        false => [vec![Tone::Bold.of(title)], body].concat(),
    };
    let subject = fields(vec![
        ("VM:", words::vm(&e.vm).into()),
        ("Host:", format!("{}/{}", e.infra, e.host).into()),
        ("Guest:", (&e.guest).into()),
        ("Node:", (&e.node).into()),
        ("Evacuation:", (&e.name).into()),
        ("Maintenance:", (&e.maintenance).into()),
        ("Policies:", words::list(&e.policies).into()),
        ("Trace:", (&e.trace_id).into()),
    ]);
    let advice = e
        .advice
        .iter()
        .flat_map(|advice| screen.hang("  - ", advice))
        .collect();
    let earlier = earlier.iter().flat_map(|it| {
        let when = screen.clock(words::time(it.start_time).unwrap_or(now), now);
        let what = format!(" from {}: decant explain {}", it.host, it.name);
        screen.hang(
            Tone::Dim.of(format!("  {when}  ")),
            words::phase(it.phase()).and(what),
        )
    });
    let sections = [
        subject,
        titled("So far:", history(e, now, screen)),
        fields(present(e, now, screen)),
        titled("You can:", advice),
        titled("Earlier evacuations:", earlier.collect()),
    ];
    let sections: Vec<_> = sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .collect();
    sections.join(&Line::default())
}

fn history(e: &Evacuation, now: Timestamp, screen: &Screen) -> Vec<Line> {
    let steps = e.history.iter().map(|step| {
        let text = if step.message.is_empty() {
            &step.reason
        } else {
            &step.message
        };
        (
            words::time(step.time),
            words::phase(step.phase()),
            text.clone(),
        )
    });
    let orders = e.orders.iter().map(|o| {
        (
            words::time(o.time),
            Tone::Bold.of(&o.action),
            words::order(o),
        )
    });
    // An order comes before the step that it caused in the same instant.
    let mut entries: Vec<_> = orders.chain(steps).collect();
    entries.sort_by_key(|(time, ..)| *time);
    let clock = |time: Option<Timestamp>| time.map(|t| screen.clock(t, now)).unwrap_or_default();
    let times = entries
        .iter()
        .map(|(time, ..)| clock(*time).len())
        .max()
        .unwrap_or(0);
    let labels = entries
        .iter()
        .map(|(_, label, _)| label.width())
        .max()
        .unwrap_or(0);
    let lines = entries.into_iter().flat_map(|(time, label, text)| {
        let lead = Tone::Dim
            .of(format!("  {:>times$}  ", clock(time)))
            .and(label.padded(labels + 2));
        screen.hang(lead, text)
    });
    lines.collect()
}

fn present(e: &Evacuation, now: Timestamp, screen: &Screen) -> Vec<(&'static str, Line)> {
    let moment = |time: Timestamp| {
        let (clock, gap) = (
            screen.clock(time, now),
            words::length(time.duration_since(now).abs()),
        );
        Line::from(if time > now {
            format!("{clock}, in {gap}")
        } else {
            format!("{clock}, {gap} ago")
        })
    };
    let optional = |stamp| words::time(stamp).map(moment);
    let state = words::phase(e.phase()).and(format!(" ({})", e.reason));
    let mut fields = match words::has_ended(e) {
        true => vec![
            ("Outcome:", state),
            ("Ended:", optional(e.end_time).unwrap_or_default()),
        ],
        false => vec![
            (
                "Now:",
                state.and(Tone::Red.of(if e.alert { " and needs you" } else { "" })),
            ),
            ("Since:", optional(e.phase_time).unwrap_or_default()),
            ("Waits for:", (&e.message).into()),
        ],
    };
    fields.extend(words::also_ahead(e).map(|gate| ("Also ahead:", (&gate.message).into())));
    fields.extend(
        e.failing_calls
            .iter()
            .map(|call| ("Failing:", Tone::Yellow.of(call))),
    );
    fields.extend(
        e.fallback
            .iter()
            .map(|f| ("Fell back:", format!("{} ({})", f.message, f.cause).into())),
    );
    fields.extend(
        progress::pods(e).map(|(done, all)| ("Pods:", format!("{done} of {all} are gone").into())),
    );
    if let (Some(drain), Phase::Draining) = (&e.drain, e.phase()) {
        let blockers = drain.blockers.iter();
        fields.extend(blockers.map(|b| ("Blocked:", words::blocker(b).into())));
        if drain.volumes_left > 0 {
            let attached = format!("{} still attached", drain.volumes_left);
            fields.push(("Volumes:", attached.into()));
        }
    }
    let harm = impact::harm(e).into_iter();
    fields.extend(harm.map(|(label, text)| (label, text.into())));
    fields.push(("Warning:", Tone::Yellow.of(&e.warning)));
    if !words::has_ended(e) {
        fields.extend(optional(e.earliest_start).map(|time| ("Not before:", time)));
        // The end of one gate among several is not when anything happens.
        if words::later_start(e).is_none() {
            fields.push(("Deadline:", optional(e.deadline).unwrap_or("none".into())));
        }
    }
    fields.push(("Next:", (&e.next).into()));
    fields
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, at, screen, text};

    #[test]
    fn the_history_is_shown_in_order_with_what_comes_next_and_when() {
        let shown = text(&view(
            &samples::draining("said"),
            &[],
            at(100),
            &screen(None),
        ));
        let mut rest = shown.as_str();
        for part in [
            "03:00:00  Waiting",
            "03:00:30  Force     by operator/on-call: said",
            "03:00:30  Draining",
            "Blocked:     pod shop/db-0",
            "Deadline:    03:10:30, in 8m50s",
            "Next:        said",
            "You can:\n  - said",
        ] {
            rest = rest
                .split_once(part)
                .unwrap_or_else(|| panic!("{part}\n{shown}"))
                .1;
        }
    }

    #[test]
    fn a_notice_with_a_freeze_behind_it_shows_the_freeze_and_no_deadline() {
        let shown = text(&view(
            &samples::frozen("a freeze"),
            &[],
            at(20),
            &screen(None),
        ));
        for part in [
            "Maintenance: a freeze",
            "Also ahead:  a freeze",
            "Not before:",
            ", in 2d",
        ] {
            assert!(shown.contains(part), "{part}\n{shown}");
        }
        assert!(
            !shown.contains("Deadline:") && shown.matches("Also ahead").count() == 1,
            "{shown}"
        );
    }
}
