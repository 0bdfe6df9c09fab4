//! `replaceFirst`: the successor is Ready before the drain.

use super::*;
use crate::{HostId, machine::Detachment, plan::PlannedAction};

const WORKERS: [&str; 3] = ["a", "b", "c"];

fn workers(budget: usize) -> Bench {
    let mut b =
        Bench::new(json!({"fallback": "Replace", "replaceFirst": true, "maxUnavailable": budget}));
    b.add("h", &WORKERS, stuck);
    b.pool("workers", &WORKERS, |it| {
        it.detachable = true;
        it.remediation = Remediation::SkippedByOthers;
    });
    b.wait("1s");
    b
}

fn detach(b: &mut Bench, name: &str) {
    let Some(MachineCommand::Detach { newer_than, .. }) = machine_command(b, name) else {
        panic!("{name} is {}", b.state(name))
    };
    b.machine(name, |it| {
        it.detachment = Some(Detachment {
            complete: true,
            newer_than,
        })
    });
}

/// A new Machine whose node is not Ready yet.
fn successor(b: &mut Bench, name: &str) {
    b.wait("1s");
    b.add("other", &[name], stuck);
    b.node(name, |node| node.ready = false);
    b.pool("workers", &[name], |_| {});
    b.tell(Input::Pool(guest_of(name), "workers".to_owned(), Some(3)));
}

fn reattach(surplus: &str) -> Option<MachineCommand> {
    Some(MachineCommand::Reattach {
        surplus: Some(surplus.into()),
    })
}

#[test]
fn the_node_is_untouched_until_its_successor_is_ready_and_needs_no_room_after_that() {
    let mut b = workers(1);
    b.mark(&["a", "b"]);
    detach(&mut b, "a");
    successor(&mut b, "d");
    b.preflight("a", |it| {
        it.room = Room::None("the successor has it".to_owned())
    });
    assert_eq!(
        [b.shown("a"), b.shown("b")],
        ["Draining/AwaitingSuccessor", "Waiting/Budget"]
    );
    assert_eq!(b.node_intent("a"), Some(NodeIntent::Announce));
    b.node("d", |node| node.ready = true);
    b.drained("a");
    b.confirm("a");
    assert!(matches!(
        machine_command(&b, "a"),
        Some(MachineCommand::Delete { .. })
    ));
    b.remove("a");
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Replaced/Recovered", "Draining/AwaitingSuccessor"]
    );
}

#[test]
fn a_machine_that_its_set_takes_back_is_detached_again() {
    let mut b = workers(1);
    b.mark(&["a"]);
    detach(&mut b, "a");
    assert_eq!(machine_command(&b, "a"), None);
    b.machine("a", |it| it.detachment.as_mut().unwrap().complete = false);
    detach(&mut b, "a");
}

#[test]
fn a_cancel_puts_the_machine_back_and_removes_a_successor_that_nobody_relies_on() {
    let mut b = workers(2);
    b.mark(&["a"]);
    detach(&mut b, "a");
    b.mark(&["b"]);
    detach(&mut b, "b");
    successor(&mut b, "d");
    successor(&mut b, "e");
    b.node("e", |node| node.ready = true);
    assert_eq!(
        [b.state("a"), b.state("b")],
        ["Draining/Evicting", "Draining/AwaitingSuccessor"]
    );
    b.order("b", OrderKind::Cancel).unwrap();
    assert_eq!(machine_command(&b, "b"), reattach("d"));
    b.order("a", OrderKind::Cancel).unwrap();
    assert_eq!(machine_command(&b, "a"), reattach("e"));
}

#[test]
fn without_a_successor_in_time_it_is_undone_and_waits_with_the_cause() {
    let mut b = workers(1);
    b.mark(&["a"]);
    detach(&mut b, "a");
    successor(&mut b, "d");
    b.vm("d", |vm| vm.vmi = None);
    b.wait("30d");
    let status = b.status("a");
    assert_eq!(
        (b.state("a").as_str(), status.alert),
        ("Waiting/NoSuccessor", true)
    );
    assert!(
        status.message.contains("the new Machine d has no VMI"),
        "{status:?}"
    );
    assert_eq!(
        (machine_command(&b, "a"), b.node_intent("a")),
        (reattach("d"), None)
    );
}

#[test]
fn a_successor_that_fails_during_the_drain_holds_the_delete_and_a_scale_down_does_not() {
    let mut b = workers(2);
    b.mark(&["a"]);
    detach(&mut b, "a");
    successor(&mut b, "d");
    b.node("d", |node| node.ready = true);
    b.remove("d");
    b.drained("a");
    assert_eq!(b.shown("a"), "Draining/NoSuccessor");
    b.tell(Input::Pool(guest_of("a"), "workers".to_owned(), Some(2)));
    assert_eq!(b.state("a"), "Restarting/Deleting");
}

