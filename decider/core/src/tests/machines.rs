use super::*;
use crate::machine::CapkEviction;

fn machine_id() -> MachineId {
    MachineId {
        namespace: "tenant".into(),
        name: "a".into(),
    }
}

/// The marked VM `a` of a fenced Machine.
fn bench(spec: Value, shape: fn(&mut Vm)) -> Bench {
    let mut bench = Bench::new(spec);
    let machine = Machine {
        uid: "1".to_owned(),
        guest: guest_of("a"),
        pool: Some("workers".to_owned()),
        created: bench.now,
        deleting: false,
        remediation: Remediation::SkippedByOthers,
        fence: Fence::InForce,
        eviction: None,
        ..Default::default()
    };
    bench.tell(Input::Machine(machine_id(), Some(machine)));
    bench.add("host", &["a"], |vm| {
        vm.capk_machine = Some("a".into());
        shape(vm);
    });
    bench.mark(&["a"]);
    bench
}

fn report(bench: &mut Bench, target: Target, outcome: Outcome) {
    let report = Report {
        outcome,
        message: "not today".to_owned(),
        drain: None,
    };
    bench.tell(Input::Report(
        target.clone(),
        bench.generations[&target],
        report,
    ));
}

#[test]
fn a_refused_delete_of_a_machine_is_an_alert_with_its_cause() {
    let mut bench = bench(json!({"fallback": "Replace"}), stuck);
    bench.drained("a");
    report(&mut bench, Target::Vm(vm_id("a")), Outcome::Done);
    report(&mut bench, Target::Machine(machine_id()), Outcome::Refused);
    bench.wait("1s");
    assert_eq!(bench.state("a"), "Restarting/DeleteRefused");
    assert_eq!(
        bench.status("a").message,
        "the Machine was not deleted: not today"
    );
}

#[test]
fn a_replacement_ends_if_someone_else_deletes_the_vmi_first() {
    let mut bench = bench(json!({"fallback": "Replace"}), stuck);
    bench.drained("a");
    bench.new_vmi("a");
    assert_eq!(bench.state("a"), "Gone/VmRemoved");
}

#[test]
fn a_finished_vmi_falls_back_only_if_its_machine_would_be_replaced() {
    for (fallback, state) in [("Auto", "Draining/Evicting"), ("Restart", "Gone/VmRemoved")] {
        let mut bench = bench(json!({"fallback": fallback}), migratable);
        bench.vm("a", |vm| {
            vm.vmi.as_mut().unwrap().finished = true;
            vm.preflight.as_mut().unwrap().needs_new_machine = Some("finished".to_owned());
        });
        assert_eq!(bench.state("a"), state);
    }
}

#[test]
fn a_replacement_ends_with_its_window_if_someone_else_stops_the_vm_first() {
    let mut bench = bench(json!({"fallback": "Replace"}), stuck);
    bench.drained("a");
    bench.vm("a", |vm| (vm.owner, vm.vmi) = (Owner::Stopping, None));
    bench.wait("14m");
    assert_eq!(bench.state("a"), "Restarting/AwaitingNode");
    bench.wait("1m");
    assert_eq!(bench.state("a"), "Gone/VmRemoved");
}

#[test]
fn forcing_a_vm_whose_machine_is_being_deleted_skips_the_drain_of_cluster_api() {
    let mut bench = bench(json!({"fallback": "Replace"}), stuck);
    let machine = Machine {
        deleting: true,
        ..Machine::clone(&bench.core.fleet.machines[&machine_id()])
    };
    bench.tell(Input::Machine(machine_id(), Some(machine)));
    assert_eq!(machine_command(&bench, "a"), None);
    bench.wait("10m");
    assert!(bench.status("a").alert);
    bench.order("a", OrderKind::ForceWithoutDrain).unwrap();
    assert!(matches!(
        machine_command(&bench, "a"),
        Some(MachineCommand::Delete { .. })
    ));
}

#[test]
fn a_finished_replacement_is_kept_while_another_could_claim_its_successor() {
    let mut bench = bench(json!({"fallback": "Replace"}), stuck);
    bench.drained("a");
    let mut finished = bench.record("a").clone();
    (finished.id, finished.spec.vmi.name) = ("earlier".into(), "earlier".into());
    finished.status.phase = crate::record::Phase::Replaced;
    let replacement = finished
        .status
        .restart
        .as_mut()
        .unwrap()
        .replacement
        .as_mut();
    replacement.unwrap().by = Some("new".to_owned());
    bench.tell(Input::Record(Box::new(finished)));
    bench.wait("30d");
    assert!(bench.core.record(&"earlier".into()).is_some());
    bench.vmi("a", |vmi| vmi.host = Some("other".into()));
    bench.wait("8d");
    assert!(bench.core.record(&"earlier".into()).is_none());
}

#[test]
fn remediation_is_allowed_again_if_the_record_is_deleted_just_as_it_ends() {
    let mut bench = bench(json!({}), stuck);
    let mut machine = Machine::clone(&bench.core.fleet.machines[&machine_id()]);
    machine.remediation = Remediation::SkippedByUs;
    bench.tell(Input::Machine(machine_id(), Some(machine)));
    bench.store_works = false;
    bench.new_vmi("a");
    let id = bench.unanswered.pop().unwrap().id;
    let stored = Input::Written(id.clone(), Written::Stored);
    bench.core.apply(stored, bench.now);
    bench.tell(Input::RecordLost(id));
    let issued = bench.core.outbox.get(&Target::Machine(machine_id()));
    assert_eq!(
        issued.map(|issued| &issued.command.action),
        Some(&Action::Machine(MachineCommand::AllowRemediation))
    );
}

#[test]
fn a_migration_in_post_copy_is_followed_whatever_capk_had_come_to() {
    let mut bench = bench(json!({"mode": "Observe"}), |vm| {
        vm.migrations = vec![vmim("by-hand", MigrationState::Started)];
        vm.vmi
            .iter_mut()
            .for_each(|vmi| (vmi.migrating, vmi.post_copy) = (true, true));
    });
    let mut machine = Machine::clone(&bench.core.fleet.machines[&machine_id()]);
    machine.eviction = Some(CapkEviction {
        submitted: Some("draining".to_owned()),
        ..CapkEviction::default()
    });
    bench.tell(Input::Machine(machine_id(), Some(machine)));
    bench.tell(Input::Policies(Vec::new()));
    assert_eq!(bench.state("a"), "Migrating/PostCopy");
}

#[test]
fn a_machine_is_not_taken_for_deleted_when_its_vm_loses_its_grant() {
    let grant = json!([{"infra": "infra"}]);
    let mut bench = bench(json!({"fallback": "Replace", "allowVmsFrom": grant}), stuck);
    bench.drained("a");
    bench.core.fleet.home = "elsewhere".into();
    bench.tell(Input::Policies(Vec::new()));
    bench.wait("1s");
    assert_eq!(bench.state("a"), "Restarting/NotGranted");
}
