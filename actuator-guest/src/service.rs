//! `GuestActuatorService`: shows people what the actuator sees and what it has been told to do.

use std::collections::BTreeMap;

use decant_proto::v1::{
    Command, GetGuestStateRequest, GetGuestStateResponse, GuestState, LinkState, Report, Task,
    guest_actuator_service_server::{GuestActuatorService, GuestActuatorServiceServer},
};
use decant_runtime::{
    grpc::{READERS, Rule, Server},
    tls::Security,
};
use tokio::sync::watch;
use tonic::{Request, Response, Status, service::Routes};

use crate::cluster::Nodes;

const RULES: &[Rule] = &[("/decant.v1.GuestActuatorService/", READERS)];

/// What one guest shows of itself.
#[derive(Default)]
pub struct Published {
    pub link: Option<watch::Receiver<LinkState>>,
    /// Why the view is incomplete.
    pub partial: Option<String>,
    pub nodes: Option<watch::Receiver<Nodes>>,
    /// The current commands by key, each with its latest report.
    pub tasks: BTreeMap<String, (Command, watch::Receiver<Report>)>,
}

impl Published {
    fn state(&self, guest: &str) -> GuestState {
        let nodes = self.nodes.as_ref().map(|nodes| {
            nodes
                .borrow()
                .values()
                .map(|node| node.seen.clone())
                .collect()
        });
        let tasks = self.tasks.values().map(|(command, report)| Task {
            command: Some(command.clone()),
            report: Some(report.borrow().clone()),
        });
        GuestState {
            guest: guest.to_owned(),
            link: self.link.as_ref().map(|link| link.borrow().clone()),
            partial: self.partial.clone().unwrap_or_default(),
            nodes: nodes.unwrap_or_default(),
            tasks: tasks.collect(),
        }
    }
}

/// The guests of this process, by NAMESPACE/NAME.
#[derive(Clone, Default)]
pub struct Guests(watch::Sender<BTreeMap<String, watch::Receiver<Published>>>);

impl Guests {
    pub fn publish(&self, guest: &str, published: watch::Receiver<Published>) {
        self.0
            .send_modify(|guests| drop(guests.insert(guest.to_owned(), published)));
    }

    pub fn forget(&self, guest: &str) {
        self.0.send_modify(|guests| drop(guests.remove(guest)));
    }

    pub fn server(&self, security: Security) -> Server {
        Server::new(
            Routes::new(GuestActuatorServiceServer::new(self.clone())),
            RULES,
            security,
        )
    }
}

#[tonic::async_trait]
impl GuestActuatorService for Guests {
    async fn get_guest_state(
        &self,
        request: Request<GetGuestStateRequest>,
    ) -> Result<Response<GetGuestStateResponse>, Status> {
        let wanted = request.into_inner().guest;
        let all = self.0.borrow();
        let chosen = all
            .iter()
            .filter(|(guest, _)| wanted.is_empty() || **guest == wanted);
        let guests: Vec<_> = chosen
            .map(|(guest, published)| published.borrow().state(guest))
            .collect();
        if guests.is_empty() && !wanted.is_empty() {
            return Err(Status::not_found(format!(
                "this actuator does not serve {wanted:?}; leave the guest empty to list those it does"
            )));
        }
        Ok(Response::new(GetGuestStateResponse { guests }))
    }
}
