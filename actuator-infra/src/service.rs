//! `InfraActuatorService`: shows people what the actuator sees and has been told to do.

use std::time::Duration;

use decant_proto::v1::{
    GetInfraStateRequest, GetInfraStateResponse, LinkState,
    infra_actuator_service_server::InfraActuatorService,
};
use decant_runtime::k8s::Key;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::{Request, Response, Status};

use crate::{
    command::Commands,
    host::Hosts,
    view::{Entry, View},
};

const QUEUE: usize = 8;
/// The agent answers between two events, unless the decider has stopped reading from it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// A call that waits for the agent, which owns the state.
pub struct StateRequest {
    request: GetInfraStateRequest,
    reply: oneshot::Sender<GetInfraStateResponse>,
}

impl StateRequest {
    pub fn answer(self, view: &View, commands: &Commands, hosts: &Hosts) {
        let GetInfraStateRequest { host, namespace } = self.request;
        let wanted = |key: &Key, entry: &Entry| {
            let on_host = entry.vmi.as_ref().is_some_and(|vmi| vmi.state.host == host);
            entry.is_marked()
                || commands.has(key)
                || key.namespace == namespace
                || (on_host && !host.is_empty())
        };
        let mut vms: Vec<_> = view.describe_vms(wanted).collect();
        vms.sort_by_cached_key(|vm| vm.name.as_ref().map(ToString::to_string));
        // The caller may have given up.
        let _ = self.reply.send(GetInfraStateResponse {
            partial: view.partial().unwrap_or_default().to_owned(),
            cluster: Some(view.cluster().clone()),
            hosts: view.describe_hosts(),
            vm_count: view.vm_count().try_into().unwrap_or(u32::MAX),
            vms,
            tasks: [commands.describe(), hosts.describe()].concat(),
            ..GetInfraStateResponse::default()
        });
    }
}

pub struct Service {
    infra: String,
    link: watch::Receiver<LinkState>,
    requests: mpsc::Sender<StateRequest>,
}

impl Service {
    pub fn new(
        infra: String,
        link: watch::Receiver<LinkState>,
    ) -> (Self, mpsc::Receiver<StateRequest>) {
        let (requests, receiver) = mpsc::channel(QUEUE);
        (
            Self {
                infra,
                link,
                requests,
            },
            receiver,
        )
    }
}

#[tonic::async_trait]
impl InfraActuatorService for Service {
    async fn get_infra_state(
        &self,
        request: Request<GetInfraStateRequest>,
    ) -> Result<Response<GetInfraStateResponse>, Status> {
        let (reply, answer) = oneshot::channel();
        let ask = async {
            self.requests
                .send(StateRequest {
                    request: request.into_inner(),
                    reply,
                })
                .await
                .ok()?;
            answer.await.ok()
        };
        let state = tokio::time::timeout(ANSWER_TIMEOUT, ask)
            .await
            .ok()
            .flatten();
        let state = state.ok_or_else(|| Status::unavailable("the actuator is busy or stopping"))?;
        let link = Some(self.link.borrow().clone());
        Ok(Response::new(GetInfraStateResponse {
            infra: self.infra.clone(),
            link,
            ..state
        }))
    }
}
