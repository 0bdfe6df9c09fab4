//! Makes clients.

use std::{path::Path, time::Duration};

use anyhow::anyhow;
use kube::{Client, Config, client::ClientBuilder};
use tower::{BoxError, util::MapErrLayer};

use super::{Source, bounded::Bounded, describe, pinned};
use crate::text;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client from `kubeconfig`, or else from the usual lookup, or else from the pod's
/// ServiceAccount. Nothing is sent yet.
pub async fn client(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    Source::find(kubeconfig).client().await
}

impl Source {
    pub async fn client(&self) -> anyhow::Result<Client> {
        client_from(self.config().await?).map_err(|error| {
            anyhow!(
                "cannot use the kubeconfig: {}; check its credentials",
                describe(&error)
            )
        })
    }
}

/// A client from a configuration that the caller has loaded and vetted.
pub fn client_from(mut config: Config) -> kube::Result<Client> {
    crate::tls::install_provider();
    // kube would retry a 429 for minutes, and could evict a pod after its command was withdrawn.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    let proxy = config.proxy_url.clone();
    let builder = match pinned::builder(&config)? {
        Some(builder) => builder,
        None => ClientBuilder::try_from(config)?,
    };
    Ok(builder
        .with_layer(&MapErrLayer::new(move |error| {
            naming(proxy.as_ref(), error)
        }))
        .with_layer(&tower::layer::layer_fn(Bounded))
        .build())
}

/// "Connection refused" would send people to the API server, when it is the proxy that is down.
fn naming(proxy: Option<&http::Uri>, error: BoxError) -> BoxError {
    let failed_to_connect = error
        .downcast_ref()
        .is_some_and(hyper_util::client::legacy::Error::is_connect);
    let (Some(proxy), true) = (proxy, failed_to_connect) else {
        return error;
    };
    // The authority may start with a password.
    let authority = proxy.authority().map_or("", |it| it.as_str());
    let address = authority.rsplit('@').next().unwrap_or_default();
    let cause = text::causes(error.as_ref()).last().map(ToString::to_string);
    format!(
        "{}, through the proxy {address} that HTTPS_PROXY or the kubeconfig's proxy-url names",
        cause.unwrap_or_default()
    )
    .into()
}
