//! The Plan call: ask the agents what only they can see, then let a copy of the core play it out.

use std::{collections::BTreeSet, time::Duration};

use decant_core::{
    HostId,
    plan::{self, PlannedAction},
};
use decant_proto::v1::{self as pb, answer, question};
use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::names;
use crate::{
    leader::{Leader, Mailbox, agents::Subject},
    wire::{inbound, outbound},
};

/// For all questions together, so that guests that do not answer cannot hold a plan up for long.
const ANSWER_WAIT: Duration = Duration::from_secs(20);
const QUESTIONS_AT_ONCE: usize = 32;
const WRONG_ANSWER: &str = "the agent answered another question";

/// `turn` is held until the work has ended, even if the caller leaves before that.
pub async fn plan(
    mailbox: Mailbox,
    request: pb::PlanRequest,
    turn: impl Send + 'static,
) -> Result<pb::PlanResponse, Status> {
    if request.hosts.is_empty() {
        return Err(Status::invalid_argument("name at least one host"));
    }
    let look = move |leader: &mut Leader| {
        let core = &leader.core;
        let hosts: BTreeSet<_> = request
            .hosts
            .iter()
            .map(|host| names::host(core, host))
            .collect::<Result<_, _>>()?;
        if let Some(host) = hosts.iter().find(|host| core.host(host).stale) {
            return Err(Status::failed_precondition(format!(
                "the actuator of infra cluster {} is away, so what is on {} is not known",
                host.infra, host.name
            )));
        }
        let others: Vec<_> = hosts
            .iter()
            .flat_map(|host| core.host(host).other_vms)
            .map(outbound::vm_name)
            .collect();
        Ok((core.subjects(&hosts), others, hosts))
    };
    let (subjects, other_vms, hosts) = mailbox.ask(look).await??;
    let until = Instant::now() + ANSWER_WAIT;
    let subjects = stream::iter(subjects)
        .map(|subject| inquire(&mailbox, subject, &hosts, until))
        .buffer_unordered(QUESTIONS_AT_ONCE)
        .collect()
        .await;
    let (core, now) = mailbox
        .ask(|leader| (leader.core.clone(), leader.clock.now()))
        .await?;
    let plan = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        core.plan(subjects, now)
    })
    .await
    .map_err(|error| Status::internal(error.to_string()))?;

    let longest: Option<Vec<_>> = plan.iter().map(|planned| planned.longest).collect();
    Ok(pb::PlanResponse {
        blocked: plan
            .iter()
            .any(|planned| planned.action == PlannedAction::Blocked || !planned.errors.is_empty()),
        longest: longest.map(|all| outbound::duration(all.into_iter().max().unwrap_or_default())),
        vms: plan.into_iter().map(outbound::planned).collect(),
        other_vms,
    })
}

async fn inquire(
    mailbox: &Mailbox,
    mut subject: plan::Subject,
    hosts: &BTreeSet<HostId>,
    until: Instant,
) -> plan::Subject {
    let ask = async |agent: Subject, about: question::Subject, leaving: Vec<String>| {
        let answer = mailbox
            .ask(|leader| leader.question(agent, about, leaving))
            .await
            .map_err(|status| status.message().to_owned())?;
        match timeout_at(until, answer).await {
            Ok(Ok(answer::Result::Error(cause))) => Err(inbound::message(&cause)),
            Ok(Ok(result)) => Ok(result),
            _ => Err("the agent did not answer".to_owned()),
        }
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
