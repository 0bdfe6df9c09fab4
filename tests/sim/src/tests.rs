//! The simulation itself, and quick proof that its checker can fail.

use decant_core::{
    Input, Output,
    command::{Action, NodeIntent},
    record::{Deadline, Phase},
    view::{Outcome, Vm},
};
use jiff::Timestamp;

use crate::{
    check::Rule,
    sim::{Sabotage, run},
    soak::soak,
};

#[test]
fn no_rule_is_broken_in_runs_that_reach_every_phase_reason_and_fault() {
    let summary = soak(0..2000, None, Sabotage::NONE);
    assert!(summary.passed(), "{summary}");
}

#[test]
fn a_few_runs_reach_too_little_to_pass() {
    let summary = soak(0..3, None, Sabotage::NONE);
    assert!(summary.broken.is_empty() && !summary.passed(), "{summary}");
}

#[test]
fn a_seed_replays_exactly_whether_or_not_it_is_traced() {
    let [first, again, untraced] = [true, true, false].map(|trace| run(7, trace, Sabotage::NONE));
    assert_eq!(first.trace, again.trace);
    assert_eq!(first.coverage.to_string(), untraced.coverage.to_string());
    assert_ne!(first.trace, run(8, true, Sabotage::NONE).trace);
}

fn catches(rule: Rule, sabotage: Sabotage) {
    let summary = soak(0..500, Some(rule), sabotage);
    assert!(summary.broken.contains_key(&rule), "{summary}");
}

fn corrupt_input(input: fn(&mut Input)) -> Sabotage {
    Sabotage {
        input,
        ..Sabotage::NONE
    }
}

fn corrupt_output(output: fn(&mut Output)) -> Sabotage {
    Sabotage {
        output,
        ..Sabotage::NONE
    }
}

fn each_vm(input: &mut Input, change: impl FnMut(&mut Vm)) {
    if let Input::InfraSnapshot(_, update) | Input::InfraUpdate(_, update) = input {
        update
            .vms
            .iter_mut()
            .flat_map(|(_, vm)| vm)
            .for_each(change);
    }
}

#[test]
fn a_core_that_restarts_migratable_vms_is_caught() {
    let sabotage = corrupt_input(|input| {
        each_vm(input, |vm| {
            vm.vmi
                .iter_mut()
                .for_each(|vmi| vmi.not_migratable = Some(String::new()));
        });
    });
    catches(Rule::MigrateFirst, sabotage);
}

#[test]
fn a_core_that_stores_other_deadlines_than_its_windows_is_caught() {
    let sabotage = corrupt_output(|output| {
        for record in &mut output.writes {
            record.status.deadline = Some(Deadline::At(Timestamp::MAX));
        }
    });
    catches(Rule::Deadlines, sabotage);
}

#[test]
fn a_core_that_forgets_its_fallback_is_caught() {
    let sabotage = corrupt_output(|output| {
        for record in &mut output.writes {
            record
                .status
                .fallback
                .take_if(|_| record.status.phase.is_final());
        }
    });
    catches(Rule::OneWay, sabotage);
}

#[test]
fn a_core_that_takes_any_report_for_drained_is_caught() {
    let sabotage = corrupt_input(|input| {
        if let Input::Report(.., report) = input {
            report.outcome = Outcome::Done;
        }
    });
    catches(Rule::Delete, sabotage);
}

#[test]
fn a_core_that_takes_the_hosts_name_for_the_nodes_is_caught() {
    let sabotage = corrupt_input(|input| each_vm(input, |vm| vm.node_name = Some("host-0".into())));
    catches(Rule::Identity, sabotage);
}

#[test]
fn a_core_that_lifts_no_cordon_is_caught() {
    let sabotage = corrupt_output(|output| {
        output.dispatches.retain(|dispatch| {
            let action = dispatch.command.as_ref().map(|command| &command.action);
            !matches!(action, Some(Action::Node(it)) if it.intent == NodeIntent::Release)
        });
    });
    catches(Rule::Undo, sabotage);
}

#[test]
fn a_core_that_overlooks_control_plane_members_is_caught() {
    let sabotage = corrupt_input(|input| {
        each_vm(input, |vm| vm.control_plane = false);
        if let Input::GuestSnapshot(_, nodes) | Input::GuestUpdate(_, nodes) = input {
            let nodes = nodes.iter_mut().flat_map(|(_, node)| node);
            nodes.for_each(|node| node.control_plane = false);
        }
    });
    catches(Rule::Budget, sabotage);
}

#[test]
fn a_core_that_waits_without_a_word_is_caught() {
    let sabotage = corrupt_output(|output| {
        let waiting = output
            .writes
            .iter_mut()
            .filter(|it| it.status.phase == Phase::Waiting);
        waiting.for_each(|record| record.status.message.clear());
    });
    catches(Rule::Reasons, sabotage);
}

#[test]
fn a_core_that_does_not_notice_a_lost_view_is_caught() {
    let sabotage = corrupt_input(|input| {
        if let Input::InfraLost(_) = input {
            *input = Input::InfraLost("another".into());
        }
    });
    catches(Rule::PartialView, sabotage);
}
