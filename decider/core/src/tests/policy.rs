use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::policy::{Budget, Effective, Mode, OnDrainTimeout, Rules, review, review_alone};

fn rules(spec: Value) -> Rules {
    let rules = Rules::resolve(&[policy("test", spec)], &guest_of("a"));
    assert_eq!(rules.invalid, None);
    rules
}

fn earliest(rules: &Rules, time: &str) -> String {
    rules.earliest(time.parse().unwrap()).to_string()
}

fn berlin(start: &str, end: &str) -> Rules {
    rules(
        json!({"restartSchedules": [{"days": ["sunday"], "start": start, "end": end, "timeZone": "Europe/Berlin"}]}),
    )
}

#[test]
fn durations_are_read_as_people_type_them() {
    for (text, seconds) in [
        ("90s", 90),
        ("10m", 600),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("1.5h", 5400),
        ("2d", 172_800),
        ("1.5d", 129_600),
        ("0.5w 1.5h 1s", 307_801),
        ("10 minutes", 600),
    ] {
        assert_eq!(span(text).as_secs(), seconds, "{text}");
    }
    assert_eq!(
        parse_duration("600").unwrap_err().to_string(),
        "600 has no unit: write 600s for seconds or 600m for minutes"
    );
    for text in [
        "", "-5m", "5m ago", "1mo", "2y", "400d", "m", "10M", " 5m", "1.2.3h", ".5h",
    ] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn each_field_comes_from_the_most_specific_policy_that_sets_it() {
    let policies = [
        policy(
            "a-exact",
            json!({"guests": ["tenant/guest"], "timeouts": {"drain": "1m"}}),
        ),
        policy(
            "b-namespace",
            json!({"guests": ["other/*", "tenant/*"], "timeouts": {"drain": "2m", "return": "2m"}}),
        ),
        policy(
            "c-tie",
            json!({"guests": ["tenant/*"], "timeouts": {"return": "3m"}, "onDrainTimeout": "Hold"}),
        ),
        policy(
            "d-prefix",
            json!({"guests": ["ten*/*"], "onDrainTimeout": "Force", "maxUnavailable": 4}),
        ),
        policy("e-all", json!({"maxUnavailable": "50%", "mode": "Observe"})),
        policy(
            "f-unrelated",
            json!({"guests": ["tenant/guest-2"], "mode": "Act", "notice": "bad"}),
        ),
    ];
    let rules = Rules::resolve(&policies, &guest_of("a"));
    assert_eq!(
        (rules.drain, rules.r#return, rules.stall),
        (span("1m"), span("2m"), span("30m"))
    );
    assert_eq!(
        (
            rules.on_drain_timeout,
            rules.max_unavailable,
            rules.mode,
            rules.invalid
        ),
        (OnDrainTimeout::Hold, Budget::Count(4), Mode::Observe, None)
    );
}

#[test]
fn whatever_cannot_be_read_makes_the_policy_invalid_and_names_its_field() {
    for (spec, field) in [
        (
            json!({"timeouts": {"drain": 600}}),
            "timeouts.drain: 600 has no unit",
        ),
        (json!({"timeouts": {"drain": "0s"}}), "timeouts.drain"),
        (json!({"maxUnavailable": "0%"}), "maxUnavailable"),
        (json!({"guests": ["elsewhere"]}), "guests"),
        (json!({"guests": []}), "guests"),
        (
            json!({"restartSchedules": [{"start": "25:00", "end": "04:00"}]}),
            "25:00",
        ),
        (
            json!({"restartSchedules": [{"days": ["Sonntag"], "start": "2:00", "end": "4:00"}]}),
            "Sonntag",
        ),
        (
            json!({"restartSchedules": [{"start": "2:00", "end": "4:00", "timeZone": "Mars/Olympus"}]}),
            "Mars/Olympus",
        ),
        (
            json!({"freezes": [{"from": "2026-02-30", "to": "2026-03-01"}]}),
            "2026-02-30",
        ),
        (
            json!({"freezes": [{"from": "2026-03-02", "to": "2026-03-01"}]}),
            "before it begins",
        ),
    ] {
        let invalid = Rules::resolve(&[policy("test", spec)], &guest_of("a"))
            .invalid
            .unwrap_or_default();
        assert!(invalid.contains(field), "{field}: {invalid}");
    }
}

#[test]
fn a_schedule_keeps_its_wall_clock_time_across_daylight_saving() {
    assert_eq!(
        earliest(&berlin("05:00", "06:00"), "2026-03-21T00:00:00Z"),
        "2026-03-22T04:00:00Z"
    );
    assert_eq!(
        earliest(&berlin("05:00", "06:00"), "2026-03-28T00:00:00Z"),
        "2026-03-29T03:00:00Z"
    );
}

#[test]
fn a_skipped_hour_moves_the_start_forward_or_swallows_the_day() {
    assert_eq!(
        earliest(&berlin("02:30", "04:00"), "2026-03-28T00:00:00Z"),
        "2026-03-29T01:30:00Z"
    );
    assert_eq!(
        earliest(&berlin("02:00", "03:00"), "2026-03-28T00:00:00Z"),
        "2026-04-05T00:00:00Z"
    );
}

#[test]
fn a_repeated_hour_opens_a_schedule_once() {
    assert_eq!(
        earliest(&berlin("02:00", "02:30"), "2026-10-24T00:00:00Z"),
        "2026-10-25T00:00:00Z"
    );
    assert_eq!(
        earliest(&berlin("02:00", "02:30"), "2026-10-25T00:30:00Z"),
        "2026-11-01T01:00:00Z"
    );
}

#[test]
fn a_schedule_runs_past_midnight_and_a_freeze_includes_its_last_day() {
    let rules = rules(json!({
        "restartSchedules": [{"days": ["Fri"], "start": "22:00", "end": "04:00"}],
        "freezes": [{"from": "2026-12-24", "to": "2026-12-25"}],
    }));
    assert_eq!(
        earliest(&rules, "2026-12-19T03:59:00Z"),
        "2026-12-19T03:59:00Z"
    );
    assert_eq!(
        earliest(&rules, "2026-12-19T04:00:00Z"),
        "2026-12-26T00:00:00Z"
    );
}

#[test]
fn a_range_of_days_may_wrap_around_the_week() {
    // 2026-12-19 is a Saturday.
    for (days, first) in [
        ("Mon-Fri", "2026-12-21"),
        ("friday - monday", "2026-12-19"),
        ("Sun–Tue", "2026-12-20"),
        ("Wed-Wed", "2026-12-23"),
    ] {
        let schedule = json!({"days": [days], "start": "1:00", "end": "2:00"});
        let rules = rules(json!({"restartSchedules": [schedule]}));
        assert_eq!(
            earliest(&rules, "2026-12-19T00:00:00Z"),
            format!("{first}T01:00:00Z")
        );
    }
}

#[test]
fn a_freeze_ends_no_earlier_for_what_kustomize_has_made_of_it() {
    for (to, end, is_doubted) in [
        ("2026-12-26", "2026-12-27T08:00:00Z", false),
        ("2026-12-26T00:00:00Z", "2026-12-27T08:00:00Z", true),
        ("2026-12-26 18:00:00", "2026-12-27T02:00:00Z", false),
        ("2026-12-26T18:00:00Z", "2026-12-27T02:00:00Z", true),
        ("2026-12-26T00:00+00:00", "2026-12-26T00:00:00Z", false),
        (
            "2026-12-26T18:00[Asia/Tokyo]",
            "2026-12-26T09:00:00Z",
            false,
        ),
        ("2026-12-26[Asia/Tokyo]", "2026-12-26T15:00:00Z", false),
    ] {
        let spec = json!({"freezes": [{"from": "2026-12-24", "to": to, "timeZone": "America/Los_Angeles"}]});
        assert_eq!(
            earliest(&rules(spec.clone()), "2026-12-25T00:00:00Z"),
            end,
            "{to}"
        );
        assert_eq!(
            policy("p", spec).warnings.len(),
            usize::from(is_doubted),
            "{to}"
        );
    }
    for to in [
        "2026-12-26T18:00[Mars/Olympus]",
        "2026-12-26T18:00+01:00[Asia/Tokyo]",
    ] {
        let spec = json!({"freezes": [{"from": "2026-12-24", "to": to}]});
        assert_eq!(policy("p", spec).problems.len(), 1, "{to}");
    }
}

#[test]
fn a_field_left_empty_never_widens_what_is_allowed() {
    let read = |stored: Value, applied: Value| {
        [Policy::read(
            "p".into(),
            stored.as_object().unwrap(),
            &applied,
        )]
    };
    let (kept, dropped) = (
        json!({"guests": null, "maxUnavailable": 9}),
        json!({"maxUnavailable": 9}),
    );
    for all in [
        read(kept.clone(), Value::Null),
        read(dropped.clone(), kept.clone()),
    ] {
        assert!(all[0].problems[0].starts_with("guests is empty"));
        assert_eq!(Rules::resolve(&all, &guest_of("a")), Rules::default());
    }
    assert!(read(dropped.clone(), dropped)[0].covers_all());
    assert_eq!(read(json!({"guests": ["a/b"]}), kept)[0].problems, [""; 0]);
    for spec in [
        json!({"onDrainTimeout": null}),
        json!({"restartSchedules": null}),
        json!({"restartSchedules": [{"days": null, "start": "1:00", "end": "2:00"}]}),
    ] {
        let invalid = Rules::resolve(&read(spec, Value::Null), &guest_of("a")).invalid;
        assert!(invalid.is_some_and(|it| it.contains("is empty")));
    }
}

#[test]
fn a_typo_and_a_tie_that_matters_are_warned_of() {
    let policies = [
        policy(
            "a",
            json!({"guests": ["t/*"], "notice": "1h", "onDrainTimeout": "Force", "settle": "1m"}),
        ),
        policy(
            "b",
            json!({"guests": ["t/*"], "notice": "60m", "onDrainTimeout": "Hold", "settle": "2m"}),
        ),
        policy("c", json!({"guests": ["t/x", "typo/x"], "settle": "3m"})),
        policy("d", json!({})),
    ];
    let guests = ["t/x", "u/y"].map(|guest| guest.parse().unwrap());
    let reviews = review(&policies, &guests);
    let covers: Vec<_> = reviews.iter().map(|it| it.covers.as_str()).collect();
    assert_eq!(covers, ["1 guest", "1 guest", "1 guest", "all guests (2)"]);
    let tie = ["a and b match t/x equally and disagree on onDrainTimeout: a wins by its name"];
    assert_eq!(reviews[0].warnings, tie);
    assert_eq!(reviews[1].warnings, tie);
    assert_eq!(reviews[2].warnings, ["no guest matches typo/x"]);
    assert!(review_alone(&policies)[1][0].contains("onDrainTimeout, settle"));

    let fields = Effective::of(&policies, &guests[0]).fields;
    let settle = fields.iter().find(|it| it.path == "settle").unwrap();
    assert_eq!(
        (&*settle.value, settle.policy.as_deref()),
        ("3m", Some("c"))
    );
    assert_eq!(settle.overrides, ["a", "b"]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_duration_is_the_sum_of_its_parts(d in 0..300i64, h in 0..99i64, m in 0..99i64, s in 0..9999i64) {
        prop_assert_eq!(span(&format!("{d}d{h}h{m}m{s}s")).as_secs(), ((d * 24 + h) * 60 + m) * 60 + s);
    }

    #[test]
    fn no_text_makes_a_window_that_is_not_positive(text in "[-+0-9 .:%/*a-zTé]{0,12}") {
        let spec = json!({"timeouts": {"drain": text}, "maxUnavailable": text, "freezes": [{"from": text, "to": text}], "restartSchedules": [{"days": [text], "start": text, "end": text}]});
        let rules = Rules::resolve(&[policy("test", spec), policy("pattern", json!({"guests": [text]}))], &guest_of("a"));
        prop_assert!(rules.drain.is_positive() && rules.max_unavailable.of(0) >= 1 && rules.invalid.is_some());
    }

    #[test]
    fn a_pattern_fits_what_fills_its_stars(parts in prop::collection::vec(("[ab]{0,2}", "[ab]{0,3}"), 1..4), end in "[ab]{1,2}") {
        let pattern: String = parts.iter().map(|(fixed, _)| format!("{fixed}*")).collect();
        let name: String = parts.iter().map(|(fixed, filled)| format!("{fixed}{filled}")).collect();
        let policies = [policy("test", json!({"guests": [format!("ns/{pattern}{end}")], "mode": "Observe"}))];
        let mode = |name: String| Rules::resolve(&policies, &name.parse().unwrap()).mode;
        prop_assert_eq!(mode(format!("ns/{name}{end}")), Mode::Observe);
        prop_assert_eq!(mode(format!("ns/{name}{end}c")), Mode::Act);
    }

    #[test]
    fn the_earliest_start_is_itself_allowed_and_at_most_two_weeks_off(
        second in 1_700_000_000..2_000_000_000i64, start in 0..24, end in 0..24,
        zone in prop::sample::select(vec!["America/Santiago", "Australia/Lord_Howe", "Europe/Berlin", "Asia/Kathmandu"]),
    ) {
        let rules = rules(json!({"restartSchedules": [{"days": ["Sun"], "start": format!("{start}:00"), "end": format!("{end}:00"), "timeZone": zone}]}));
        let time = Timestamp::from_second(second).unwrap();
        let first = rules.earliest(time);
        prop_assert!(time <= first && first <= time + span("14d2h"));
        prop_assert_eq!(rules.earliest(first), first);
    }
}
