//! A window counts only if its work could be tried.

use super::*;

fn outage(b: &mut Bench, length: &str) {
    let since = b.now;
    let snapshots = b.fail_over(length);
    b.tell(Input::IdleSince(since));
    b.tell(Input::MachinesSynced(true));
    snapshots.into_iter().for_each(|snapshot| b.tell(snapshot));
}

#[test]
fn a_queue_goes_on_two_at_a_time_after_an_outage_longer_than_every_window() {
    let names: Vec<_> = (0..14).map(|n| n.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut b = Bench::new(json!({}));
    b.add("h", &names, migratable);
    b.mark(&names);
    outage(&mut b, "3h");
    b.wait("9m");
    assert_eq!(
        names.iter().filter(|it| b.vm_intent(it).is_some()).count(),
        2
    );
    assert!(b.core.records().all(|it| it.status.fallback.is_none()));
}

#[test]
fn a_window_that_ends_in_an_outage_is_extended_once_by_the_time_lost() {
    type Stage = (fn(&mut Vm), fn(&mut Bench), &'static str);
    let stages: [Stage; 4] = [
        (migratable, |_| {}, "6m"),
        (
            migratable,
            |b| b.migration("a", MigrationState::Started),
            "6m",
        ),
        (stuck, |b| b.cordoned_for_drain("a"), "6m"),
        (stuck, |b| (b.drained("a"), b.new_vmi("a")).1, "11m"),
    ];
    for (shape, enter, lost) in stages {
        let mut b = Bench::new(json!({}));
        b.add("h", &["a"], shape);
        b.cordon("h", true);
        b.vmi("a", |vmi| vmi.mark = vmi.host.clone());
        enter(&mut b);
        b.wait("4m");
        let state = b.state("a");
        outage(&mut b, "1h");
        assert_eq!(
            (b.state("a"), b.status("a").deadline()),
            (state.clone(), Some(b.now + span(lost)))
        );
        outage(&mut b, "1h");
        assert_ne!(b.state("a"), state);
    }
}

#[test]
fn a_short_outage_moves_no_deadline() {
    let mut b = marked(json!({}), stuck);
    let deadline = b.status("a").deadline();
    b.wait("9m30s");
    outage(&mut b, "20s");
    b.wait("9s");
    assert_eq!(b.status("a").deadline(), deadline);
    b.wait("1s");
    assert_eq!(b.vm_intent("a"), RESTART);
}

#[test]
fn a_notice_that_never_reached_the_node_is_given_after_the_outage() {
    for (announced, state) in [(false, "Waiting/Notice"), (true, "Draining/Evicting")] {
        let mut b = marked(json!({"notice": "15m"}), stuck);
        b.node("a", |node| node.announced = announced);
        outage(&mut b, "1h");
        assert_eq!(b.state("a"), state);
    }
}

#[test]
fn a_node_that_comes_back_after_a_held_and_extended_window_is_drained_before_the_delete() {
    let mut b = Bench::new(json!({}));
    b.add("h", &["a"], stuck);
    let node = b.core.fleet.guests[&guest_of("a")].nodes.get(&"a".into());
    let back = vec![("a".into(), node.cloned())];
    b.tell(Input::GuestSnapshot(guest_of("a"), Vec::new()));
    b.mark(&["a"]);
    b.preflight("a", |it| it.cannot_start = Some("a volume".to_owned()));
    outage(&mut b, "1h");
    b.wait("1h");
    assert_eq!(b.state("a"), "Draining/CannotStart");
    b.tell(Input::GuestSnapshot(guest_of("a"), back));
    b.preflight("a", |it| it.cannot_start = None);
    b.wait("5m");
    assert_eq!(b.state("a"), "Draining/Evicting");
}

#[test]
fn a_slot_is_not_released_while_its_vmi_is_only_out_of_view() {
    let mut b = marked(json!({}), stuck);
    b.drained("a");
    b.fail_over("1s");
    assert_eq!(
        b.order("a", OrderKind::Release),
        Err(crate::OrderRefused::OutOfView)
    );
}
