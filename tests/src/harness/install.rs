//! One installation of Decant: a namespace on a management cluster, its CA, and the command lines
//! of the programs that belong to it.

use std::{collections::HashSet, net::SocketAddr, path::PathBuf, sync::LazyLock};

use anyhow::Result;
use decant_proto::v1::decider_service_client::DeciderServiceClient;
use decant_runtime::{
    connect,
    pki::{self, Authority},
    tls::{Credentials, Security},
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{process::Command, sync::Mutex};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use super::{Launch, Program, chart::Shipped};
use crate::{
    Cluster, Guest,
    cluster::unique,
    eventually,
    kubevirt::Pool,
    process::{Output, scratch},
    repository,
    tools::Tool,
};

/// The name of the home infra cluster.
pub const INFRA: &str = "infra";

const ALL_IN_ONE: &str = "decant";
const IN_GUEST: &str = "decant-guest";
const OPERATOR: &str = "operator/tester";

/// The programs use mutual TLS with the built-in CA, unless `plaintext` is set before they start.
pub struct Install {
    pub management: Cluster,
    /// The decider's. The ServiceAccounts of the decider and the infra actuator are here too.
    pub namespace: String,
    pub plaintext: bool,
    authority: Authority,
    folder: TempDir,
}

impl Install {
    pub async fn new(management: &Cluster, namespace: &str) -> Result<Self> {
        install_crds(management).await?;
        management.add_namespace(namespace).await?;
        Ok(Self {
            management: management.clone(),
            namespace: namespace.into(),
            plaintext: false,
            authority: pki::load_or_create(&management.client(), namespace).await?,
            folder: scratch()?,
        })
    }

    /// Issues a certificate for an identity such as `viewer/ann`, as a folder for `--tls-dir`.
    pub fn tls_dir(&self, identity: &str) -> Result<PathBuf> {
        let folder = self
            .folder
            .path()
            .join(unique(&format!("{}-", identity.replace(['/', '*'], "-"))));
        self.bundle(identity)?.write_dir(&folder)?;
        Ok(folder)
    }

    /// Like [`Install::tls_dir`], in memory.
    pub fn bundle(&self, identity: &str) -> Result<pki::Bundle> {
        let now = jiff::Timestamp::now();
        self.authority
            .issue(&identity.parse()?, &[], pki::DEFAULT_LIFETIME, now)
    }

    /// `--plaintext`, or `--tls-dir` with a new certificate.
    pub fn transport(&self, identity: &str) -> Result<String> {
        Ok(match self.plaintext {
            true => "--plaintext".into(),
            false => format!("--tls-dir={}", self.tls_dir(identity)?.display()),
        })
    }

    /// A kubeconfig with the rights that `program` is shipped with, on the cluster that it acts on.
    /// Its calls show in `cluster.requests(namespace)`.
    pub async fn kubeconfig(
        &self,
        program: Program,
        cluster: &Cluster,
        namespace: &str,
    ) -> Result<PathBuf> {
        let chart = if program == Program::GuestActuator {
            IN_GUEST
        } else {
            ALL_IN_ONE
        };
        sign_in(
            &Shipped::render(chart, program, namespace).await?,
            cluster,
            namespace,
        )
        .await
    }

    /// A program as `chart` runs it, but for its addresses and paths.
    async fn launch(
        &self,
        chart: &'static str,
        program: Program,
        cluster: &Cluster,
        namespace: &str,
    ) -> Result<Launch> {
        let shipped = Shipped::render(chart, program, namespace).await?;
        let mut without = vec!["--decider", "--advertise", "--tls-dir"];
        if self.plaintext {
            without.extend(["--issue", "--dns-name", "--tls-secret"]);
        }
        let kubeconfig = sign_in(&shipped, cluster, namespace).await?;
        Ok(Launch::new(program, &shipped.args(&without)?)?.flag("--kubeconfig", kubeconfig))
    }

    /// A decider replica.
    pub async fn decider(&self) -> Result<Launch> {
        let launch = self
            .launch(
                ALL_IN_ONE,
                Program::Decider,
                &self.management,
                &self.namespace,
            )
            .await?;
        Ok(launch.args(self.plaintext.then_some("--plaintext")))
    }

    /// An infra actuator for the namespaces that `pool` has now, under the name `infra`.
    pub async fn infra_actuator(
        &self,
        infra: &str,
        pool: &Pool,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let namespaces = pool
            .namespaces()
            .into_iter()
            .map(|namespace| format!("--watch-namespace={namespace}"));
        Ok(self
            .cluster_wide_actuator(infra, &pool.infra, decider)
            .await?
            .args(namespaces))
    }

    /// An infra actuator for all of a cluster, which must be the test's own.
    pub async fn cluster_wide_actuator(
        &self,
        infra: &str,
        cluster: &Cluster,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let launch = self
            .launch(ALL_IN_ONE, Program::InfraActuator, cluster, &self.namespace)
            .await?;
        Ok(launch
            .flag("--decider", decider.to_string())
            .flag("--infra", infra)
            .args([self.transport(&format!("infra/{infra}"))?]))
    }

    /// An infra actuator as the chart for another infra cluster runs it with `watchNamespaces`:
    /// with nothing but a Role in each namespace of `pool`.
    pub async fn role_only_actuator(
        &self,
        infra: &str,
        pool: &Pool,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let (program, namespace) = (Program::InfraActuator, format!("{}-agent", pool.namespace));
        let watched = pool.namespaces().join(",");
        let values = format!("infra={infra},decider={decider},watchNamespaces={{{watched}}}");
        let shipped = Shipped::with_values("decant-infra", program, &namespace, &values).await?;
        Ok(Launch::new(program, &shipped.args(&["--tls-dir"])?)?
            .flag(
                "--kubeconfig",
                sign_in(&shipped, &pool.infra, &namespace).await?,
            )
            .args([self.transport(&format!("infra/{infra}"))?]))
    }

    /// An agent for the guest `NAMESPACE/guest.name`. Its ServiceAccount is in `guest.namespace`.
    pub async fn guest_actuator(
        &self,
        namespace: &str,
        guest: &Guest,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let id = format!("{namespace}/{}", guest.name);
        let launch = self
            .launch(IN_GUEST, Program::GuestActuator, guest, &guest.namespace)
            .await?;
        Ok(launch
            .flag("--decider", decider.to_string())
            .flag("--guest", &id)
            .args([self.transport(&format!("guest/{id}"))?]))
    }

    /// An agent for every guest whose kubeconfig is in a namespace of the management cluster.
    pub async fn discovering_actuator(
        &self,
        namespace: &str,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let launch = self
            .launch(
                ALL_IN_ONE,
                Program::GuestActuator,
                &self.management,
                &self.namespace,
            )
            .await?;
        Ok(launch
            .flag("--decider", decider.to_string())
            .flag("--discover-namespace", namespace)
            .args([self.transport("guests/*/*")?]))
    }

    /// `decant`, as the operator `operator/tester`.
    pub fn cli(&self, decider: SocketAddr) -> Result<Command> {
        let mut cli = Program::Cli.command()?;
        cli.arg(format!("--decider={decider}"))
            .arg(self.transport(OPERATOR)?);
        Ok(cli)
    }

    /// `grpcurl` with an operator's certificate. Add its other flags, an address and a method.
    pub fn grpcurl(&self) -> Result<Command> {
        let mut grpcurl = Tool::Grpcurl.command()?;
        if self.plaintext {
            grpcurl.arg("-plaintext");
        } else {
            let folder = self.tls_dir(OPERATOR)?;
            for (flag, file) in [
                ("-cacert", "ca.crt"),
                ("-cert", "tls.crt"),
                ("-key", "tls.key"),
            ] {
                grpcurl.arg(flag).arg(folder.join(file));
            }
            grpcurl.args(["-authority", "localhost"]);
        }
        Ok(grpcurl)
    }

    /// Calls a unary method of any of the services with grpcurl, by reflection.
    pub async fn ask(&self, addr: SocketAddr, method: &str, request: Value) -> Result<Value> {
        let mut grpcurl = self.grpcurl()?;
        grpcurl.args(["-d", &request.to_string(), &addr.to_string(), method]);
        Ok(serde_json::from_str(
            &Output::of(&mut grpcurl).await?.success()?,
        )?)
    }

    /// One connection to a decider, once it answers. It does not reconnect.
    pub async fn channel(&self, identity: &str, decider: SocketAddr) -> Result<Channel> {
        let security = match self.plaintext {
            true => Security::Plaintext,
            false => Security::Tls(Credentials::from_dir(&self.tls_dir(identity)?)?),
        };
        let address = [decider.to_string().parse().map_err(anyhow::Error::msg)?];
        let connection = eventually("the decider answers", async || {
            connect::open(&address, &security).await
        });
        Ok(connection.await?.channel)
    }

    /// A connection to an actuator's own port, checked by host name as grpcurl would.
    pub async fn actuator_channel(&self, identity: &str, actuator: SocketAddr) -> Result<Channel> {
        let bundle = pki::Bundle::read_dir(&self.tls_dir(identity)?)?;
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(bundle.ca))
            .identity(Identity::from_pem(bundle.cert, bundle.key));
        Ok(Channel::from_shared(format!("https://{actuator}"))?
            .tls_config(tls)?
            .connect()
            .await?)
    }

    /// The decider's API, as the operator `operator/tester`.
    pub async fn api(&self, decider: SocketAddr) -> Result<DeciderServiceClient<Channel>> {
        Ok(DeciderServiceClient::new(
            self.channel(OPERATOR, decider).await?,
        ))
    }
}

/// A kubeconfig with the rights of an agent inside a guest, for one that has no [`Install`].
pub async fn in_guest_kubeconfig(guest: &Guest) -> Result<PathBuf> {
    let shipped = Shipped::render(IN_GUEST, Program::GuestActuator, &guest.namespace).await?;
    sign_in(&shipped, guest, &guest.namespace).await
}

pub(super) async fn sign_in(
    shipped: &Shipped,
    cluster: &Cluster,
    namespace: &str,
) -> Result<PathBuf> {
    cluster.add_namespace(namespace).await?;
    shipped.grant(cluster).await?;
    cluster.kubeconfig_for(namespace, shipped.account()?).await
}

async fn install_crds(cluster: &Cluster) -> Result<()> {
    static DONE: LazyLock<Mutex<HashSet<PathBuf>>> = LazyLock::new(Mutex::default);
    let mut done = DONE.lock().await;
    if !done.contains(&cluster.kubeconfig()) {
        cluster
            .install_crds(&[&repository().join("deploy/crds")])
            .await?;
        done.insert(cluster.kubeconfig());
    }
    Ok(())
}
