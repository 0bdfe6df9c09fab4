//! A maintenance: which host goes when, and what is left when it ends.

use super::*;
use crate::{
    command::HostIntent,
    maintenance::{BLOCKED, COMPLETE, ReleaseRefused},
    record::Phase,
};

const ALL: [&str; 3] = ["h1", "h2", "h3"];

/// `h1` has three VMs, `h2` one and `h3` two, each host those of another guest.
pub(super) fn fleet(policy: Value) -> Bench {
    let mut b = Bench::new(policy);
    b.add("h1", &["x.a", "x.b", "x.c"], migratable);
    b.add("h2", &["y.a"], migratable);
    b.add("h3", &["z.a", "z.b"], migratable);
    b.cordon("spare", false);
    b
}

fn release(b: &mut Bench, host: &str, action: OrderKind) -> Result<(), ReleaseRefused> {
    let order = Order {
        action,
        by: "operator".to_owned(),
        reason: "test".to_owned(),
        at: b.now,
    };
    let result = b.core.release_host(&"m".into(), host.into(), order);
    b.play();
    result
}

fn notice(b: &Bench, name: &str) -> String {
    match b
        .core
        .outbox
        .get(&Target::Node(guest_of(name), name.into()))
        .map(|it| &it.command.action)
    {
        Some(Action::Node(command)) => command.notice.clone().unwrap_or_default(),
        _ => String::new(),
    }
}

#[test]
fn hosts_go_cheapest_first_each_through_its_reboot_and_nothing_is_left() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ALL}));
    assert_eq!(
        b.roll("m"),
        [
            "Pending/MaxParallel",
            "Evacuating/VmsLeft",
            "Pending/MaxParallel"
        ]
    );
    assert_eq!(b.status("y.a").maintenance, Some("m".into()));
    for host in ["h2", "h3", "h1"] {
        assert!(!b.host_view(host).mark.as_ref().unwrap().signalled);
        b.empty(host, "spare");
        assert_eq!(b.host_status("m", host).reason, "AwaitingReboot");
        assert!(b.host_view(host).mark.as_ref().unwrap().signalled);
        b.reboot(host);
        assert_eq!(
            (b.host_view(host).cordoned, &b.host_view(host).mark),
            (false, &None)
        );
    }
    assert!(b.maintenance("m").status.condition(COMPLETE).is_some());
    let writes = b.writes;
    b.wait("1d");
    assert_eq!(b.writes, writes);
}

#[test]
fn no_host_is_cordoned_before_its_turn_is_stored() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ALL, "paused": true}));
    assert_eq!(b.roll("m"), ["Pending/Paused"; 3]);
    b.store_works = false;
    b.edit("m", |it| it.spec.paused = false);
    b.wait("1m");
    b.play();
    assert!(ALL.iter().all(|host| !b.host_view(host).cordoned));
}

#[test]
fn a_host_with_a_restart_goes_after_larger_ones_without() {
    let mut b = fleet(json!({}));
    b.vm("y.a", stuck);
    b.start("m", json!({"hosts": ALL}));
    assert_eq!(b.roll("m")[2], "Evacuating/VmsLeft");
}

#[test]
fn a_second_host_joins_only_once_its_vms_fit_on_hosts_that_are_done() {
    let mut b = fleet(json!({}));
    b.done_hosts_take = 0;
    b.start("m", json!({"hosts": ALL, "maxParallel": 3}));
    assert_eq!(
        b.roll("m"),
        [
            "Pending/AwaitingDoneHosts",
            "Evacuating/VmsLeft",
            "Pending/AwaitingDoneHosts"
        ]
    );
    b.done_hosts_take = 3;
    b.empty("h2", "spare");
    b.reboot("h2");
    assert_eq!(
        b.roll("m"),
        ["Evacuating/VmsLeft", "Done/Recovered", "Evacuating/VmsLeft"]
    );
}

#[test]
fn a_host_that_fits_on_done_hosts_goes_past_a_cheaper_one_that_does_not() {
    let mut b = fleet(json!({}));
    b.vm("z.a", stuck);
    b.done_hosts_take = 2;
    b.start("m", json!({"hosts": ALL, "maxParallel": 3}));
    assert_eq!(
        b.roll("m"),
        [
            "Pending/AwaitingDoneHosts",
            "Evacuating/VmsLeft",
            "Evacuating/VmsLeft"
        ]
    );
}