#[test]
fn a_detached_machine_whose_record_is_lost_is_put_back() {
    let mut b = workers(1);
    let newer_than = b.now;
    successor(&mut b, "d");
    b.machine("a", |it| {
        it.detachment = Some(Detachment {
            complete: true,
            newer_than,
        })
    });
    assert_eq!(machine_command(&b, "a"), reattach("d"));
}

#[test]
fn a_plan_shows_where_it_applies_and_a_control_plane_machine_is_not_detached() {
    let mut b = workers(1);
    b.add("h", &["cp-1", "cp-2", "cp-3"], member);
    b.pool("cp", &["cp-1", "cp-2", "cp-3"], |it| it.detachable = true);
    let subjects = b.core.subjects(
        &[HostId {
            infra: "infra".into(),
            name: "h".into(),
        }]
        .into(),
    );
    let plan = b.core.clone().plan(subjects, b.now);
    assert_eq!(plan.len(), 6);
    for it in plan {
        let first = it.message.ends_with("its successor is made first");
        assert_eq!(
            (it.action, first),
            (
                PlannedAction::Replace,
                !it.subject.vm.name.starts_with("cp")
            ),
            "{it:?}"
        );
    }
}

#[test]
fn a_drain_that_began_under_a_pause_has_the_successor_made_first_when_the_pause_ends() {
    let mut b = workers(1);
    b.machine("a", |it| it.paused = true);
    b.mark(&["a"]);
    assert_eq!(b.state("a"), "Draining/Evicting");
    b.cordoned_for_drain("a");
    b.machine("a", |it| it.paused = false);
    assert_eq!(
        (b.shown("a").as_str(), b.node_intent("a")),
        ("Draining/AwaitingSuccessor", Some(NodeIntent::Release))
    );
    detach(&mut b, "a");
}

#[test]
fn a_new_leader_detaches_no_machine_of_a_paused_pool() {
    let mut b = workers(1);
    b.mark(&["a"]);
    let machine = b.core.fleet.machine(&machine_of("a")).cloned();
    b.fail_over("1s");
    b.tell(Input::Machine(machine_of("a"), machine));
    b.tell(Input::MachinesSynced(true));
    assert!(matches!(
        machine_command(&b, "a"),
        Some(MachineCommand::Detach { .. })
    ));
    b.machine("a", |it| it.paused = true);
    assert_eq!(machine_command(&b, "a"), None);
}

#[test]
fn the_only_machine_of_a_pool_has_its_successor_first_though_it_is_still_detached_from_before() {
    let mut b = Bench::new(json!({"fallback": "Replace", "replaceFirst": true}));
    b.add("h", &["a"], stuck);
    b.pool("workers", &["a"], |it| {
        it.detachable = true;
        it.remediation = Remediation::SkippedByOthers;
    });
    b.mark(&["a"]);
    detach(&mut b, "a");
    b.machine("a", |it| it.paused = true);
    assert_eq!(b.state("a"), "Draining/Evicting");
    b.machine("a", |it| it.paused = false);
    assert_eq!(b.shown("a"), "Draining/AwaitingSuccessor");
}

#[test]
fn a_machine_that_is_put_back_is_not_taken_for_anothers_successor() {
    let mut b = workers(3);
    successor(&mut b, "d");
    b.node("d", |node| node.ready = true);
    b.machine("d", |it| {
        it.detachment = Some(Detachment {
            complete: true,
            newer_than: it.created,
        })
    });
    b.mark(&["a"]);
    detach(&mut b, "a");
    b.tell(Input::Pool(guest_of("a"), "workers".to_owned(), Some(4)));
    b.machine("d", |it| it.detachment = None);
    assert_eq!(b.shown("a"), "Draining/AwaitingSuccessor");
}

#[test]
fn a_node_that_is_ready_only_from_its_last_boot_does_not_make_the_pool_whole() {
    let mut b = workers(3);
    b.machine("b", |it| it.detachable = false);
    b.mark(&["b"]);
    b.cordoned_for_drain("b");
    b.new_vmi("b");
    b.mark(&["a"]);
    b.tell(Input::Pool(guest_of("a"), "workers".to_owned(), Some(2)));
    detach(&mut b, "a");
    assert_eq!(b.shown("a"), "Draining/AwaitingSuccessor");
    b.rejoins("b");
    assert_eq!(b.state("a"), "Draining/Evicting");
}
