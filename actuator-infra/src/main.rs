//! Reports an infra cluster's VMs to the decider, and migrates or restarts them at its command.
//!
//! [`feed`] watches, [`view`] turns their changes into observations, [`command`] makes the calls
//! for VMs and [`host`] those for hosts, and [`agent`] joins them to the link. Nothing is kept on disk.

mod agent;
mod api;
mod background;
mod command;
mod feed;
mod host;
mod objects;
mod preflight;
mod room;
mod service;
mod view;

use std::process::ExitCode;

use clap::value_parser;
use decant_proto::v1::infra_actuator_service_server::InfraActuatorServiceServer;
use decant_runtime::{Process, flags, grpc, identity::Identity, k8s, link};
use tonic::service::Routes;

use crate::view::{Limits, View};

const RULES: &[grpc::Rule] = &[("/decant.v1.InfraActuatorService/", grpc::READERS)];

/// Migrates and restarts the KubeVirt VMs of one infra cluster at the decider's command
#[derive(Debug, clap::Parser)]
#[command(name = "decant-actuator-infra", version)]
struct Flags {
    /// The name of this infra cluster
    #[arg(long, env = "DECANT_INFRA", value_name = "NAME", value_parser = infra_name)]
    infra: String,

    /// Serve only this namespace, with nothing but a Role in it; may be repeated [default: all]
    #[arg(long, env = "DECANT_WATCH_NAMESPACE", value_name = "NS", value_parser = dns_label)]
    #[arg(value_delimiter = ',')]
    watch_namespace: Vec<String>,

    /// How many migrations KubeVirt runs at once; used when its CR cannot be read
    #[arg(long, env = "DECANT_MIGRATIONS_PER_CLUSTER", value_name = "N")]
    #[arg(default_value_t = Limits::KUBEVIRT.per_cluster, value_parser = value_parser!(u32).range(1..))]
    migrations_per_cluster: u32,

    /// How many of them it runs from one host; used when its CR cannot be read
    #[arg(long, env = "DECANT_MIGRATIONS_PER_HOST", value_name = "N")]
    #[arg(default_value_t = Limits::KUBEVIRT.per_host, value_parser = value_parser!(u32).range(1..))]
    migrations_per_host: u32,

    /// A host with a taint of this key counts as cordoned; may be repeated. KubeVirt's, Karpenter's
    /// and the cluster autoscaler's always do
    #[arg(long, env = "DECANT_DRAIN_TAINT", value_name = "KEY", value_parser = taint_key)]
    #[arg(value_delimiter = ',')]
    drain_taint: Vec<String>,

    #[command(flatten)]
    link: link::Flags,

    #[command(flatten)]
    service: flags::Service,
}

impl AsRef<flags::Service> for Flags {
    fn as_ref(&self) -> &flags::Service {
        &self.service
    }
}

/// The name has to fit in a certificate.
fn infra_name(text: &str) -> Result<String, &'static str> {
    match format!("infra/{text}").parse() {
        Ok(Identity::Infra(name)) => Ok(name),
        _ => Err("expected a short name of letters, digits, dots and hyphens"),
    }
}

fn dns_label(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    ((1..=63).contains(&text.len()) && text.chars().all(allowed) && text.trim_matches('-') == text)
        .then(|| text.to_owned())
        .ok_or("expected up to 63 lower-case letters, digits and inner hyphens")
}

fn taint_key(text: &str) -> Result<String, &'static str> {
    let is_name = |part: &str| {
        part.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && part.starts_with(char::is_alphanumeric)
            && part.ends_with(char::is_alphanumeric)
    };
    (text.splitn(2, '/').all(is_name).then(|| text.to_owned()))
        .ok_or("expected a taint's key, such as example.com/draining, with no value or effect")
}

fn main() -> ExitCode {
    decant_runtime::main(run)
}

async fn run(flags: Flags, process: Process) -> anyhow::Result<()> {
    let security = flags.service.transport.security()?;
    let client = k8s::client(flags.service.kubeconfig.as_deref()).await?;
    let dialer = link::Dialer::start(&flags.link, &security, &client, &process)?;
    let (sources, changes) = feed::start(&client, &flags.watch_namespace, &process.readiness);
    let listener = process.listen(&flags.service, flags::INFRA_PORT)?;

    let limits = Limits {
        per_cluster: flags.migrations_per_cluster,
        per_host: flags.migrations_per_host,
    };
    let link = dialer.link(link::Subject::Infra(flags.infra.clone()));
    let (service, requests) = service::Service::new(flags.infra, link.state());
    let routes = Routes::new(InfraActuatorServiceServer::new(service));
    grpc::Server::new(routes, RULES, security)
        .start(listener, &process)
        .await?;

    let agent = agent::Agent::new(
        View::new(sources, limits, flags.drain_taint),
        client,
        &process.metrics,
    );
    // As a task, a mark passes from the watch to the link without a change of thread.
    let work = agent.run(link, changes, requests);
    tokio::spawn(process.shutdown.clone().run_until_cancelled_owned(work)).await?;
    Ok(())
}
