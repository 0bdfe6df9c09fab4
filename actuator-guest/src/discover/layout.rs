//! Which Secrets hold a guest's kubeconfig, and whose. No I/O.
//!
//! A guest's namespace is always that of its Secret, so a tenant who may write Secrets can name
//! only their own guests.

use decant_runtime::k8s::Key;
use k8s_openapi::api::core::v1::Secret;

const SUFFIX: &str = "-kubeconfig";
const ADMIN_SUFFIX: &str = "-admin-kubeconfig";
const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
/// HyperShift keeps one of these beside each control plane. Its name names no cluster.
const SERVICE_NETWORK: &str = "service-network-admin-kubeconfig";

/// The end of the Secret's name, and its key, best first. Cluster API's own controllers use the
/// first from this very cluster; Kamaji's `.svc` keys avoid the way out and in again.
const LAYOUTS: [(&str, &str); 6] = [
    (SUFFIX, "value"),
    (ADMIN_SUFFIX, "admin.svc"),
    (ADMIN_SUFFIX, "super-admin.svc"),
    (ADMIN_SUFFIX, "admin.conf"),
    (ADMIN_SUFFIX, "super-admin.conf"),
    (ADMIN_SUFFIX, "kubeconfig"),
];

/// The ranks of Cluster API's layout and of HyperShift's.
pub const CLUSTER_API: usize = 0;
pub const HYPERSHIFT: usize = LAYOUTS.len() - 1;

#[derive(Debug, PartialEq)]
pub struct Found<'a> {
    pub guest: Key,
    /// Of several Secrets for one guest, the lowest is used.
    pub rank: usize,
    pub kubeconfig: &'a [u8],
    /// Those under the Secret's other keys.
    pub others: Vec<&'a [u8]>,
}

/// Whether a Secret of this name is worth reading.
pub fn may_hold_kubeconfig(name: &str) -> bool {
    name.ends_with(SUFFIX)
}

pub fn recognise<'a>(key: &Key, secret: &'a Secret) -> Option<Found<'a>> {
    let label = secret
        .metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get(CLUSTER_NAME));
    let label = label.map(String::as_str);
    let mut layouts = LAYOUTS
        .into_iter()
        .enumerate()
        .filter_map(|(rank, (suffix, data_key))| {
            let kubeconfig = &secret.data.as_ref()?.get(data_key)?.0;
            let name = match key.name.strip_suffix(suffix)? {
                _ if key.name == SERVICE_NETWORK => label?,
                // Such as `NAME-user-kubeconfig`, a second kubeconfig of the cluster in the label.
                name if suffix == SUFFIX && label.is_some_and(|label| label != name) => {
                    return None;
                }
                name => name,
            };
            let guest = Key {
                namespace: key.namespace.clone(),
                name: name.to_owned(),
            };
            (!name.is_empty()).then_some(Found {
                guest,
                rank,
                kubeconfig,
                others: Vec::new(),
            })
        });
    let best = layouts.next()?;
    Some(Found {
        others: layouts.map(|found| found.kubeconfig).collect(),
        ..best
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn guest(name: &str, data_key: &str, label: Option<&str>) -> Option<String> {
        let labels = label.map(|label| json!({CLUSTER_NAME: label}));
        let secret = json!({"metadata": {"labels": labels}, "data": {data_key: ""}});
        let secret = serde_json::from_value(secret).unwrap();
        let key = Key {
            namespace: "ns".into(),
            name: name.into(),
        };
        recognise(&key, &secret).map(|found| found.guest.to_string())
    }

    #[test]
    fn the_name_and_the_key_together_name_the_guest() {
        for (name, data_key, label, expected) in [
            ("a-kubeconfig", "value", Some("a"), "ns/a"),
            ("a-kubeconfig", "value", None, "ns/a"),
            ("a-admin-kubeconfig", "value", None, "ns/a-admin"),
            ("a-admin-kubeconfig", "super-admin.svc", None, "ns/a"),
            ("a-admin-kubeconfig", "kubeconfig", None, "ns/a"),
            (SERVICE_NETWORK, "kubeconfig", Some("a"), "ns/a"),
        ] {
            assert_eq!(
                guest(name, data_key, label).as_deref(),
                Some(expected),
                "{name}"
            );
        }
    }

    #[test]
    fn other_kubeconfigs_name_no_guest() {
        for (name, data_key, label) in [
            ("a-user-kubeconfig", "value", Some("a")),
            ("a-scheduler-kubeconfig", "scheduler.conf", None),
            ("infra-kubeconfig", "kubeconfig", None),
            (SERVICE_NETWORK, "kubeconfig", None),
            ("a-ca", "value", Some("a")),
        ] {
            assert_eq!(guest(name, data_key, label), None, "{name}");
        }
    }
}
