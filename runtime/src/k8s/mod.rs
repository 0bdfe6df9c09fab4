//! Access to a Kubernetes API server. Clients made here never retry by themselves, and have no
//! read timeout because watches are long: wrap every other request in [`call`].

mod bounded;
mod client;
mod event;
mod kubeconfig;
mod pinned;
mod watch;

use std::time::Duration;

pub use self::{
    client::{client, client_from},
    event::{Events, Severity},
    kubeconfig::Source,
    watch::{Event, Gap, Key, Watch},
};
use crate::text;

/// Above the 10 s that an admission webhook may take by default, so that its verdict is heard.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);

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
