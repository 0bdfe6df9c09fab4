//! The PlanRoll call: have every host surveyed, then let the roll's own planner order them.

use decant_core::maintenance::Spec;
use decant_proto::v1::{self as pb, answer, question};
use futures::{StreamExt, stream};
use tokio::time::Instant;
use tonic::Status;

use super::{
    names,
    plan::{ANSWER_WAIT, QUESTIONS_AT_ONCE, WRONG_ANSWER, answer_by},
};
use crate::{
    leader::{LeaderHandle, Snapshot, Workers, roster::Subject},
    wire::{inbound, maintenance},
};

pub async fn plan(
    handle: &LeaderHandle,
    planners: &Workers,
    request: pb::PlanRollRequest,
) -> Result<pb::PlanRollResponse, Status> {
    let max_parallel = Some(request.max_parallel.trim()).filter(|it| !it.is_empty());
    let spec = Spec {
        max_parallel: max_parallel.map(Into::into),
        ..Spec::default()
    };
    spec.places(1).map_err(Status::invalid_argument)?;
    let planner = planners.acquire().await?;
    let look = handle.read(move |Snapshot { core, .. }| {
        let infra = names::infra(core, &request.infra)
            .map_err(|status| names::unless_unseen(core, &request.infra, status))?;
        let hosts = core.vm_hosts(&infra).map_err(Status::failed_precondition)?;
        Ok((infra, hosts))
    });
    let (infra, hosts) = look.await?;
    let (mailbox, until) = (handle.mailbox().await?, Instant::now() + ANSWER_WAIT);
    let surveys = stream::iter(hosts).map(async |host| {
        let agent = Subject::Infra(host.infra.clone());
        let question = pb::Question {
            subject: Some(question::Subject::Survey(host.name.to_string())),
            ..pb::Question::default()
        };
        let asked = mailbox.ask(|leader| leader.question(agent, question)).await;
        let survey = answer_by(until, asked)
            .await
            .and_then(|answer| match answer {
                answer::Result::Survey(survey) => Ok(inbound::survey(&host.infra, &survey)),
                _ => Err(WRONG_ANSWER.to_owned()),
            });
        (host, survey)
    });
    let surveys = surveys.buffer_unordered(QUESTIONS_AT_ONCE).collect().await;
    let Snapshot { core, clock, .. } = mailbox.ask(|leader| leader.snapshot()).await?;
    let forecast = move || {
        let now = clock.now();
        let plan = core
            .plan_roll(&spec, &surveys, now)
            .map_err(Status::invalid_argument)?;
        Ok(maintenance::roll_plan(&infra, plan, now))
    };
    planner.run(forecast).await
}
