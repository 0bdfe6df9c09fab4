//! Installs Cluster API's core manager and CAPK, as clusterctl would.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Upstream, ensure_crd};
use crate::{
    Cluster, Object,
    cluster::ca_bundle,
    kind::{self, Kind},
    process::Port,
};

/// A hosted control plane, like Kamaji's. Without one, Cluster API neither drains nor deletes Nodes.
pub const CONTROL_PLANE: Kind = kind::of("sandbox.decant.dev/v1", "ControlPlane", "controlplanes");

impl Upstream {
    pub(crate) async fn ensure_cluster_api(&self, cluster: &Cluster) -> Result<()> {
        let started = self
            .cluster_api
            .get_or_try_init(|| self.start_cluster_api(cluster));
        started.await.map(drop)
    }

    async fn start_cluster_api(&self, cluster: &Cluster) -> Result<()> {
        ensure_crd(cluster, CONTROL_PLANE, "Namespaced").await?;
        // Each provider's CRD says which of its versions meets Cluster API's contract.
        for crd in cluster.list(kind::CRD, "").await? {
            let version = match crd.text("/spec/group") {
                "infrastructure.cluster.x-k8s.io" => "v1alpha1",
                "sandbox.decant.dev" => "v1",
                _ => continue,
            };
            let labels = json!({"metadata": {"labels": {"cluster.x-k8s.io/v1beta1": version}}});
            cluster.patch(kind::CRD, "", crd.name(), labels).await?;
        }
        let core = [
            "--diagnostics-address=0",
            "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields",
        ];
        // CAPK v0.1.10 notices a mark only at its resync, which would take a minute.
        let capk = ["--metrics-bind-addr=0", "--sync-period=10s"];
        tokio::try_join!(
            self.start_manager(
                cluster,
                "cluster-api",
                ("capi-system", "capi-manager"),
                &core
            ),
            self.start_manager(cluster, "capk", ("capk-system", "capk-manager"), &capk),
        )
        .map(drop)
    }

    async fn start_manager(
        &self,
        cluster: &Cluster,
        program: &str,
        account: (&str, &str),
        flags: &[&str],
    ) -> Result<()> {
        let port = Port::reserve()?;
        let addr = port.addr;
        self.start(program, account, cluster, port, |command| {
            command.args(["--health-addr=0", "--webhook-cert-dir=."]);
            command
                .arg(format!("--webhook-port={}", addr.port()))
                .args(flags);
        })
        .await?;
        let manifests = fs::read_to_string(
            self.folder
                .join(format!("{program}-config/webhook/manifests.yaml")),
        )?;
        for mut configuration in serde_saphyr::from_multiple::<Value>(&manifests)? {
            let kinds = [kind::MUTATING_WEBHOOK, kind::VALIDATING_WEBHOOK];
            let kind = kinds
                .into_iter()
                .find(|it| configuration["kind"] == it.kind);
            for hook in configuration["webhooks"]
                .as_array_mut()
                .into_iter()
                .flatten()
            {
                let url = format!("https://{addr}{}", hook.text("/clientConfig/service/path"));
                hook["clientConfig"] = json!({"url": url, "caBundle": ca_bundle()});
            }
            configuration["metadata"] = json!({"name": program});
            cluster
                .create(kind.context("not a webhook")?, "", configuration)
                .await?;
        }
        Ok(())
    }
}