#[test]
fn the_host_that_began_first_gets_a_free_slot_before_the_guest_whose_turn_it_is() {
    let mut b = Bench::new(json!({}));
    b.add("h1", &["x.a", "x.b", "x.c", "x.d"], migratable);
    b.add("h2", &["y.a", "y.b", "y.c", "y.d"], migratable);
    b.add("h3", &["z.a", "z.b", "z.c", "z.d"], migratable);
    b.start("m", json!({"hosts": ALL}));
    for places in ["2", "3"] {
        b.wait("1s");
        b.edit("m", |it| it.spec.max_parallel = Some(places.into()));
        b.play();
    }
    b.migration("x.a", MigrationState::Succeeded);
    b.migration("x.b", MigrationState::Succeeded);
    // The first guest has had the latest turn, so the second of these slots would be the third's.
    let phases = ["x.d", "z.b"].map(|it| b.status(it).phase);
    assert_eq!(phases, [Phase::Submitted, Phase::Queued]);
}

#[test]
fn hosts_whose_restarts_compete_for_a_budget_are_not_put_side_by_side() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h1", &["x.a"], stuck);
    b.add("h2", &["x.b"], stuck);
    b.add("h3", &["y.a", "y.b"], stuck);
    b.start("m", json!({"hosts": ALL, "maxParallel": "100%"}));
    assert_eq!(
        b.roll("m"),
        ["Evacuating/VmsLeft", "Pending/Budget", "Evacuating/VmsLeft"]
    );
}

#[test]
fn a_frozen_host_is_not_cordoned_names_its_gates_and_goes_when_the_freeze_ends() {
    let mut b = fleet(
        json!({"notice": "1h", "freezes": [{"from": "2026-01-05", "to": "2026-01-06", "reason": "sale"}]}),
    );
    b.vm("y.a", stuck);
    b.start("m", json!({"hosts": ["h2", "h3"]}));
    let frozen = b.host_status("m", "h2").clone();
    assert_eq!(
        frozen.earliest_start,
        Some("2026-01-07T00:00:00Z".parse().unwrap())
    );
    assert!(
        frozen.message.contains("(sale)") && frozen.message.ends_with("also ahead: Notice"),
        "{frozen:?}"
    );
    assert!(
        notice(&b, "y.a").contains("(kernel update)")
            && notice(&b, "y.a").contains("2026-01-07T00:00:00Z")
    );
    assert_eq!(notice(&b, "z.a"), "");
    b.empty("h3", "spare");
    b.reboot("h3");
    b.wait("35h");
    b.play();
    assert!(!b.host_view("h2").cordoned);
    b.wait("1h");
    b.play();
    assert_eq!(b.state("y.a"), "Draining/Evicting");
}

#[test]
fn the_notice_runs_from_when_the_node_shows_it_and_is_not_given_again() {
    let mut b = fleet(json!({"notice": "1h"}));
    b.vm("y.a", stuck);
    b.start("m", json!({"hosts": ["h2"]}));
    b.wait("10s");
    b.node("y.a", |it| it.announced = true);
    b.wait("59m55s");
    b.play();
    assert_eq!(b.roll("m"), ["Pending/Notice"]);
    b.wait("5s");
    b.play();
    assert_eq!(b.state("y.a"), "Draining/Evicting");
    assert!(notice(&b, "y.a").ends_with("The cause is maintenance: kernel update"));
}

#[test]
fn a_host_does_not_start_at_the_end_of_a_schedule_that_its_last_restart_would_miss() {
    let mut b = Bench::new(
        json!({"maxUnavailable": 1, "restartSchedules": [{"start": "11:00", "end": "12:03"}]}),
    );
    b.add("h1", &["a", "b"], stuck);
    b.start("m", json!({"hosts": ["h1"]}));
    assert_eq!(b.roll("m"), ["Pending/Schedule"]);
    assert_eq!(
        b.host_status("m", "h1").earliest_start,
        Some("2026-01-06T11:00:00Z".parse().unwrap())
    );
}

