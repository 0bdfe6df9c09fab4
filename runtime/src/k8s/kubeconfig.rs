//! Finds and reads kubeconfigs as kubectl does.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::anyhow;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

/// Which cluster, and as whom.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Source {
    /// Merged, and the first to set something wins. With none, the pod's ServiceAccount is used.
    pub files: Vec<PathBuf>,
    /// `None` is the current one.
    pub context: Option<String>,
}

impl Source {
    /// `file`, or else those files of `$KUBECONFIG` that exist, or else `~/.kube/config` if it does.
    pub fn find(file: Option<&Path>) -> Self {
        let files = match file {
            Some(file) => vec![file.to_owned()],
            None => usual_files().into_iter().filter(|f| f.exists()).collect(),
        };
        Self {
            files,
            context: None,
        }
    }

    /// The same cluster, whatever folder and context are current later.
    pub fn resolved(&self) -> anyhow::Result<Self> {
        let files = self.files.iter().map(std::path::absolute);
        Ok(Self {
            files: files.collect::<Result<_, _>>()?,
            context: self.context.clone().or(self.read()?.current_context),
        })
    }

    pub(super) async fn config(&self) -> anyhow::Result<Config> {
        if self.files.is_empty() {
            return Config::incluster().map_err(|_| {
                anyhow!(
                    "not in a pod, and there is no kubeconfig at {}; pass --kubeconfig or set KUBECONFIG",
                    list(&usual_files())
                )
            });
        }
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let kubeconfig = self.read()?;
        // What `kubectl config` leaves in a pod that has a ServiceAccount.
        if self.context.is_none()
            && kubeconfig.clusters.is_empty()
            && let Ok(config) = Config::incluster()
        {
            return Ok(config);
        }
        Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .map_err(|error| unusable(&self.files, &error))
    }

    fn read(&self) -> anyhow::Result<Kubeconfig> {
        self.files
            .iter()
            .try_fold(Kubeconfig::default(), |merged, file| {
                Kubeconfig::read_from(file)
                    .and_then(|next| merged.merge(next))
                    .map_err(|error| unusable(std::slice::from_ref(file), &error))
            })
    }
}

fn usual_files() -> Vec<PathBuf> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let mut files: Vec<_> = env::split_paths(&listed)
        .filter(|file| !file.as_os_str().is_empty())
        .collect();
    if files.is_empty() {
        files.push(env::home_dir().unwrap_or_default().join(".kube/config"));
    }
    files
}

fn unusable(files: &[PathBuf], error: &KubeconfigError) -> anyhow::Error {
    // Later lines quote the file, which holds credentials.
    let cause = error.to_string();
    anyhow!(
        "cannot use the kubeconfig {}: {}; pass a readable kubeconfig with --kubeconfig",
        list(files),
        cause.lines().next().unwrap_or_default()
    )
}

fn list(files: &[PathBuf]) -> String {
    let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
    names.join(", ")
}
