//! The connection that `decant enrol` remembers. Flags and variables override each part of it.

use std::{env, fs, io, path::PathBuf};

use anyhow::{Context, anyhow};
use decant_runtime::{connect::Address, flags::DECIDER_PORT, k8s::Source, pki::Bundle};

use crate::args::Global;

const FILE: &str = "connection.json";
const DEFAULT_NAMESPACE: &str = "decant-system";

#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Remembered {
    deciders: Vec<String>,
    namespace: Option<String>,
    /// The management cluster. kubectl's current context is often another, such as an infra cluster.
    cluster: Option<Source>,
}

impl Global {
    /// The folder holds the certificate too, so it can be given to grpcurl.
    fn folder(&self) -> Option<PathBuf> {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let base = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
        self.config_dir
            .clone()
            .or_else(|| Some(base?.join("decant")))
    }

    /// The folder with the remembered certificate, if there is one.
    pub fn remembered_tls_dir(&self) -> Option<PathBuf> {
        self.folder().filter(|folder| folder.join(FILE).exists())
    }

    pub fn addresses(&self) -> anyhow::Result<Vec<Address>> {
        if !self.decider.is_empty() {
            return Ok(self.decider.clone());
        }
        let parse = |text: &String| {
            text.parse()
                .map_err(|error| anyhow!("{FILE} names the decider {text:?}: {error}"))
        };
        self.remembered()?.deciders.iter().map(parse).collect()
    }

    /// Whether nobody has said where the decider is. Release 0.1 remembered `localhost:7440` then,
    /// for a port-forward that the user kept running.
    pub fn lacks_address(&self) -> anyhow::Result<bool> {
        let addresses = self.addresses()?;
        let is_implied = self.decider.is_empty()
            && addresses == [Address::localhost(DECIDER_PORT)]
            && self.remembered()?.cluster.is_none();
        Ok(addresses.is_empty() || is_implied)
    }

    /// The cluster that the flags name, or else kubectl's.
    pub fn current_cluster(&self) -> Source {
        Source {
            context: self.context.clone(),
            ..Source::find(self.kubeconfig.as_deref())
        }
    }

    /// The cluster that the flags name, or else the remembered one, or else kubectl's.
    pub fn cluster(&self) -> anyhow::Result<Source> {
        if self.kubeconfig.is_some() {
            return Ok(self.current_cluster());
        }
        let Some(mut cluster) = self.remembered()?.cluster else {
            return Ok(self.current_cluster());
        };
        // Some tools make a kubeconfig for each shell. The context's name outlives it.
        cluster.files.retain(|file| file.exists());
        if cluster.files.is_empty() {
            cluster.files = Source::find(None).files;
        }
        cluster.context = self.context.clone().or(cluster.context);
        Ok(cluster)
    }

    pub fn decider_namespace(&self) -> anyhow::Result<String> {
        match &self.namespace {
            Some(namespace) => Ok(namespace.clone()),
            None => Ok(self
                .remembered()?
                .namespace
                .unwrap_or(DEFAULT_NAMESPACE.into())),
        }
    }

    fn remembered(&self) -> anyhow::Result<Remembered> {
        let Some(path) = self.folder().map(|folder| folder.join(FILE)) else {
            return Ok(Remembered::default());
        };
        let read = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Remembered::default());
            }
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        read.map_err(|error| {
            anyhow!(
                "cannot read {}: {error}; delete it and enrol again",
                path.display()
            )
        })
    }

    /// Returns the folder.
    pub fn remember(
        &self,
        bundle: &Bundle,
        addresses: &[Address],
        namespace: &str,
        cluster: Source,
    ) -> anyhow::Result<PathBuf> {
        let folder = self
            .folder()
            .context("there is no home folder to remember it in; pass --config-dir")?;
        let remembered = Remembered {
            deciders: addresses.iter().map(ToString::to_string).collect(),
            namespace: Some(namespace.into()),
            cluster: Some(cluster),
        };
        bundle.write_dir(&folder)?;
        fs::write(
            folder.join(FILE),
            serde_json::to_string_pretty(&remembered)? + "\n",
        )
        .with_context(|| format!("cannot write to {}", folder.display()))?;
        Ok(folder)
    }
}
