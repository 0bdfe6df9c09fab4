//! Takes a program's rights and arguments from the rendered Helm charts, so that a missing verb or
//! a wrong flag there fails a test.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::Program;
use crate::{Cluster, Object, eventually, kind, process::Output, repository, tools::Tool};

/// Each chart is rendered once, for this namespace, which is then replaced in the text.
const PLACEHOLDER: &str = "placeholder-namespace";

/// One program's part of a chart, in one namespace.
pub(super) struct Shipped {
    program: Program,
    namespace: String,
    objects: Vec<Value>,
}

impl Shipped {
    pub async fn render(chart: &'static str, program: Program, namespace: &str) -> Result<Self> {
        static RENDERED: Mutex<BTreeMap<&str, String>> = Mutex::const_new(BTreeMap::new());
        let mut rendered = RENDERED.lock().await;
        if !rendered.contains_key(chart) {
            let values = if chart == "decant" {
                "crds.enabled=false,maintenance.enabled=true"
            } else {
                ""
            };
            rendered.insert(
                chart,
                json!(render(chart, PLACEHOLDER, values).await?).to_string(),
            );
        }
        let objects = serde_json::from_str(&rendered[chart].replace(PLACEHOLDER, namespace))?;
        Ok(Self {
            program,
            namespace: namespace.into(),
            objects,
        })
    }

    pub async fn with_values(
        chart: &str,
        program: Program,
        namespace: &str,
        values: &str,
    ) -> Result<Self> {
        let objects = render(chart, namespace, values).await?;
        Ok(Self {
            program,
            namespace: namespace.into(),
            objects,
        })
    }

    fn object(&self, kind: &str, name: &str) -> Result<&Value> {
        let object = self
            .objects
            .iter()
            .find(|o| o["kind"] == kind && o.name() == name);
        object.with_context(|| format!("the chart has no {kind} {name}"))
    }

    fn pod(&self) -> Result<&Value> {
        Ok(&self.object("Deployment", self.program.name())?["spec"]["template"]["spec"])
    }

    pub fn account(&self) -> Result<&str> {
        Ok(self.pod()?.text("/serviceAccountName"))
    }

    /// The container's arguments, but for the flags in `without`.
    pub fn args(&self, without: &[&str]) -> Result<Vec<String>> {
        let args = self
            .pod()?
            .items("/containers/0/args")
            .iter()
            .map(|arg| arg.text(""));
        let kept = args.filter(|arg| !without.contains(&arg.split('=').next().unwrap_or(arg)));
        Ok(kept
            .map(|arg| arg.replace("$(POD_NAME)", self.program.name()))
            .collect())
    }

    /// Creates the ServiceAccount's roles and bindings, and waits until they are in force.
    pub async fn grant(&self, cluster: &Cluster) -> Result<()> {
        let account = self.account()?;
        let bindings = self
            .objects
            .iter()
            .filter(|o| o.items("/subjects").iter().any(|s| s["name"] == account));
        for binding in bindings {
            let role = self.object(binding.text("/roleRef/kind"), binding.text("/roleRef/name"))?;
            for object in [role, binding] {
                let kinds = [
                    kind::ROLE,
                    kind::ROLE_BINDING,
                    kind::CLUSTER_ROLE,
                    kind::CLUSTER_ROLE_BINDING,
                ];
                let kind = kinds
                    .into_iter()
                    .find(|kind| object["kind"] == kind.kind)
                    .context("not RBAC")?;
                cluster
                    .ensure(kind, object.namespace(), object.clone())
                    .await?;
            }
            let rule = &role["rules"][0];
            let review = json!({
                "user": format!("system:serviceaccount:{}:{account}", self.namespace),
                "resourceAttributes": {
                    "namespace": binding.namespace(), "verb": rule["verbs"][0], "group": rule["apiGroups"][0],
                    "resource": rule["resources"][0], "name": rule["resourceNames"][0],
                },
            });
            eventually("the role is in force", async || {
                ensure!(cluster.allows(&review).await?, "{review}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}

/// The objects of a chart in `deploy/charts`, or of one at a full path, with `values` as for `--set`.
pub async fn render(chart: impl AsRef<Path>, namespace: &str, values: &str) -> Result<Vec<Value>> {
    let mut helm = Tool::Helm.command()?;
    helm.args([
        "template",
        "decant",
        "--namespace",
        namespace,
        "--set",
        values,
    ])
    .arg(repository().join("deploy/charts").join(chart));
    Ok(serde_saphyr::from_multiple(
        &Output::of(&mut helm).await?.success()?,
    )?)
}
