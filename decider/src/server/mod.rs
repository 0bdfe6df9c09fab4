//! What stands between the network and the decider's work: its certificate, who may call what,
//! and which replica answers.

mod authority;
mod issue;

use std::time::Duration;

use decant_runtime::{
    Process,
    connect::Address,
    flags,
    grpc::{self, READERS, Rule},
    http::Condition,
    identity::Role,
    lease::{self, Election, Leadership},
    revocation::{self, Revoked},
    tls::Security,
};
use kube::Client;
use tokio::{net::TcpListener, sync::watch};
use tonic::service::Routes;

pub use self::authority::Renewer;
use self::{
    authority::Keeper,
    issue::{Issue, Issuer},
};

const AGENTS: &[Role] = &[Role::Infra, Role::Guest, Role::Guests];
const RENEWERS: &[Role] = &[
    Role::Infra,
    Role::Guest,
    Role::Guests,
    Role::Operator,
    Role::Viewer,
];

/// A method that is added to `DeciderService` is for operators alone until it is listed here.
const RULES: &[Rule] = &[
    ("/decant.v1.AgentService/Link", AGENTS),
    ("/decant.v1.AgentService/Renew", RENEWERS),
    ("/decant.v1.DeciderService/ListEvacuations", READERS),
    ("/decant.v1.DeciderService/GetEvacuation", READERS),
    ("/decant.v1.DeciderService/WatchEvacuations", READERS),
    ("/decant.v1.DeciderService/ListAgents", READERS),
    ("/decant.v1.DeciderService/ListHosts", READERS),
    ("/decant.v1.DeciderService/Plan", READERS),
    ("/decant.v1.DeciderService/PlanRoll", READERS),
    ("/decant.v1.DeciderService/ListMaintenances", READERS),
    ("/decant.v1.DeciderService/Diagnose", READERS),
    ("/decant.v1.DeciderService/GetEffectivePolicy", READERS),
    ("/decant.v1.DeciderService/", &[Role::Operator]),
];

#[derive(Clone, Debug, clap::Args)]
#[group(id = "server")]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// Where the other replicas reach this one [default: the address of --listen]
    #[arg(long, env = "DECANT_ADVERTISE", value_name = "ADDR")]
    advertise: Option<Address>,

    /// How long a leader may be silent before another replica takes over
    #[arg(
        long,
        env = "DECANT_LEASE_DURATION",
        value_name = "DURATION",
        default_value = "10s"
    )]
    #[arg(value_parser = lease_duration)]
    lease_duration: Duration,

    /// A name or IP address for the built-in certificate, besides localhost; repeatable
    #[arg(
        long,
        env = "DECANT_DNS_NAME",
        value_name = "NAME",
        value_delimiter = ','
    )]
    #[arg(value_parser = dns_name)]
    dns_name: Vec<String>,

    /// Keep a certificate from the built-in CA in this Secret of --namespace; repeatable
    #[arg(
        long,
        env = "DECANT_ISSUE",
        value_name = "SECRET=IDENTITY",
        value_delimiter = ','
    )]
    issue: Vec<Issue>,

    /// How long the decider's own certificate and those of --issue last
    #[arg(
        long,
        env = "DECANT_CERTIFICATE_LIFETIME",
        value_name = "DURATION",
        default_value = "90d"
    )]
    #[arg(value_parser = certificate_lifetime)]
    certificate_lifetime: Duration,
}

fn lease_duration(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(120);
    Some(flags::duration(text)?)
        .filter(|d| allowed.contains(d))
        .ok_or("expected 1s to 2m".into())
}

fn certificate_lifetime(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(10)..=decant_runtime::pki::LONGEST_LIFETIME;
    Some(flags::duration(text)?)
        .filter(|d| allowed.contains(d))
        .ok_or("expected 10s to 730d".into())
}

fn dns_name(text: &str) -> Result<String, &'static str> {
    let valid = decant_runtime::connect::is_host(text.strip_prefix("*.").unwrap_or(text));
    valid
        .then(|| text.to_owned())
        .ok_or("expected a DNS name or an IP address, without a port")
}

pub struct Server {
    pub leadership: Leadership,
    pub renewer: Renewer,
    listener: TcpListener,
    security: Security,
    revoked: watch::Receiver<Revoked>,
    serving: Condition,
    process: Process,
}

impl Server {
    /// Binds the ports, waits until it has a certificate and knows who is revoked, and only then
    /// joins the election. Meanwhile `/readyz` says what is missing. `None` means shutdown came first.
    pub async fn start(
        flags: &Flags,
        service: &flags::Service,
        namespace: &str,
        client: Client,
        process: &Process,
    ) -> anyhow::Result<Option<Self>> {
        let given = service.transport.plaintext || service.transport.tls_dir.is_some();
        let given = given.then(|| service.transport.security()).transpose()?;
        issue::check(&flags.issue)?;
        let serving = process.readiness.condition("grpc");
        let listener = process.listen(service, flags::DECIDER_PORT)?;

        let prepare = async {
            let keeper = Keeper::new(client.clone(), namespace, flags);
            let (security, authority) = match given {
                Some(security) if flags.issue.is_empty() => (security, None),
                given => {
                    let (credentials, authority) = keeper.start(process).await;
                    (given.unwrap_or(Security::Tls(credentials)), Some(authority))
                }
            };
            let revoked = match security {
                Security::Plaintext => watch::channel(Revoked::default()).1,
                Security::Tls(_) => {
                    let ready = process.readiness.condition("revocations");
                    revocation::follow(client.clone(), namespace, ready).await
                }
            };
            (security, authority, revoked)
        };
        let Some((security, authority, revoked)) =
            process.shutdown.run_until_cancelled(prepare).await
        else {
            return Ok(None);
        };

        let bound = Some(listener.local_addr()?).filter(|bound| !bound.ip().is_unspecified());
        let election = Election {
            namespace: namespace.to_owned(),
            name: lease::DECIDERS.to_owned(),
            duration: flags.lease_duration,
            advertise: flags
                .advertise
                .clone()
                .or_else(|| bound?.to_string().parse().ok()),
        };
        let leadership = election.start(client.clone(), process);
        if let Some(authority) = &authority {
            for issue in &flags.issue {
                let issuer = Issuer {
                    issue: issue.clone(),
                    client: client.clone(),
                    namespace: namespace.to_owned(),
                    lifetime: flags.certificate_lifetime,
                    authority: authority.clone(),
                    revoked: revoked.clone(),
                };
                process.background(issuer.run(leadership.clone()));
            }
        }
        let (renewer, process) = (Renewer(authority), process.clone());
        Ok(Some(Self {
            leadership,
            renewer,
            listener,
            security,
            revoked,
            serving,
            process,
        }))
    }

    /// Serves `routes` in the background while this replica leads, and forwards to the leader otherwise.
    pub async fn serve(self, routes: Routes) -> anyhow::Result<()> {
        grpc::Server::new(routes, RULES, self.security)
            .revoking(self.revoked)
            .when_leading(self.leadership.state())
            .start(self.listener, &self.process)
            .await?;
        self.serving.ready();
        Ok(())
    }
}
