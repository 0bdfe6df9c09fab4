use super::*;
use crate::{
    HostId,
    plan::{Planned, PlannedAction},
    record::{Blocker, DrainProgress},
};

/// Plans a drain of host `h`, on which a PDB blocks the nodes in `blocked`.
fn plan(b: &Bench, blocked: &[&str]) -> Vec<Planned> {
    let mut subjects = b.core.subjects(
        &[HostId {
            infra: "infra".into(),
            name: "h".into(),
        }]
        .into(),
    );
    for subject in &mut subjects {
        subject.preflight = Ok(*b.core.fleet.vms[&subject.vm].preflight.clone().unwrap());
        let blocker = blocked.contains(&&*subject.vm.name).then(|| Blocker {
            pod: "db/0".to_owned(),
            pdb: "db".to_owned(),
            ..Blocker::default()
        });
        subject.drain = Ok(DrainProgress {
            blockers: blocker.into_iter().collect(),
            ..DrainProgress::default()
        });
    }
    b.core.clone().plan(subjects, b.now)
}

fn rows(plan: &[Planned]) -> Vec<(&str, PlannedAction, &str, u32)> {
    plan.iter()
        .map(|it| {
            (
                &*it.subject.vm.name,
                it.action,
                it.reason.as_str(),
                it.round,
            )
        })
        .collect()
}

#[test]
fn a_plan_gives_each_action_the_rounds_and_the_sum_of_the_windows() {
    let mut b = Bench::new(json!({"maxUnavailable": 2}));
    b.add("h", &["a", "b", "c"], stuck);
    b.add("h", &["other.d"], migratable);
    let plan = plan(&b, &[]);
    let mut rows = rows(&plan);
    rows.sort_by_key(|row| row.0);
    let restart = |name, round| (name, PlannedAction::Restart, "NotMigratable", round);
    assert_eq!(
        rows,
        [
            restart("a", 1),
            restart("b", 1),
            restart("c", 2),
            ("other.d", PlannedAction::Migrate, "Migratable", 0)
        ]
    );
    let minutes = |name| {
        plan.iter()
            .find(|it| &*it.subject.vm.name == name)
            .unwrap()
            .longest
            .unwrap()
            .as_secs_f64()
            / 60.0
    };
    assert_eq!(
        ["a", "c", "other.d"].map(|name| minutes(name).round()),
        // Two attempts, the drain, the last try, and the drain again.
        [10.0, 10.0 + 15.0 + 10.0, 40.0 + 10.0 + 20.0 + 10.0]
    );
    assert_eq!(b.core.records().count(), 0);
}

#[test]
fn a_plan_shows_what_would_block() {
    let mut b = Bench::new(json!({"onDrainTimeout": "Hold"}));
    b.add("h", &["pin.a", "pin.b"], pinned);
    b.add("h", &["pdb.a"], stuck);
    b.add("h", &["disk.a"], |vm| {
        stuck(vm);
        vm.preflight.as_mut().unwrap().disk_problems = vec![DiskProblem {
            message: "gone".to_owned(),
            on_restart: true,
            plan_only: false,
        }];
    });
    let plan = plan(&b, &["pdb.a"]);
    let blocked = |name, reason| (name, PlannedAction::Blocked, reason, 0);
    assert_eq!(
        rows(&plan),
        [
            ("pin.a", PlannedAction::Restart, "NotMigratable", 1),
            blocked("disk.a", "DisksMissing"),
            blocked("pdb.a", "DrainTimeout"),
            blocked("pin.b", "Deadlock")
        ]
    );
    assert!(plan[1..].iter().all(|it| it.longest.is_none()));
}

#[test]
fn a_plan_counts_the_slot_of_a_node_that_is_overdue() {
    let mut b = Bench::new(json!({}));
    b.add("g", &["lost"], stuck);
    b.add("h", &["a"], stuck);
    b.mark(&["lost"]);
    b.drained("lost");
    b.new_vmi("lost");
    assert_eq!(rows(&plan(&b, &[]))[0].1, PlannedAction::Restart);
    b.wait("15m");
    assert_eq!(
        rows(&plan(&b, &[])),
        [("a", PlannedAction::Blocked, "Budget", 0)]
    );
}

#[test]
fn a_member_that_has_been_replaced_no_longer_counts() {
    let members = ["cp-1", "cp-2", "cp-3"];
    let mut b = Bench::new(json!({"fallback": "Replace"}));
    b.add("h", &members, member);
    b.pool("cp", &members, |it| it.control_plane = true);
    let actions: Vec<_> = plan(&b, &[]).iter().map(|it| it.action).collect();
    assert_eq!(actions, [PlannedAction::Replace; 3]);
}

#[test]
fn a_plan_and_a_waiting_evacuation_name_every_gate_ahead_and_the_true_earliest_start() {
    let freezes = json!([{"from": "2026-01-05T12:10", "to": "2026-01-06"}]);
    let mut b = Bench::new(json!({"notice": "15m", "freezes": freezes}));
    b.add("h", &["a"], stuck);
    b.add("h", &["b"], migratable);
    let plan = b
        .core
        .clone()
        .plan(b.core.subjects(&[host_id("h")].into()), b.now);
    b.mark(&["a"]);
    let waiting = b.core.outlook(b.record("a"), b.now);
    for outlook in [&plan[0].outlook, &plan[1].outlook, &waiting] {
        let gates: Vec<_> = outlook.gates.iter().map(|it| it.reason.as_str()).collect();
        assert_eq!(gates, ["Notice", "Schedule"]);
        assert_eq!(
            outlook.earliest_start,
            Some("2026-01-07T00:00:00Z".parse().unwrap())
        );
    }
}
