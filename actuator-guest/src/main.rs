//! Cordons, drains and uncordons guest nodes at the decider's command.

mod cluster;
mod discover;
mod drain;
mod flags;
mod guest;
mod metrics;
mod node;
mod questions;
mod service;
mod task;

use std::process::ExitCode;

use decant_runtime::{Process, flags::GUEST_PORT, k8s, link::Dialer};
use futures::FutureExt;

use crate::{flags::Flags, guest::Agent, metrics::Metrics, service::Guests};

fn main() -> ExitCode {
    decant_runtime::main(run)
}

async fn run(flags: Flags, process: Process) -> anyhow::Result<()> {
    flags.check()?;
    let security = flags.service.transport.security()?;
    let client = k8s::client(flags.service.kubeconfig.as_deref()).await?;
    let agent = Agent {
        dialer: Dialer::start(&flags.link, &security, &client, &process)?,
        metrics: Metrics::new(&process.metrics),
        guests: Guests::default(),
        drain: decant_drain::Settings {
            kind: decant_drain::Kind::GuestNode,
            own_pod: flags.own_pod,
            patience: flags.stuck_pod_timeout.try_into()?,
        },
    };
    let server = agent.guests.server(security);
    let work = match flags.guest {
        Some(guest) => {
            let ready = process.readiness.condition("nodes");
            agent.serve(guest.to_string(), client, Some(ready)).boxed()
        }
        None => discover::run(agent, client, &flags.discover_namespace, &process).boxed(),
    };
    server
        .start(process.listen(&flags.service, GUEST_PORT)?, &process)
        .await?;
    process.background(work);
    process.shutdown.cancelled().await;
    Ok(())
}
