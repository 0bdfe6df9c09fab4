//! Recognises a cluster's second Secret. No I/O.
//!
//! HyperShift, and Kamaji when its control plane is not named like the Cluster, publish one cluster
//! under two names. CAPK labels the VMs with the name of Cluster API's Secret, so the other one, its
//! twin, is not served.
//!
//! The rules are narrow on purpose. A twin that is served all the same only costs a watch, since it
//! leaves the other's cordons alone; a cluster that is wrongly left out would get no drain. And no
//! Secret may displace one of another namespace, but for the pair that HyperShift itself makes.

use decant_runtime::k8s::Key;
use kube::Config;

/// Where a kubeconfig leads.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    server: http::Uri,
    server_name: Option<String>,
    proxy: Option<http::Uri>,
    roots: Vec<Vec<u8>>,
}

impl From<&Config> for Endpoint {
    fn from(config: &Config) -> Self {
        Self {
            server: config.cluster_url.clone(),
            server_name: config.tls_server_name.clone(),
            proxy: config.proxy_url.clone(),
            roots: config.root_cert.clone().unwrap_or_default(),
        }
    }
}

/// Kamaji's provider copies one of the admin Secret's kubeconfigs into Cluster API's Secret.
pub fn is_copy(admin: &[Endpoint], cluster_api: &[Endpoint]) -> bool {
    cluster_api.iter().any(|endpoint| admin.contains(endpoint))
}

/// HyperShift's two kubeconfigs lead to the outer and the inner address, under one CA.
pub fn shares_a_root(admin: &[Endpoint], cluster_api: &[Endpoint]) -> bool {
    let mut roots = cluster_api.iter().flat_map(|endpoint| &endpoint.roots);
    roots.any(|root| admin.iter().any(|endpoint| endpoint.roots.contains(root)))
}

/// Where HyperShift keeps the control plane, the VMs and Cluster API's Secret of a HostedCluster.
pub fn control_plane_namespace(hosted_cluster: &Key) -> String {
    format!(
        "{}-{}",
        hosted_cluster.namespace,
        hosted_cluster.name.replace('.', "-")
    )
}