#[test]
fn a_tenants_ready_skips_its_times_and_never_its_budget() {
    let mut b = Bench::new(json!({"notice": "1d", "maxUnavailable": 1}));
    b.add("h1", &["a", "b"], stuck);
    b.start("m", json!({"hosts": ["h1"]}));
    for name in ["a", "b"] {
        assert_eq!(b.roll("m"), ["Pending/Notice"]);
        b.node(name, |it| (it.held, it.restart_allowed) = (true, true));
        b.play();
    }
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Draining/Evicting", "Waiting/Budget"]
    );
}

#[test]
fn a_host_whose_drain_could_not_finish_is_passed_over_with_an_alert() {
    type Shape = fn(&mut Vm);
    let cases: [(&str, Shape); 4] = [
        ("NoRoom", |vm| {
            vm.preflight.as_mut().unwrap().room = Room::None("no memory".to_owned())
        }),
        ("Unhandled", |vm| {
            (vm.guest, vm.eviction_strategy) = (None, EvictionStrategy::External)
        }),
        ("Unhandled", |vm| {
            (vm.guest, vm.names_guest, vm.eviction_strategy) = (None, true, EvictionStrategy::None)
        }),
        ("Deadlock", pinned),
    ];
    for (reason, shape) in cases {
        let mut b = fleet(json!({"maxUnavailable": 1}));
        ["z.a", "z.b"]
            .into_iter()
            .for_each(|name| b.vm(name, shape));
        b.start("m", json!({"hosts": ["h1", "h3"]}));
        assert_eq!(
            b.roll("m"),
            ["Evacuating/VmsLeft".to_owned(), format!("Pending/{reason}")]
        );
        assert_eq!(
            b.maintenance("m").status.condition(BLOCKED).unwrap().reason,
            reason
        );
    }
}

#[test]
fn a_host_without_room_starts_by_itself_when_room_has_come() {
    let mut b = fleet(json!({}));
    b.preflight("y.a", |it| it.room = Room::None("no memory".to_owned()));
    b.start("m", json!({"hosts": ["h2"]}));
    b.preflight("y.a", |it| it.room = Room::Fits);
    b.wait("10s");
    b.play();
    assert_eq!(b.roll("m"), ["Evacuating/VmsLeft"]);
}

#[test]
fn a_host_that_does_not_come_back_keeps_its_place_and_alerts() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ALL}));
    b.empty("h2", "spare");
    b.host("h2", |it| (it.down, it.boot_id) = (true, "2".to_owned()));
    b.wait("31m");
    b.play();
    assert_eq!(
        b.roll("m"),
        [
            "Pending/MaxParallel",
            "Recovering/Overdue",
            "Pending/MaxParallel"
        ]
    );
    assert!(b.host_status("m", "h2").alert && b.host_view("h2").cordoned);
}

#[test]
fn hosts_that_others_have_cordoned_and_other_maintenances_take_places_too() {
    let mut b = fleet(json!({}));
    b.cordon("h1", true);
    b.start("m", json!({"hosts": ["h2"]}));
    assert!(
        b.host_status("m", "h2").alert
            && b.host_status("m", "h2")
                .message
                .contains("h1 is down, cordoned")
    );
    b.cordon("h1", false);
    b.start("n", json!({"hosts": ["h3"]}));
    assert_eq!(
        [b.roll("m"), b.roll("n")],
        [["Evacuating/VmsLeft"], ["Pending/MaxParallel"]]
    );
    assert!(!b.host_status("n", "h3").alert);
}

#[test]
fn a_host_is_done_only_when_its_pinned_vms_node_is_back() {
    let mut b = fleet(json!({}));
    b.vm("y.a", pinned);
    b.start("m", json!({"hosts": ["h2"]}));
    b.drained("y.a");
    let vmi = b.core.fleet.vms[&vm_id("y.a")].vmi.clone();
    b.vm("y.a", |vm| vm.vmi = None);
    b.play();
    b.reboot("h2");
    assert_eq!(b.roll("m"), ["Recovering/AwaitingGuest"]);
    b.vm("y.a", |vm| {
        vm.vmi = vmi.map(|it| Vmi {
            uid: "new".into(),
            mark: None,
            ..it
        })
    });
    b.rejoins("y.a");
    b.play();
    assert_eq!(b.roll("m"), ["Done/Recovered"]);
}

