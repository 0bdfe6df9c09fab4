//! The processes of a cluster. All clusters share one etcd and one serving certificate.

use std::{fs, path::PathBuf, sync::LazyLock};

use anyhow::Result;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpStream, sync::OnceCell};

use crate::{
    nodes::CONTROL,
    process::{Port, Process, scratch},
    runner::logs,
    tools::Tool,
};

/// The user that tests, stand-ins and Kubernetes' own controllers act as.
pub const ADMIN: &str = "sandbox-admin";

/// The node controller is left out: it would need a heartbeat from every Node.
const CONTROLLERS: &str = "clusterrole-aggregation-controller,daemonset-controller,\
    deployment-controller,disruption-controller,garbage-collector-controller,job-controller,\
    namespace-controller,replicaset-controller,statefulset-controller";

/// Each of these waits for a controller that does not run.
const UNUSED_ADMISSION: &str = "ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection";

/// Self-signed, for loopback and for where real kubelets and their pods find an API server.
pub(crate) static CERTIFICATE: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> =
    LazyLock::new(|| {
        let names = ["localhost", "127.0.0.1", &CONTROL.to_string(), "10.96.0.1"];
        rcgen::generate_simple_self_signed(names.map(String::from)).expect("a certificate")
    });

/// The certificate in base64, as kubeconfigs and webhook configurations hold it.
pub fn ca_bundle() -> Value {
    json!(ByteString(CERTIFICATE.cert.pem().into_bytes()))
}

struct Etcd {
    port: Port,
    _held: (Process, Port, TempDir),
}

async fn etcd() -> Result<&'static Etcd> {
    static ETCD: OnceCell<Etcd> = OnceCell::const_new();
    ETCD.get_or_try_init(async || {
        let _ = fs::remove_dir_all(logs("clusters"));
        let (port, peer, data) = (Port::reserve()?, Port::reserve()?, scratch()?);
        let mut command = Tool::Etcd.command()?;
        command
            .arg("--data-dir")
            .arg(data.path().join("etcd"))
            .args([
                format!("--listen-client-urls=http://{port}"),
                format!("--advertise-client-urls=http://{port}"),
                format!("--listen-peer-urls=http://{peer}"),
                format!("--initial-advertise-peer-urls=http://{peer}"),
                format!("--initial-cluster=default=http://{peer}"),
            ]);
        let mut process = Process::start(command, logs("clusters").join("etcd.log"))?;
        process
            .until(async || Ok(TcpStream::connect(port.addr).await.map(drop)?))
            .await?;
        Ok(Etcd {
            port,
            _held: (process, peer, data),
        })
    })
    .await
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kubelets {
    StandIn,
    /// They and their pods need every controller, and an API server on the nodes' bridge.
    Real,
}

/// Where a cluster is and who may enter.
pub(super) struct Site {
    pub name: String,
    pub port: Port,
    pub token: String,
    pub folder: TempDir,
    pub kubelets: Kubelets,
}

impl Site {
    pub fn new(name: String, kubelets: Kubelets) -> Result<Self> {
        let mut secret = [0; 16];
        let random = rustls::crypto::aws_lc_rs::default_provider().secure_random;
        random.fill(&mut secret).map_err(rustls::Error::from)?;
        let mut port = Port::reserve()?;
        if kubelets == Kubelets::Real {
            port.addr.set_ip(CONTROL.into());
        }
        let site = Self {
            name,
            port,
            kubelets,
            token: crate::hex(&secret),
            folder: scratch()?,
        };
        let audit = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [
                {"level": "None", "userGroups": ["system:masters"]},
                {"level": "Metadata"},
            ],
        });
        for (file, content) in [
            ("tls.crt", CERTIFICATE.cert.pem()),
            ("tls.key", CERTIFICATE.signing_key.serialize_pem()),
            (
                "tokens.csv",
                format!("{},{ADMIN},1,system:masters\n", site.token),
            ),
            ("audit.json", audit.to_string()),
            ("kubeconfig", site.kubeconfig(&site.token)),
        ] {
            fs::write(site.file(file), content)?;
        }
        Ok(site)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self, program: &str) -> PathBuf {
        logs("clusters").join(format!("{}.{program}.log", self.name))
    }

    pub fn kubeconfig(&self, token: &str) -> String {
        let (name, server) = (&self.name, format!("https://{}", self.port));
        let cluster = json!({"server": server, "certificate-authority-data": ca_bundle()});
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        })
        .to_string()
    }

    pub async fn start_api_server(&self, extra: &[&str]) -> Result<Process> {
        let mut command = Tool::KubeApiserver.command()?;
        command.current_dir(&self.folder).args([
            &format!("--etcd-servers=http://{}", etcd().await?.port),
            &format!("--etcd-prefix=/{}", self.name),
            &format!("--secure-port={}", self.port.addr.port()),
            &format!("--bind-address={}", self.port.addr.ip()),
            &format!("--advertise-address={}", self.port.addr.ip()),
            "--service-cluster-ip-range=10.96.0.0/16",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            "--audit-policy-file=audit.json",
            "--audit-log-path=audit.log",
            "--enable-priority-and-fairness=false",
            "--profiling=false",
            "--allow-privileged",
        ]);
        match self.kubelets {
            Kubelets::StandIn => command
                .arg(format!("--disable-admission-plugins={UNUSED_ADMISSION}"))
                .arg("--endpoint-reconciler-type=none"),
            Kubelets::Real => command.arg("--kubelet-preferred-address-types=InternalIP"),
        };
        command.args(extra);
        self.start(command, "apiserver")
    }

    pub fn start_controllers(&self) -> Result<[Process; 2]> {
        let command = |tool: Tool| {
            let mut command = tool.command()?;
            command
                .arg("--kubeconfig")
                .arg(self.file("kubeconfig"))
                .args([
                    "--secure-port=0",
                    "--leader-elect=false",
                    "--kube-api-qps=500",
                    "--kube-api-burst=1000",
                ]);
            anyhow::Ok(command)
        };
        let mut manager = command(Tool::KubeControllerManager)?;
        match self.kubelets {
            Kubelets::StandIn => manager.arg(format!("--controllers={CONTROLLERS}")),
            Kubelets::Real => manager.current_dir(&self.folder).args([
                "--root-ca-file=tls.crt",
                "--service-account-private-key-file=tls.key",
            ]),
        };
        Ok([
            self.start(manager, "controller-manager")?,
            self.start(command(Tool::KubeScheduler)?, "scheduler")?,
        ])
    }

    fn start(&self, mut command: tokio::process::Command, program: &str) -> Result<Process> {
        // Memory is cheaper than the garbage collector's share of two cores.
        command.env("GOGC", "300");
        Process::start(command, self.log(program))
    }
}
