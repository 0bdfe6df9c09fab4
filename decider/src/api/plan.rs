//! The Plan call: ask the agents what only they can see, then let a copy of the core play it out.

use std::{collections::BTreeSet, time::Duration};

use decant_core::{
    Core, HostId,
    plan::{self, PlannedAction},
};
use decant_proto::v1::{self as pb, answer, question};
use futures::{StreamExt, stream};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tonic::Status;

use super::names;
use crate::{
    leader::{LeaderHandle, Mailbox, Snapshot, Workers, roster::Subject},
    wire::{inbound, outbound},
};

/// The most hosts that one request may name.
const HOSTS: usize = 1000;
/// For all questions together, so that guests that do not answer cannot hold a plan up for long.
pub const ANSWER_WAIT: Duration = Duration::from_secs(20);
pub const QUESTIONS_AT_ONCE: usize = 32;
pub const WRONG_ANSWER: &str = "the agent answered another question";

pub async fn plan(
    handle: &LeaderHandle,
    planners: &Workers,
    request: pb::PlanRequest,
) -> Result<pb::PlanResponse, Status> {
    match request.hosts.len() {
        0 => return Err(Status::invalid_argument("name at least one host")),
        1..=HOSTS => {}
        count => {
            return Err(Status::invalid_argument(format!(
                "a plan may name {HOSTS} hosts at most, and this one names {count}"
            )));
        }
    }
    let planner = planners.acquire().await?;
    let look = handle.read(move |Snapshot { core, .. }| {
        let hosts = names::hosts(core, &request.hosts)?;
        let others = other_vms(core, &hosts)?;
        Ok((core.subjects(&hosts), others, hosts))
    });
    let (subjects, other_vms, hosts) = look.await?;
    let mailbox = handle.mailbox().await?;
    let until = Instant::now() + ANSWER_WAIT;
    let subjects = stream::iter(subjects)
        .map(|subject| inquire(&mailbox, subject, &hosts, until))
        .buffer_unordered(QUESTIONS_AT_ONCE)
        .collect()
        .await;
    let Snapshot { core, clock, .. } = mailbox.ask(|leader| leader.snapshot()).await?;
    let (unhandled, now) = (unhandled(&core, &hosts), clock.now());
    let plan = planner.run(move || Ok(core.plan(subjects, now)));
    let plan = plan.await?;

    let longest: Option<Vec<_>> = plan.iter().map(|planned| planned.longest).collect();
    Ok(pb::PlanResponse {
        blocked: !unhandled.is_empty()
            || plan.iter().any(|planned| {
                planned.action == PlannedAction::Blocked || !planned.errors.is_empty()
            }),
        longest: longest.map(|all| outbound::duration(all.into_iter().max().unwrap_or_default())),
        vms: plan.into_iter().map(outbound::planned).collect(),
        other_vms,
        unhandled,
        now: Some(decant_proto::timestamp(now)),
    })
}

/// The VMs on `hosts` that are not Decant's. Fails if it is not known what is on one.
fn other_vms(core: &Core, hosts: &BTreeSet<HostId>) -> Result<Vec<pb::VmName>, Status> {
    let mut others = Vec::new();
    for id in hosts {
        let host = core.host(id);
        if host.stale {
            return Err(Status::failed_precondition(format!(
                "the actuator of infra cluster {} is away, so what is on {} is not known",
                id.infra, id.name
            )));
        }
        others.extend(host.other_vms.into_iter().map(outbound::vm_name));
    }
    Ok(others)
}

pub async fn answer_by(
    until: Instant,
    asked: Result<oneshot::Receiver<answer::Result>, Status>,
) -> Result<answer::Result, String> {
    match timeout_at(until, asked.map_err(|status| status.message().to_owned())?).await {
        Ok(Ok(answer::Result::Error(cause))) => Err(inbound::message(&cause)),
        Ok(Ok(result)) => Ok(result),
        _ => Err("the agent did not answer".to_owned()),
    }
}

fn unhandled(core: &Core, hosts: &BTreeSet<HostId>) -> Vec<pb::UnhandledVm> {
    let others = hosts.iter().flat_map(|host| {
        core.host(host)
            .other_vms
            .into_iter()
            .map(move |vm| (host, vm))
    });
    let unhandled = others.filter_map(|(host, vm)| {
        let how = core.unhandled(vm)?;
        Some(pb::UnhandledVm {
            vm: Some(outbound::vm_name(vm)),
            host: host.name.to_string(),
            message: how.message().to_owned(),
            fix: how.fix().to_owned(),
        })
    });
    unhandled.collect()
}

async fn inquire(
    mailbox: &Mailbox,
    mut subject: plan::Subject,
    hosts: &BTreeSet<HostId>,
    until: Instant,
) -> plan::Subject {
    let ask = async |agent: Subject, about: question::Subject, leaving: Vec<String>| {
        let (vm, guest) = (subject.vm.clone(), subject.guest.clone());
        let answer = mailbox
            .ask(move |leader| {
                let drain_rules = match (&about, leader.core.machine_of(&vm)) {
                    (question::Subject::Drain(_), Some(machine)) => {
                        leader.capk.drain_rules(&guest, &machine)
                    }
                    _ => Vec::new(),
                };
                leader.question(
                    agent,
                    pb::Question {
                        id: 0,
                        subject: Some(about),
                        leaving,
                        drain_rules,
                    },
                )
            })
            .await;
        answer_by(until, answer).await
    };
    let preflight = async {
        let leaving = hosts.iter().filter(|host| host.infra == subject.vm.infra);
        match ask(
            Subject::Infra(subject.vm.infra.clone()),
            question::Subject::WayBack(outbound::vm_name(&subject.vm)),
            leaving.map(|host| host.name.to_string()).collect(),
        )
        .await?
        {
            answer::Result::WayBack(way) => Ok(inbound::preflight(&way)),
            _ => Err(WRONG_ANSWER.to_owned()),
        }
    };
    let drain = async {
        let Some(node) = &subject.node else {
            return subject.drain.clone();
        };
        match ask(
            Subject::Guest(subject.guest.clone()),
            question::Subject::Drain(node.to_string()),
            Vec::new(),
        )
        .await?
        {
            answer::Result::Drain(drain) => Ok(inbound::progress(&drain)),
            _ => Err(WRONG_ANSWER.to_owned()),
        }
    };
    (subject.preflight, subject.drain) = tokio::join!(preflight, drain);
    subject
}
