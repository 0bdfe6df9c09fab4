//! The decider's two gRPC services. The server has checked each caller's role by the time it is here.

mod agent_findings;
mod diagnose;
mod link;
mod maintenances;
mod names;
mod new_term;
mod orders;
mod plan;
mod plan_roll;
mod read;

use decant_core::record::OrderKind;
use decant_proto::v1::{
    agent_service_server::AgentService, decider_service_server::DeciderService, *,
};
use decant_runtime::{grpc::Peer, lease::Leadership};
use futures::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use self::{new_term::NewTerm, orders::Caller};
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
    new_term: NewTerm,
}

impl DeciderApi {
    pub fn new(handle: LeaderHandle, leadership: &Leadership) -> Self {
        Self {
            handle,
            new_term: NewTerm(leadership.state()),
            plans: Workers::new(PLANS_AT_ONCE),
        }
    }

    async fn read<Q: Clone + Send + 'static, A: Send + 'static>(
        &self,
        request: Request<Q>,
        read: fn(&Snapshot, Q) -> Result<A, Status>,
        is_partial: fn(&A) -> bool,
    ) -> Answer<A> {
        let request = request.into_inner();
        let answer = self.new_term.patiently(is_partial, move || {
            let request = request.clone();
            self.handle.read(move |snapshot| read(snapshot, request))
        });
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
        self.read(request, read::list_evacuations, |_| false).await
    }

    async fn get_evacuation(
        &self,
        request: Request<GetEvacuationRequest>,
    ) -> Answer<GetEvacuationResponse> {
        self.read(request, read::get_evacuation, |_| false).await
    }

    async fn watch_evacuations(
        &self,
        request: Request<WatchEvacuationsRequest>,
    ) -> Answer<Self::WatchEvacuationsStream> {
        let watch = || {
            let request = request.get_ref().clone();
            self.handle.read_with(
                |leader| leader.changes.subscribe(),
                |snapshot, changes| read::watch_evacuations(snapshot, changes, request),
            )
        };
        let stream = self.new_term.patiently(|_| false, watch);
        stream.await.map(Response::new)
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Answer<ListAgentsResponse> {
        self.read(request, read::list_agents, |_| false).await
    }

    async fn list_hosts(&self, request: Request<ListHostsRequest>) -> Answer<ListHostsResponse> {
        self.read(request, read::list_hosts, new_term::lacks_hosts)
            .await
    }

    async fn diagnose(&self, _: Request<DiagnoseRequest>) -> Answer<DiagnoseResponse> {
        let findings = self.new_term.patiently(new_term::lacks_agents, || {
            self.handle.read_with(
                |leader| leader.capk.coverage(),
                |snapshot, coverage| Ok(diagnose::diagnose(snapshot, &coverage)),
            )
        });
        findings.await.map(Response::new)
    }

    async fn get_effective_policy(
        &self,
        request: Request<GetEffectivePolicyRequest>,
    ) -> Answer<GetEffectivePolicyResponse> {
        self.read(request, read::get_effective_policy, |_| false)
            .await
    }

    async fn plan(&self, request: Request<PlanRequest>) -> Answer<PlanResponse> {
        let plan = || plan::plan(&self.handle, &self.plans, request.get_ref().clone());
        let plan = self.new_term.patiently(|_| false, plan);
        plan.await.map(Response::new)
    }

    async fn plan_roll(&self, request: Request<PlanRollRequest>) -> Answer<PlanRollResponse> {
        let plan = || plan_roll::plan(&self.handle, &self.plans, request.get_ref().clone());
        self.new_term
            .patiently(|_| false, plan)
            .await
            .map(Response::new)
    }

    async fn list_maintenances(
        &self,
        request: Request<ListMaintenancesRequest>,
    ) -> Answer<ListMaintenancesResponse> {
        self.read(request, maintenances::list, |_| false).await
    }

    async fn start_maintenance(
        &self,
        request: Request<StartMaintenanceRequest>,
    ) -> Answer<StartMaintenanceResponse> {
        let (by, request) = (Peer::of(&request)?.to_string(), request.into_inner());
        let start = || maintenances::start(&self.handle, request.clone());
        let it = self.new_term.patiently(|_| false, start).await?;
        tracing::info!(
            maintenance = it.name,
            by,
            "an operator has started a maintenance"
        );
        Ok(Response::new(StartMaintenanceResponse {
            maintenance: Some(it),
        }))
    }

    async fn pause_maintenance(
        &self,
        request: Request<PauseMaintenanceRequest>,
    ) -> Answer<PauseMaintenanceResponse> {
        let (by, paused) = (Peer::of(&request)?.to_string(), request.get_ref().paused);
        let it = maintenances::pause(&self.handle, request.into_inner()).await?;
        tracing::info!(
            maintenance = it.name,
            by,
            paused,
            "an operator has paused or resumed a maintenance"
        );
        Ok(Response::new(PauseMaintenanceResponse {
            maintenance: Some(it),
        }))
    }

    async fn release_host(
        &self,
        request: Request<ReleaseHostRequest>,
    ) -> Answer<ReleaseHostResponse> {
        let caller = Caller::of(&request, &request.get_ref().reason)?;
        let it = maintenances::release(&self.handle, caller, request.into_inner()).await?;
        Ok(Response::new(ReleaseHostResponse {
            maintenance: Some(it),
        }))
    }

    async fn cancel_maintenance(
        &self,
        request: Request<CancelMaintenanceRequest>,
    ) -> Answer<CancelMaintenanceResponse> {
        let by = Peer::of(&request)?.to_string();
        let it = maintenances::cancel(&self.handle, request.into_inner().name).await?;
        tracing::info!(
            maintenance = it.name,
            by,
            "an operator has cancelled a maintenance"
        );
        Ok(Response::new(CancelMaintenanceResponse {
            maintenance: Some(it),
        }))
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