#[test]
fn the_label_goes_at_once_when_a_vm_lands_on_the_empty_host() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ["h2"]}));
    b.empty("h2", "spare");
    b.store_works = false;
    b.vmi("z.a", |vmi| vmi.host = Some("h2".into()));
    assert_eq!(b.host_command("h2").unwrap().intent, HostIntent::Cordon);
}

#[test]
fn deleting_it_undoes_its_own_cordon_and_evacuations_and_nobody_elses_cordon() {
    let mut b = fleet(json!({}));
    b.cordon("h3", true);
    b.start("m", json!({"hosts": ALL, "maxParallel": 2}));
    assert_eq!(
        b.roll("m"),
        [
            "Pending/MaxParallel",
            "Evacuating/VmsLeft",
            "Evacuating/VmsLeft"
        ]
    );
    b.delete("m");
    let left = ALL.map(|host| (b.host_view(host).cordoned, b.host_view(host).mark.is_some()));
    assert_eq!(left, [(false, false), (false, false), (true, false)]);
    assert_eq!(
        [b.state("y.a"), b.state("z.a")],
        ["Cancelled/MaintenanceEnded"; 2]
    );
}

#[test]
fn a_release_counts_only_for_an_empty_host_and_a_skip_for_any() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ["h2", "h3"], "until": "Released"}));
    assert!(matches!(
        release(&mut b, "h2", OrderKind::Release),
        Err(ReleaseRefused::NotEmpty(..))
    ));
    b.empty("h2", "spare");
    b.reboot("h2");
    assert_eq!(b.roll("m")[0], "Empty/AwaitingRelease");
    release(&mut b, "h2", OrderKind::Release).unwrap();
    release(&mut b, "h3", OrderKind::Cancel).unwrap();
    assert_eq!(b.roll("m"), ["Done/Recovered", "Done/Skipped"]);
    assert!(!b.host_view("h3").cordoned);
}

#[test]
fn a_new_leader_goes_on_and_sees_a_reboot_that_it_slept_through() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ["h2", "h3"]}));
    b.empty("h2", "spare");
    b.store_works = false;
    b.host("h2", |it| it.boot_id = "2".to_owned());
    b.store_works = true;
    for snapshot in b.fail_over("1h") {
        b.tell(snapshot);
    }
    b.play();
    assert_eq!(b.roll("m"), ["Done/Recovered", "Evacuating/VmsLeft"]);
}

#[test]
fn a_misspelt_host_or_an_empty_selector_starts_nothing() {
    let specs = [
        (json!({"hosts": ["h1", "h9"]}), "there is no host h9"),
        (json!({"hostSelector": {}}), "hostSelector is empty"),
        (
            json!({"hostSelector": {"matchLabels": {"rack": "b"}}}),
            "fits no host",
        ),
    ];
    for (spec, words) in specs {
        let mut b = fleet(json!({}));
        b.start("m", spec);
        assert!(
            b.maintenance("m")
                .status
                .condition(BLOCKED)
                .unwrap()
                .message
                .contains(words)
        );
        assert_eq!(b.host_command("h1"), None);
    }
}

#[test]
fn one_that_cannot_be_read_keeps_its_hosts_as_they_are() {
    let mut b = fleet(json!({}));
    b.start("m", json!({"hosts": ["h2"]}));
    b.edit("m", |it| {
        (it.unreadable, it.status) = (Some("later".to_owned()), Default::default())
    });
    assert!(b.host_view("h2").cordoned && b.record("y.a").is_active());
}

#[test]
fn a_host_alerts_while_its_vm_waits_behind_a_node_that_is_overdue() {
    let mut b = Bench::new(json!({"maxUnavailable": 1}));
    b.add("h1", &["a", "b"], stuck);
    b.cordon("spare", false);
    b.start("m", json!({"hosts": ["h1"]}));
    b.drained("a");
    b.new_vmi("a");
    b.node("a", |node| node.ready = false);
    b.wait("1m");
    b.play();
    assert_eq!(b.state("b"), "Waiting/Budget");
    assert!(!b.host_status("m", "h1").alert);
    b.wait("15m");
    b.play();
    assert!(b.host_status("m", "h1").alert);
}
