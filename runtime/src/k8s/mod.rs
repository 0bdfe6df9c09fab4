//! Access to a Kubernetes API server. Clients made here never retry by themselves, and have no
//! read timeout because watches are long: wrap every other request in [`call`].

mod bounded;
mod event;
mod watch;

use std::{path::Path, time::Duration};

use anyhow::anyhow;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

pub use self::{
    event::{Events, Severity},
    watch::{Event, Gap, Key, Watch},
};
use crate::text;

/// Above the 10 s that an admission webhook may take by default, so that its verdict is heard.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client from `kubeconfig`, or else from the usual lookup, or else from the pod's
/// ServiceAccount. Nothing is sent yet.
pub async fn client(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let config = match kubeconfig {
        Some(path) => from_file(path).await.map_err(|error| {
            let cause = error.to_string();
            anyhow!(
                "cannot use the kubeconfig {}: {}; pass a readable kubeconfig with --kubeconfig",
                path.display(),
                cause.lines().next().unwrap_or_default()
            )
        })?,
        None => Config::infer().await.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            anyhow!(
                "not in a pod, and no usable kubeconfig: {}; pass --kubeconfig or set KUBECONFIG",
                cause.unwrap_or_default().lines().next().unwrap_or_default()
            )
        })?,
    };
    client_from(config).map_err(|error| {
        anyhow!(
            "cannot use the kubeconfig: {}; check its credentials",
            describe(&error)
        )
    })
}

async fn from_file(path: &Path) -> Result<Config, kube::config::KubeconfigError> {
    let kubeconfig = Kubeconfig::read_from(path)?;
    Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await
}

/// A client from a configuration that the caller has loaded and vetted.
pub fn client_from(mut config: Config) -> kube::Result<Client> {
    crate::tls::install_provider();
    // kube would retry a 429 for minutes, and could evict a pod after its command was withdrawn.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    let bound = tower::layer::layer_fn(bounded::Bounded);
    Ok(kube::client::ClientBuilder::try_from(config)?
        .with_layer(&bound)
        .build())
}

/// The URL path of a kind's objects, in one namespace or all.
pub fn path(api_version: &str, plural: &str, namespace: Option<&str>) -> String {
    let root = if api_version.contains('/') {
        "apis"
    } else {
        "api"
    };
    let scope = namespace
        .map(|name| format!("namespaces/{name}/"))
        .unwrap_or_default();
    format!("/{root}/{api_version}/{scope}{plural}")
}

/// Gives a request [`CALL_TIMEOUT`]. A write that timed out may still have been made.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    call_within(CALL_TIMEOUT, request).await
}

pub async fn call_within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    tokio::time::timeout(limit, request)
        .await
        .unwrap_or_else(|_| {
            Err(kube::Error::Service(
                format!("no answer in {limit:.1?}").into(),
            ))
        })
}

/// The HTTP status, if the API server answered.
pub fn code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// An error as one safe line for people. kube's own `Display` dumps whole structures.
pub fn describe(error: &kube::Error) -> String {
    let root = || {
        text::causes(error)
            .last()
            .map(ToString::to_string)
            .unwrap_or_default()
    };
    text::line(&match error {
        kube::Error::Api(status) => format!("{} (HTTP {})", status.message, status.code),
        _ if bounded::was_cut_off(error) => {
            format!("the API server's answer is too large: {}", root())
        }
        kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => {
            format!("the API server is unreachable: {}", root())
        }
        _ => text::chain(error),
    })
}
