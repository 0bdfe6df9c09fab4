//! Keeps the deadlines of evacuations and commands the actuators.
//!
//! The decisions are `decant_core`'s. `leader` runs that core for one term, between `store`, which
//! is Kubernetes, and `api`, which is gRPC. `server` decides who may call and which replica leads.

mod api;
mod clock;
mod flags;
mod leader;
mod providers;
mod server;
mod store;
mod wire;

use std::process::ExitCode;

use decant_proto::v1::{
    agent_service_server::AgentServiceServer, decider_service_server::DeciderServiceServer,
};
use decant_runtime::{Process, k8s};
use tonic::service::Routes;

use crate::{
    api::{AgentApi, DeciderApi},
    flags::{Flags, Subcommand},
    leader::LeaderRunner,
    server::Server,
};

fn main() -> ExitCode {
    decant_runtime::main(run)
}

async fn run(flags: Flags, process: Process) -> anyhow::Result<()> {
    if let Some(Subcommand::Crds { dir }) = &flags.command {
        return store::crd::write_all(dir);
    }
    let client = k8s::client(flags.service.kubeconfig.as_deref()).await?;
    store::crd::check_installed(&client, &flags.namespace).await?;
    let runner = LeaderRunner::new(client.clone(), &flags, &process);
    let Some(server) = Server::start(
        &flags.server,
        &flags.service,
        &flags.namespace,
        client,
        &process,
    )
    .await?
    else {
        return Ok(());
    };
    let leadership = server.leadership.clone();
    let agents = AgentServiceServer::new(AgentApi::new(runner.handle(), server.renewer.clone()));
    let operators = DeciderServiceServer::new(DeciderApi::new(runner.handle(), &leadership));
    server
        .serve(Routes::new(agents).add_service(operators))
        .await?;
    process
        .shutdown
        .run_until_cancelled(runner.run(leadership))
        .await;
    Ok(())
}
