//! The stand-in for KubeVirt: its webhooks, subresources and controllers, with no hypervisor.
//!
//! It acts only in the namespaces of a [`Pool`]. Elsewhere its CRDs are bare, and a test may write
//! what it likes. Launcher pods are real pods, placed by the real scheduler.
//!
//! Under `make conformance` the real virt-api and virt-controller take its place, and of all this
//! only `handler` acts.

mod admission;
mod evacuation;
mod handler;
mod hotplug;
mod migration;
mod patcher;
mod pool;
mod server;
mod spec;
mod state;
mod subresources;
mod vm;
mod vmi;

use std::{
    collections::HashMap,
    ops::Deref,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

pub(crate) use admission::{allow, deny, rewrite};
use anyhow::Result;
pub use pool::Pool;
pub(crate) use server::register_subresources;
pub use spec::{Boot, Migration, Vm, WhileDown};
pub use state::{Deletion, Journal, Settings, Submission};
use tokio::sync::OnceCell;

use crate::{Cluster, repository, upstream::Upstream};

/// The label of a pool's hosts and namespaces.
pub const POOL: &str = "sandbox.decant.dev/pool";

/// A cluster with the KubeVirt stand-in and the CRDs of KubeVirt, CDI, Cluster API and CAPK. It
/// derefs to [`Cluster`].
#[derive(Clone)]
pub struct Infra {
    cluster: Cluster,
    namespaces: Namespaces,
    /// Where the real programs come from, if they run here.
    pub(crate) upstream: Option<Upstream>,
}

/// The pool's state in each namespace that has one.
#[derive(Clone, Default)]
struct Namespaces(Arc<Mutex<HashMap<String, Weak<state::Space>>>>);

impl Namespaces {
    fn get(&self, namespace: &str) -> Option<Arc<state::Space>> {
        self.0.lock().unwrap().get(namespace)?.upgrade()
    }
}

impl Infra {
    /// The one that the tests of this process share. Change nothing cluster-wide in it.
    pub async fn shared() -> Result<Self> {
        static SHARED: OnceCell<Infra> = OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await.cloned()
    }

    /// One of the test's own.
    pub async fn start() -> Result<Self> {
        match Upstream::from_env()? {
            None => Self::on(Cluster::start("infra").await?).await,
            Some(real) => Self::with(real.start_cluster().await?, schemas(), Some(real)).await,
        }
    }

    /// Adds the stand-in to a cluster of the test's own.
    pub async fn on(cluster: Cluster) -> Result<Self> {
        Self::with(cluster, schemas(), None).await
    }

    /// One of the test's own, whose CRDs accept any content.
    pub async fn start_without_schemas() -> Result<Self> {
        Self::with(Cluster::start("infra").await?, None, None).await
    }

    async fn with(
        cluster: Cluster,
        schemas: Option<PathBuf>,
        upstream: Option<Upstream>,
    ) -> Result<Self> {
        let minimal = repository().join("tests/crds");
        let folders: Vec<_> = schemas.iter().chain([&minimal]).map(|p| &**p).collect();
        cluster.install_crds(&folders).await?;
        let namespaces = Namespaces::default();
        server::start(&cluster, &namespaces, upstream.is_some()).await?;
        if let Some(upstream) = &upstream {
            upstream.start_kubevirt(&cluster).await?;
        }
        Ok(Self {
            cluster,
            namespaces,
            upstream,
        })
    }
}

/// A folder of real CRDs, to use in place of the minimal ones.
fn schemas() -> Option<PathBuf> {
    std::env::var_os("DECANT_UPSTREAM_CRDS").map(PathBuf::from)
}

impl Deref for Infra {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
