//! What one event costs the core, in a fleet of 1,000 VMIs and in one of 10,000.
//!
//! Both fleets get the same events, spread over all their VMs: changes to VMs and nodes that
//! concern no evacuation, and whole migrations from the mark to the end, with each write's answer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use decant_core::{
    Core, GuestId, Input, Settings, VmId, Written,
    record::Phase,
    view::{InfraUpdate, Node, Owner, Vm, Vmi},
};
use jiff::Timestamp;

use super::{Row, percentile};

const MIGRATIONS: usize = 1000;
const RUNS: usize = 7;

fn guest(index: usize) -> GuestId {
    GuestId {
        namespace: format!("tenant-{}", index / 10).into(),
        name: "guest".into(),
    }
}

fn vm(index: usize, host: usize, marked: bool) -> (VmId, Option<Vm>) {
    let host = Some(format!("host-{host}").into());
    let vmi = Vmi {
        uid: format!("uid-{index}").into(),
        mark: host.clone().filter(|_| marked),
        host,
        ready: true,
        ..Vmi::default()
    };
    let id = VmId {
        infra: "infra".into(),
        namespace: guest(index).namespace,
        name: format!("vm-{index}").into(),
    };
    (
        id,
        Some(Vm {
            guest: Some(guest(index)),
            owner: Owner::Active,
            vmi: Some(vmi),
            ..Vm::default()
        }),
    )
}

fn node(index: usize) -> (decant_core::NodeName, Option<Node>) {
    (
        format!("vm-{index}").into(),
        Some(Node {
            ready: true,
            ..Node::default()
        }),
    )
}

fn cost_of_an_event(vms: usize) -> Result<Duration> {
    let now = Timestamp::now();
    let mut core = Core::new(Settings::default(), 1, Vec::new(), now);
    let update = |vms| InfraUpdate {
        vms,
        ..InfraUpdate::default()
    };
    core.apply(
        Input::InfraSnapshot(
            "infra".into(),
            update((0..vms).map(|index| vm(index, index / 20, false)).collect()),
        ),
        now,
    );
    for first in (0..vms).step_by(10) {
        core.apply(
            Input::GuestSnapshot(guest(first), (first..first + 10).map(node).collect()),
            now,
        );
    }
    core.reconcile(now);

    let mut inputs: Vec<_> = (0..vms)
        .step_by(vms / MIGRATIONS)
        .flat_map(|index| {
            let change = |host, marked| {
                Input::InfraUpdate("infra".into(), update(vec![vm(index, host, marked)]))
            };
            let host = index / 20;
            [
                change(host, false),
                Input::GuestUpdate(guest(index), vec![node(index)]),
                change(host, true),
                change(host + 1, false),
            ]
        })
        .rev()
        .collect();
    let (start, mut events) = (Instant::now(), 0);
    while let Some(input) = inputs.pop() {
        core.apply(input, now);
        inputs.extend(
            core.reconcile(now)
                .writes
                .into_iter()
                .map(|record| Input::Written(record.id, Written::Stored)),
        );
        events += 1;
    }
    let took = start.elapsed();
    ensure!(
        core.records()
            .filter(|record| record.status.phase == Phase::Migrated)
            .count()
            == MIGRATIONS
    );
    Ok(took / events)
}

pub(super) fn run() -> Result<Vec<Row>> {
    let (mut small, mut large) = (vec![], vec![]);
    for _ in 0..RUNS {
        small.push(cost_of_an_event(1000)?);
        large.push(cost_of_an_event(10_000)?);
    }
    let (small, large) = (percentile(&small, 0.5), percentile(&large, 0.5));
    let ratio = large.div_duration_f64(small);
    Ok(vec![Row::new(
        "one event in the core, at 1,000 and at 10,000 VMIs",
        format!("{small:.1?} and {large:.1?}: {ratio:.2}×"),
        "flat (a scan would be 10×)",
        ratio < 1.5,
    )])
}
