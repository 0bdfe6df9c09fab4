//! The decider's two gRPC services. The server has checked each caller's role by the time it is here.

mod diagnose;
mod link;
mod names;
mod orders;
mod plan;
mod read;

use decant_core::record::OrderKind;
use decant_proto::v1::{
    agent_service_server::AgentService, decider_service_server::DeciderService, *,
};
use futures::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use self::orders::Caller;
use crate::{
    leader::{LeaderHandle, Snapshot, Workers},
    server::Renewer,
};

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// Each plan plays a whole drain out on a copy of the core. Further ones wait their turn.
const PLANS_AT_ONCE: usize = 2;

pub struct AgentApi {
    handle: LeaderHandle,
    renewer: Renewer,
}

impl AgentApi {
    pub fn new(handle: LeaderHandle, renewer: Renewer) -> Self {
        Self { handle, renewer }
    }
}

#[tonic::async_trait]
impl AgentService for AgentApi {
    type LinkStream = Stream<LinkResponse>;

    async fn link(&self, request: Request<Streaming<LinkRequest>>) -> Answer<Self::LinkStream> {
        link::open(self.handle.mailbox().await?, request).map(Response::new)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Answer<RenewResponse> {
        self.renewer.renew(request)
    }
}

pub struct DeciderApi {
    handle: LeaderHandle,
    plans: Workers,
}

impl DeciderApi {
    pub fn new(handle: LeaderHandle) -> Self {
        Self {
            handle,
            plans: Workers::new(PLANS_AT_ONCE),
        }
    }

    async fn read<Q: Send + 'static, A: Send + 'static>(
        &self,
        request: Request<Q>,
        read: fn(&Snapshot, Q) -> Result<A, Status>,
    ) -> Answer<A> {
        let request = request.into_inner();
        let answer = self.handle.read(move |snapshot| read(snapshot, request));
        answer.await.map(Response::new)
    }
}

#[tonic::async_trait]
impl DeciderService for DeciderApi {
    type WatchEvacuationsStream = Stream<WatchEvacuationsResponse>;

    async fn list_evacuations(
        &self,
        request: Request<ListEvacuationsRequest>,
    ) -> Answer<ListEvacuationsResponse> {
        self.read(request, read::list_evacuations).await
    }

    async fn get_evacuation(
        &self,
        request: Request<GetEvacuationRequest>,
    ) -> Answer<GetEvacuationResponse> {
        self.read(request, read::get_evacuation).await
    }

    async fn watch_evacuations(
        &self,
        request: Request<WatchEvacuationsRequest>,
    ) -> Answer<Self::WatchEvacuationsStream> {
        let stream = self.handle.read_with(
            |leader| leader.changes.subscribe(),
            |snapshot, changes| read::watch_evacuations(snapshot, changes, request.into_inner()),
        );
        stream.await.map(Response::new)
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Answer<ListAgentsResponse> {
        self.read(request, read::list_agents).await
    }

    async fn list_hosts(&self, request: Request<ListHostsRequest>) -> Answer<ListHostsResponse> {
        self.read(request, read::list_hosts).await
    }

    async fn diagnose(&self, _: Request<DiagnoseRequest>) -> Answer<DiagnoseResponse> {
        let findings = self.handle.read_with(
            |leader| leader.capk.coverage(),
            |snapshot, coverage| Ok(diagnose::diagnose(snapshot, &coverage)),
        );
        findings.await.map(Response::new)
    }

    async fn plan(&self, request: Request<PlanRequest>) -> Answer<PlanResponse> {
        plan::plan(&self.handle, &self.plans, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Answer<CancelResponse> {
        let CancelRequest { target, reason } = request.get_ref();
        let evacuation = Caller::of(&request, reason)?
            .order(&self.handle, target, OrderKind::Cancel)
            .await?;
        Ok(Response::new(CancelResponse {
            evacuation: Some(evacuation),
        }))
    }

    async fn force(&self, request: Request<ForceRequest>) -> Answer<ForceResponse> {
        let ForceRequest {
            target,
            reason,
            skip_drain,
        } = request.get_ref();
        if reason.trim().is_empty() {
            return Err(Status::invalid_argument(
                "a force needs a reason, which is stored with it",
            ));
        }
        let action = if *skip_drain {
            OrderKind::ForceWithoutDrain
        } else {
            OrderKind::Force
        };
        let evacuation = Caller::of(&request, reason)?
            .order(&self.handle, target, action)
            .await?;
        Ok(Response::new(ForceResponse {
            evacuation: Some(evacuation),
        }))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Answer<ReleaseResponse> {
        let ReleaseRequest { target, reason } = request.get_ref();
        let evacuation = Caller::of(&request, reason)?
            .order(&self.handle, target, OrderKind::Release)
            .await?;
        Ok(Response::new(ReleaseResponse {
            evacuation: Some(evacuation),
        }))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> Answer<PauseResponse> {
        let PauseRequest { infra, reason } = request.get_ref();
        let (infra, order) = Caller::of(&request, reason)?
            .control(&self.handle, infra, OrderKind::Pause)
            .await?;
        Ok(Response::new(PauseResponse {
            infra,
            order: Some(order),
        }))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<ResumeResponse> {
        let ResumeRequest { infra, reason } = request.get_ref();
        let (infra, order) = Caller::of(&request, reason)?
            .control(&self.handle, infra, OrderKind::Resume)
            .await?;
        Ok(Response::new(ResumeResponse {
            infra,
            order: Some(order),
        }))
    }
}
