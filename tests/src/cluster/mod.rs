//! A real Kubernetes cluster on loopback, with a stand-in for its kubelets.

mod api;
mod control_plane;
pub mod kind;
pub mod kubelet;
pub(crate) mod mirror;
pub mod object;

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result};
pub use api::refusal;
pub(crate) use control_plane::CERTIFICATE;
pub use control_plane::{ADMIN, ca_bundle};
use control_plane::{Kubelets, Site};
use kube::config::Kubeconfig;
pub use object::Object;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    process::{Output, Process},
    runner::note,
    tools::Tool,
};

/// A handle on a cluster. The cluster stops with the last clone of the handle that
/// [`Cluster::start`] returned.
#[derive(Clone)]
pub struct Cluster {
    site: Arc<Site>,
    client: kube::Client,
    stopped: CancellationToken,
    /// `None` in the handles of the cluster's own tasks, which must not keep it alive.
    processes: Option<Arc<Processes>>,
}

struct Processes {
    api_server: Mutex<Process>,
    _controllers: [Process; 2],
    _stop: DropGuard,
}

/// A request by anyone but the administrator, from the API server's audit log.
#[derive(Clone, Debug)]
pub struct Request {
    pub user: String,
    pub verb: String,
    /// For example `nodes` or `pods/eviction`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub code: u64,
    pub at: jiff::Timestamp,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !matches!(&*self.verb, "get" | "list" | "watch") && !self.resource.ends_with("reviews")
    }
}

/// `prefix` and a number that no other call in this process gets.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

async fn connect(kubeconfig: &Path) -> Result<kube::Client> {
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &<_>::default()).await?;
    config.default_retry = false;
    config.proxy_url = None;
    Ok(config.try_into()?)
}

impl Cluster {
    /// Starts a cluster of one's own. That costs seconds of CPU: where a shared one will do, use
    /// [`crate::Guest::lease`] or [`crate::kubevirt::Infra::shared`].
    pub async fn start(name: &str) -> Result<Self> {
        Self::start_with(name, &[]).await
    }

    /// Like [`Cluster::start`], with more flags for the API server.
    pub async fn start_with(name: &str, flags: &[&str]) -> Result<Self> {
        Self::start_on(Kubelets::StandIn, name, flags).await
    }

    /// A cluster without the kubelets' stand-in, for [`crate::nodes::Node`]s to join.
    pub async fn start_for_kubelets(name: &str) -> Result<Self> {
        Self::start_on(Kubelets::Real, name, &[]).await
    }

    async fn start_on(kubelets: Kubelets, name: &str, flags: &[&str]) -> Result<Self> {
        // An API server takes both cores to start, so many at once would all be late together.
        static STARTING: Mutex<()> = Mutex::const_new(());
        let _turn = STARTING.lock().await;
        let site = Site::new(unique(&format!("{name}-")), kubelets)?;
        let mut cluster = Self {
            client: connect(&site.file("kubeconfig")).await?,
            site: site.into(),
            stopped: CancellationToken::new(),
            processes: None,
        };
        let mut api_server = cluster.site.start_api_server(flags).await?;
        cluster.await_ready(&mut api_server).await?;
        if kubelets == Kubelets::StandIn {
            let kubelet = kubelet::run(cluster.clone());
            cluster.spawn(async {
                kubelet.await;
                Ok(())
            });
        }
        cluster.processes = Some(Arc::new(Processes {
            api_server: api_server.into(),
            _controllers: cluster.site.start_controllers()?,
            _stop: cluster.stopped.clone().drop_guard(),
        }));
        Ok(cluster)
    }

    async fn await_ready(&self, api_server: &mut Process) -> Result<()> {
        let ready = async || {
            let request = http::Request::get("/readyz").body(vec![])?;
            Ok(self.client.request_text(request).await.map(drop)?)
        };
        api_server.until(ready).await
    }

    fn api_server(&self) -> Result<&Mutex<Process>> {
        Ok(&self
            .processes
            .as_ref()
            .context("this handle owns no process")?
            .api_server)
    }

    /// Kills the API server. Only for a cluster of the test's own.
    pub async fn stop_api_server(&self) -> Result<()> {
        self.api_server()?.lock().await.kill().await
    }

