//! Reaches the decider's pods through the API server, as `kubectl port-forward` does.
//!
//! Each connection is a port-forward of its own, to a pod that runs then, and no local port is
//! opened. TLS still ends at the decider, so the API server's rights are not enough to use it.

use std::{fmt, io};

use decant_runtime::{
    connect::{Address, Route},
    flags::DECIDER_PORT,
    k8s::{self, Source},
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
};

use crate::{
    failure::{Failure, Result},
    pods, words,
};

const OTHER_WAYS: &str = "check --kubeconfig, --context and --namespace, or pass --decider";

pub struct Tunnel {
    cluster: Source,
    namespace: String,
    /// Made once, since that may run a credential plugin.
    client: OnceCell<Client>,
}

/// The gRPC port of one replica.
pub struct PodPort {
    api: Api<Pod>,
    pod: String,
    port: u16,
}

impl Tunnel {
    pub fn new(cluster: Source, namespace: String) -> Self {
        Self {
            cluster,
            namespace,
            client: OnceCell::new(),
        }
    }

    async fn client(&self) -> Result<&Client> {
        let client = self.client.get_or_try_init(|| self.cluster.client()).await;
        client.map_err(|error| Failure::Unreachable(format!("cannot reach the decider: {error}")))
    }

    /// One for each replica that runs, and at least one.
    pub async fn routes(&self) -> Result<Vec<PodPort>> {
        let (client, namespace) = (self.client().await?, &self.namespace);
        let all = pods::list(client, namespace, pods::DECIDERS)
            .await
            .map_err(|error| {
                Failure::Unreachable(format!(
                    "cannot list the decider's pods: {}; {OTHER_WAYS}",
                    k8s::describe(&error)
                ))
            })?;
        let running: Vec<_> = all
            .iter()
            .filter(|pod| pods::is_running(pod))
            .map(|pod| PodPort {
                api: Api::namespaced(client.clone(), namespace),
                pod: pod.name_any(),
                port: grpc_port(pod).unwrap_or(DECIDER_PORT),
            })
            .collect();
        if !running.is_empty() {
            return Ok(running);
        }
        if all.is_empty() {
            return Err(Failure::Unreachable(format!(
                "the namespace {namespace} has no pod of the decider; {OTHER_WAYS}"
            )));
        }
        let states = all.iter().map(|pod| {
            let why = pods::trouble(pod).unwrap_or("not started".into());
            format!("{} ({why})", pod.name_any())
        });
        Err(Failure::Unreachable(format!(
            "no pod of the decider is running: {}",
            words::list(states.collect::<Vec<_>>())
        )))
    }

    pub async fn is_starting(&self) -> bool {
        match self.client.get() {
            Some(client) => pods::are_starting(client, &self.namespace, pods::DECIDERS).await,
            None => false,
        }
    }
}

fn grpc_port(pod: &Pod) -> Option<u16> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some("grpc"))?;
    port.container_port.try_into().ok()
}

impl fmt::Display for PodPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.pod)
    }
}

impl Route for PodPort {
    fn authority(&self) -> Address {
        Address::localhost(self.port)
    }

    async fn dial(&self) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        let refused = |error| {
            let fix = match k8s::code(&error) {
                Some(403) => {
                    "; get the rights to get and create pods/portforward, or pass --decider"
                }
                _ => "",
            };
            io::Error::other(format!("no port-forward: {}{fix}", k8s::describe(&error)))
        };
        let ports = [self.port];
        let forward = self.api.portforward(&self.pod, &ports).await;
        // The forward ends when its stream is dropped.
        let stream = forward.map_err(refused)?.take_stream(self.port);
        stream.ok_or_else(|| io::Error::other("the port-forward has no stream"))
    }
}
