//! The real KubeVirt, CAPK and Cluster API, from the folder that `DECANT_UPSTREAM` names.
//!
//! When that is set, as by `make conformance`, every [`crate::kubevirt::Infra`] runs them in place of
//! the stand-ins. Only virt-handler and the kubelets are still played.

pub(crate) mod cluster_api;
pub(crate) mod kubevirt;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::{net::TcpStream, process::Command, sync::OnceCell};

use crate::{
    Cluster,
    cluster::{CERTIFICATE, unique},
    kind::{self, Kind},
    process::{Port, Process, command, scratch},
    runner::logs,
};

/// What the folder must hold.
const FILES: [&str; 8] = [
    "virt-api",
    "virt-controller",
    "cluster-api",
    "cluster-api-config/crd/bases",
    "cluster-api-config/webhook/manifests.yaml",
    "capk",
    "capk-config/crd/bases",
    "capk-config/webhook/manifests.yaml",
];

/// The real programs of one cluster.
#[derive(Clone)]
pub struct Upstream {
    folder: PathBuf,
    /// Few tests need it, so it starts with the first of them.
    cluster_api: Arc<OnceCell<()>>,
}

impl Upstream {
    /// `None` if the stand-ins are to be used.
    pub fn from_env() -> Result<Option<Self>> {
        let Some(folder) = std::env::var_os("DECANT_UPSTREAM") else {
            return Ok(None);
        };
        let folder = PathBuf::from(folder);
        let missing: Vec<_> = FILES
            .iter()
            .filter(|it| !folder.join(it).exists())
            .collect();
        ensure!(
            missing.is_empty(),
            "{} lacks {missing:?}; docs/contributing.md says what it needs",
            folder.display()
        );
        // The webhook servers of CAPK and Cluster API take a port, but no address.
        ensure!(
            fs::read_to_string("/proc/net/route")?.lines().count() <= 1,
            "the real programs listen on every address, so run them through `make conformance`"
        );
        Ok(Some(Self {
            folder,
            cluster_api: Arc::default(),
        }))
    }

    /// A cluster that can pass requests on to virt-api, with the CRDs that the folder has.
    pub(crate) async fn start_cluster(&self) -> Result<Cluster> {
        let cluster = Cluster::start_with("infra", &kubevirt::AGGREGATION).await?;
        // The first CRD of a name stays, and a program works only with its own.
        let folders = [
            "cluster-api-config/crd/bases",
            "capk-config/crd/bases",
            "crds",
        ];
        let folders = folders.map(|name| self.folder.join(name));
        let present: Vec<&Path> = folders
            .iter()
            .filter(|it| it.exists())
            .map(|it| &**it)
            .collect();
        cluster.install_crds(&present).await?;
        Ok(cluster)
    }

    /// Runs a program as a ServiceAccount until the cluster stops, and waits until it listens on
    /// `port`. It starts in a folder that has the sandbox's `tls.crt` and `tls.key`.
    async fn start(
        &self,
        program: &str,
        (namespace, account): (&str, &str),
        cluster: &Cluster,
        port: Port,
        flags: impl FnOnce(&mut Command),
    ) -> Result<()> {
        let (home, certificates) = (scratch()?, scratch()?);
        fs::write(certificates.path().join("tls.crt"), CERTIFICATE.cert.pem())?;
        fs::write(
            certificates.path().join("tls.key"),
            CERTIFICATE.signing_key.serialize_pem(),
        )?;
        cluster.add_namespace(namespace).await?;
        let kubeconfig = cluster.audited_kubeconfig(namespace, account).await?;
        let mut command = command(self.folder.join(program));
        // virt-api reloads its certificate whenever anything in that folder changes.
        command
            .current_dir(&certificates)
            .env("HOME", home.path())
            .env("TMPDIR", home.path())
            .arg(format!("--kubeconfig={}", kubeconfig.display()));
        flags(&mut command);
        let log = logs("clusters").join(format!("{}.log", unique(&format!("{program}-"))));
        let mut process = Process::start(command, log)?;
        process
            .until(async || Ok(TcpStream::connect(port.addr).await.map(drop)?))
            .await?;
        cluster.spawn(async move {
            let _held = (process, port, home, certificates);
            std::future::pending().await
        });
        Ok(())
    }
}

/// Serves a kind with any content, unless the cluster has it already.
async fn ensure_crd(cluster: &Cluster, kind: Kind, scope: &str) -> Result<()> {
    let (group, version) = kind.api_version.split_once('/').unwrap_or_default();
    let name = format!("{}.{group}", kind.plural);
    let anything = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let crd = json!({
        "metadata": {"name": name},
        "spec": {
            "group": group, "scope": scope, "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": anything}],
        },
    });
    cluster.ensure(kind::CRD, "", crd).await?;
    let is_served = |crd: &Value| crate::Object::is(crd, "Established");
    cluster
        .wait(kind::CRD, "", &name, is_served)
        .await
        .map(drop)
}
