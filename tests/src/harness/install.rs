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
use tempfile::TempDir;
use tokio::{process::Command, sync::Mutex};
use tonic::transport::Channel;

use super::{Launch, Program};
use crate::{
    Cluster, Guest, cluster::unique, eventually, kubevirt::Pool, process::scratch, repository,
    tools::Tool,
};

/// The name of the home infra cluster.
pub const INFRA: &str = "infra";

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
        let now = jiff::Timestamp::now();
        self.authority
            .issue(&identity.parse()?, &[], pki::DEFAULT_LIFETIME, now)?
            .write_dir(&folder)?;
        Ok(folder)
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
        cluster.add_namespace(namespace).await?;
        cluster.audited_kubeconfig(namespace, program.name()).await
    }

    /// A decider replica.
    pub async fn decider(&self) -> Result<Launch> {
        let kubeconfig = self
            .kubeconfig(Program::Decider, &self.management, &self.namespace)
            .await?;
        Ok(Launch::new(Program::Decider, &[])?
            .flag("--namespace", &self.namespace)
            .flag("--kubeconfig", kubeconfig)
            .args(self.plaintext.then_some("--plaintext")))
    }

    /// An infra actuator for the namespaces that `pool` has now, under the name `infra`.
    pub async fn infra_actuator(
        &self,
        infra: &str,
        pool: &Pool,
        decider: SocketAddr,
    ) -> Result<Launch> {
        let kubeconfig = self
            .kubeconfig(Program::InfraActuator, &pool.infra, &self.namespace)
            .await?;
        let namespaces = pool
            .namespaces()
            .into_iter()
            .map(|namespace| format!("--watch-namespace={namespace}"));
        Ok(Launch::new(Program::InfraActuator, &[])?
            .flag("--decider", decider.to_string())
            .flag("--infra", infra)
            .flag("--kubeconfig", kubeconfig)
            .args(namespaces)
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
        let kubeconfig = self
            .kubeconfig(Program::GuestActuator, guest, &guest.namespace)
            .await?;
        Ok(Launch::new(Program::GuestActuator, &[])?
            .flag("--decider", decider.to_string())
            .flag("--guest", &id)
            .flag("--kubeconfig", kubeconfig)
            .args([self.transport(&format!("guest/{id}"))?]))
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

    /// The decider's API, as the operator `operator/tester`.
    pub async fn api(&self, decider: SocketAddr) -> Result<DeciderServiceClient<Channel>> {
        Ok(DeciderServiceClient::new(
            self.channel(OPERATOR, decider).await?,
        ))
    }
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
