//! Answers of the decider for the tests of the views, and the tests that every view must pass.
//! Each sample takes the text to put wherever a tenant or an operator could choose it.

use decant_proto::{timestamp, v1::*};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

use crate::{
    agents, doctor, explain, plan,
    report::{self, Report},
    screen::{Format, Line, Screen},
    status,
    timeline::{Chart, terminal},
};

pub const HOSTILE: &str = "<script>\x1b[2J\x07\r\n\u{9b}\u{7f}\u{202e}日本 &";

pub fn is_harmless(text: &str) -> bool {
    !text
        .chars()
        .any(|c| c != '\n' && c.is_control() || c == '\u{202e}')
}

pub fn screen(width: Option<usize>) -> Screen {
    Screen {
        format: Format::Table,
        wide: false,
        width,
        height: None,
        colour: false,
        zone: TimeZone::UTC,
    }
}

pub fn text(lines: &[Line]) -> String {
    lines.iter().map(|line| line.render(false) + "\n").collect()
}

pub fn at(seconds: i64) -> Timestamp {
    "2026-01-01T03:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

fn vm(name: &str) -> VmName {
    let (namespace, name) = name.split_once('/').unwrap();
    VmName {
        namespace: namespace.into(),
        name: name.into(),
    }
}

pub fn evacuation(name: &str, phases: &[(i64, Phase)]) -> Evacuation {
    let step = |&(time, phase): &(i64, Phase)| Step {
        time: Some(timestamp(at(time))),
        phase: phase.into(),
        ..Step::default()
    };
    let history: Vec<_> = phases.iter().map(step).collect();
    let last = history.last().unwrap();
    let is_out = |step: &&Step| matches!(step.phase(), Phase::Draining | Phase::Restarting);
    let end_time = last.time.filter(|_| crate::words::is_final(last.phase()));
    let out = history.iter().find(is_out).map(|step| Interval {
        start_time: step.time,
        end_time,
    });
    Evacuation {
        impact: Some(Impact {
            out_of_service: out.into_iter().collect(),
            vm_stopped: last.phase() == Phase::Restarted,
            pods_stopped: Some(0),
        }),
        name: name.into(),
        infra: "infra".into(),
        host: "host-1".into(),
        guest: format!("{}/prod", vm(name).namespace),
        vm: Some(vm(name)),
        phase: last.phase,
        start_time: history[0].time,
        phase_time: last.time,
        end_time,
        history,
        ..Evacuation::default()
    }
}

pub fn drain(said: &str) -> DrainProgress {
    let blocker = Blocker {
        pod: "shop/db-0".into(),
        pdb: "db".into(),
        ..Blocker::default()
    };
    let webhook = Blocker {
        pod: said.into(),
        message: said.into(),
        ..Blocker::default()
    };
    DrainProgress {
        pods_done: 4,
        pods_left: 1,
        volumes_left: 1,
        blockers: vec![blocker, webhook],
        pods_lost: 3,
        lost: vec![LostPod {
            pod: "shop/scratch".into(),
            cause: "NoController".into(),
        }],
        ..Default::default()
    }
}

fn order(said: &str) -> Order {
    Order {
        action: "Force".into(),
        by: "operator/on-call".into(),
        reason: said.into(),
        time: Some(timestamp(at(30))),
    }
}

pub fn draining(said: &str) -> Evacuation {
    Evacuation {
        message: said.into(),
        node: said.into(),
        next: said.into(),
        advice: vec![said.into()],
        failing_calls: vec![said.into()],
        deadline: Some(timestamp(at(630))),
        drain: Some(drain(said)),
        orders: vec![order(said)],
        ..evacuation(
            "team-a/gpu-1",
            &[(0, Phase::Waiting), (30, Phase::Draining)],
        )
    }
}

/// In its notice period, behind which lies a freeze of two days.
pub fn frozen(said: &str) -> Evacuation {
    let (notice, freeze) = (Some(timestamp(at(900))), Some(timestamp(at(172_820))));
    let gate = |reason: &str, until| decant_proto::v1::Gate {
        reason: reason.into(),
        message: said.into(),
        until,
        blocks: false,
    };
    Evacuation {
        reason: "Notice".into(),
        maintenance: said.into(),
        deadline: notice,
        earliest_start: freeze,
        gates: vec![gate("Notice", notice), gate("Schedule", freeze)],
        ..evacuation("team-a/gpu-2", &[(0, Phase::Waiting)])
    }
}

pub fn history(said: &str) -> Vec<Evacuation> {
    use Phase::*;
    let mut first = evacuation(
        "team-a/gpu-1",
        &[
            (0, Waiting),
            (20, Draining),
            (30, Draining),
            (50, Restarting),
            (90, Restarted),
        ],
    );
    first.impact.as_mut().unwrap().pods_stopped = Some(1);
    vec![
        Evacuation {
            drain: Some(drain(said)),
            ..first
        },
        evacuation(
            "team-a/gpu-2",
            &[
                (0, Waiting),
                (60, Draining),
                (70, Restarting),
                (120, Restarted),
            ],
        ),
        evacuation(
            &format!("team-b{said}/web-1{said}"),
            &[(0, Submitted), (10, Migrating), (40, Migrated)],
        ),
    ]
}

pub fn host(said: &str) -> HostStatus {
    HostStatus {
        infra: "infra".into(),
        name: "host-1".into(),
        cordoned: Some(true),
        vm_count: 2,
        vms: vec![vm("team-a/gpu-1"), vm("team-a/web-1")],
        other_vm_count: 1,
        other_vms: vec![vm("other/desktop")],
        evacuations: vec![draining(said)],
        ..HostStatus::default()
    }
}

pub fn plan(said: &str) -> PlanResponse {
    let planned = |name, action: PlannedAction| PlannedVm {
        vm: Some(vm(name)),
        action: action.into(),
        message: said.into(),
        drain: Some(drain(said)),
        warnings: vec![said.into()],
        ..PlannedVm::default()
    };
    let longest = Some(prost_types::Duration {
        seconds: 1800,
        nanos: 0,
    });
    PlanResponse {
        vms: vec![
            PlannedVm {
                longest,
                ..planned("team-a/web-1", PlannedAction::Migrate)
            },
            PlannedVm {
                round: 2,
                ..planned("team-a/gpu-1", PlannedAction::Restart)
            },
        ],
        other_vms: vec![vm("other/desktop")],
        ..PlanResponse::default()
    }
}

fn every_view(said: &str, screen: &Screen) -> Vec<String> {
    let agent = Agent {
        name: said.into(),
        message: said.into(),
        pause: Some(order(said)),
        ..Agent::default()
    };
    let finding = Finding {
        check: "vms".into(),
        error: true,
        subject: said.into(),
        message: said.into(),
        fix: said.into(),
    };
    let mut busy = host(said);
    busy.name = said.into();
    busy.evacuations.extend(history(said));
    let views = [
        plan::view(&plan(said), screen),
        status::one(&busy, at(100), screen),
        status::all(&[busy], screen),
        explain::view(&draining(said), &history(said), at(100), screen),
        report::view(&Report::of_guest(history(said), at(500)), screen),
        agents::view(
            &ListAgentsResponse {
                agents: vec![agent],
                now: None,
            },
            screen,
        ),
        terminal::draw(&Chart::of(&history(said), at(500)).unwrap(), screen),
        doctor::view(&["vms"], &[finding], screen),
    ];
    views.iter().map(|lines| text(lines)).collect()
}

#[test]
fn no_view_lets_a_tenants_text_steer_the_terminal() {
    for view in every_view(HOSTILE, &screen(None)) {
        assert!(is_harmless(&view) && view.contains("<script>"), "{view:?}");
    }
}

#[test]
fn every_view_fits_the_terminal_whatever_the_length_of_its_names() {
    for width in [60, 80, 160] {
        for said in [
            "x".repeat(253),
            "some words 日本語 ".repeat(20),
            "short".into(),
        ] {
            for view in every_view(&said, &screen(Some(width))) {
                assert!(
                    view.lines().all(|line| Line::from(line).width() <= width),
                    "{width}\n{view}"
                );
            }
        }
    }
}
