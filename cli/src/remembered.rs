//! The connection that `decant enrol` remembers. Flags and variables override each part of it.

use std::{env, fs, io, path::PathBuf};

use anyhow::{Context, anyhow};
use decant_runtime::{connect::Address, pki::Bundle};

use crate::args::Global;

const FILE: &str = "connection.json";
const DEFAULT_NAMESPACE: &str = "decant-system";

#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Remembered {
    deciders: Vec<String>,
    namespace: Option<String>,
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
    ) -> anyhow::Result<PathBuf> {
        let folder = self
            .folder()
            .context("there is no home folder to remember it in; pass --config-dir")?;
        let remembered = Remembered {
            deciders: addresses.iter().map(ToString::to_string).collect(),
            namespace: Some(namespace.into()),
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

/// The command that makes the chart's decider answer on `localhost:7440`.
pub fn port_forward(namespace: &str) -> String {
    format!(
        "kubectl -n {namespace} port-forward service/decant-decider {}",
        decant_runtime::flags::DECIDER_PORT
    )
}