    /// Kills the API server if it runs, starts it again and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        let mut api_server = self.api_server()?.lock().await;
        api_server.restart().await?;
        self.await_ready(&mut api_server).await
    }

    /// The administrator's client. It does not retry.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    pub fn addr(&self) -> SocketAddr {
        self.site.port.addr
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.site.file("kubeconfig")
    }

    /// A kubeconfig for a ServiceAccount, which is created if need be.
    pub async fn kubeconfig_for(&self, namespace: &str, account: &str) -> Result<PathBuf> {
        self.ensure(
            kind::SERVICE_ACCOUNT,
            namespace,
            json!({"metadata": {"name": account}}),
        )
        .await?;
        let path = kind::SERVICE_ACCOUNT.path(namespace, &format!("{account}/token"));
        let week = json!({"spec": {"expirationSeconds": 7 * 24 * 3600}});
        let token = self.call("POST", &path, &week).await?;
        let file = self.site.file(&unique("kubeconfig-"));
        fs::write(&file, self.site.kubeconfig(token.text("/status/token")))?;
        Ok(file)
    }

    /// A kubeconfig for a ServiceAccount that may do anything. Unlike the administrator's, its
    /// calls show in [`Cluster::requests`].
    pub async fn audited_kubeconfig(&self, namespace: &str, account: &str) -> Result<PathBuf> {
        let binding = json!({
            "metadata": {"name": format!("sandbox:{namespace}:{account}")},
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
        });
        self.ensure(kind::CLUSTER_ROLE_BINDING, "", binding).await?;
        self.kubeconfig_for(namespace, account).await
    }

    /// The answered requests of the ServiceAccounts of one namespace, oldest first.
    pub fn requests(&self, accounts_in: &str) -> Result<Vec<Request>> {
        let accounts = format!("\"username\":\"system:serviceaccount:{accounts_in}:");
        let log = fs::read_to_string(self.site.file("audit.log"))?;
        let lines = log.lines().filter(|line| line.contains(&accounts));
        // The last line may be half written.
        let events = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events
            .map(|event| {
                let of = |field| event.text(&format!("/objectRef/{field}")).to_owned();
                let resource = format!("{}/{}", of("resource"), of("subresource"));
                Ok(Request {
                    user: event.text("/user/username").into(),
                    verb: event.text("/verb").into(),
                    resource: resource.trim_end_matches('/').into(),
                    namespace: of("namespace"),
                    name: of("name"),
                    code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
                    at: event.text("/requestReceivedTimestamp").parse()?,
                })
            })
            .collect()
    }

    /// `kubectl` or `helm`, pointed at this cluster as its administrator.
    pub fn command(&self, tool: Tool) -> Result<tokio::process::Command> {
        let mut command = tool.command()?;
        command.env("KUBECONFIG", self.kubeconfig());
        Ok(command)
    }

    pub async fn kubectl(&self, args: &[&str]) -> Result<Output> {
        Output::of(self.command(Tool::Kubectl)?.args(args)).await
    }

    /// Applies YAML or JSON manifests of any kind.
    pub async fn apply(&self, manifests: &str) -> Result<()> {
        let file = self.site.file(&unique("manifests-"));
        fs::write(&file, manifests)?;
        let args = [
            "apply",
            "--server-side",
            "--force-conflicts",
            "-f",
            &file.to_string_lossy(),
        ];
        self.kubectl(&args).await?.success().map(drop)
    }

    /// Creates a namespace unless it exists.
    pub async fn add_namespace(&self, name: &str) -> Result<()> {
        self.ensure(kind::NAMESPACE, "", json!({"metadata": {"name": name}}))
            .await
    }

    /// A handle whose calls are those of another kubeconfig's user.
    pub async fn using(&self, kubeconfig: &Path) -> Result<Self> {
        Ok(Self {
            client: connect(kubeconfig).await?,
            ..self.clone()
        })
    }

    /// A handle that does not keep the cluster running.
    pub(crate) fn weak(&self) -> Self {
        Self {
            processes: None,
            ..self.clone()
        }
    }

    /// Runs a stand-in's task until the cluster stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let (stopped, site) = (self.stopped.clone(), self.site.clone());
        tokio::spawn(async move {
            if let Some(Err(error)) = stopped.run_until_cancelled(task).await {
                note(&site.log("stand-ins"), format!("{error:#}"));
            }
        });
    }
}
