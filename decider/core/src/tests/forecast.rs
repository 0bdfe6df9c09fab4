//! The forecast of a roll: `plan --all`.

use super::{roll::fleet, *};

/// Of every host, three at a time.
fn forecast(b: &Bench) -> crate::report::roll::RollPlan {
    let hosts = b.core.vm_hosts(&"infra".into()).unwrap().into_iter();
    let surveys = hosts.map(|id| (id, Ok(Survey::default()))).collect();
    let spec = serde_json::from_value(json!({"reason": "", "maxParallel": 3})).unwrap();
    b.core.plan_roll(&spec, &surveys, b.now).unwrap()
}

#[test]
fn the_forecast_widens_as_hosts_are_done_and_names_what_blocks() {
    let mut b = fleet(json!({"freezes": [{"from": "2026-01-05", "to": "2026-01-05"}]}));
    b.add("h4", &["w.a"], stuck);
    b.add("h5", &["v.a"], |vm| {
        (vm.guest, vm.eviction_strategy) = (None, EvictionStrategy::External)
    });
    let plan = forecast(&b);
    let rounds = plan
        .rounds
        .iter()
        .map(|it| it.hosts.iter().map(|it| it.as_str()).collect::<Vec<_>>());
    assert_eq!(
        rounds.collect::<Vec<_>>(),
        [&["h2"][..], &["h3", "h1"], &["h4"]]
    );
    assert_eq!(
        plan.rounds[2].start,
        "2026-01-06T00:00:00Z".parse().unwrap()
    );
    assert_eq!(
        (&plan.blocked[..], plan.longest),
        (&["h5".into()][..], None)
    );
    assert_eq!(plan.guests[&guest_of("w.a")].restart, 1);
}

#[test]
fn the_forecast_lets_a_host_that_fits_go_past_one_that_does_not() {
    let mut b = fleet(json!({}));
    b.vm("x.a", |vm| vm.vmi.as_mut().unwrap().memory_bytes = 63 << 30);
    b.add("h4", &["w.a"], stuck);
    let plan = forecast(&b);
    assert_eq!(plan.rounds[1].hosts, ["h3".into(), "h4".into()]);
}
