//! Whose node a VM is, going by its labels and annotations.

use decant_runtime::{k8s::Key, text};
use serde::Deserialize;

use super::Meta;

/// The longest name that Kubernetes gives a Node.
const NAME_LIMIT: usize = 253;
const HOSTNAME_LIMIT: usize = 63;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Labels {
    #[serde(rename = "decant.dev/guest")]
    guest: String,
    #[serde(rename = "cluster.x-k8s.io/cluster-name")]
    cluster: String,
    #[serde(rename = "cluster.x-k8s.io/role")]
    role: String,
    #[serde(rename = "capk.cluster.x-k8s.io/kubevirt-machine-name")]
    machine: String,
    #[serde(rename = "capk.cluster.x-k8s.io/kubevirt-machine-namespace")]
    machine_namespace: String,
    #[serde(rename = "capk.cluster.x-k8s.io/vm-is-terminal")]
    pub terminal: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Annotations {
    #[serde(rename = "decant.dev/node-name")]
    node_name: String,
    #[serde(rename = "kubevirt.io/eviction-source")]
    pub eviction_source: String,
    /// Kube-OVN's and Calico's ways to ask for a fixed address.
    #[serde(rename = "ovn.kubernetes.io/ip_address")]
    pub kube_ovn_address: String,
    #[serde(rename = "cni.projectcalico.org/ipAddrs")]
    pub calico_address: String,
}

/// An eviction strategy. The names are KubeVirt's.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::EnumString, strum::Display,
)]
#[serde(from = "String")]
pub enum Strategy {
    #[default]
    None,
    LiveMigrate,
    LiveMigrateIfPossible,
    External,
    /// A word of a later KubeVirt.
    Unknown,
}

impl From<String> for Strategy {
    fn from(word: String) -> Self {
        word.parse().unwrap_or(Self::Unknown)
    }
}

/// What a VMI, or a VM's template, says about the node that it runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    /// The guest's name, and its namespace unless that is the VM's own.
    guest: Option<(Option<String>, String)>,
    /// `None` leaves it to the cluster's default.
    pub strategy: Option<Strategy>,
    hostname: String,
    pub control_plane: bool,
    pub node_name: String,
    pub capk_machine: String,
}

impl Identity {
    pub(super) fn new(meta: &Meta, strategy: Option<&str>, hostname: String) -> Self {
        let labels = &meta.labels;
        // Kubermatic sets Cluster API's labels too, and evacuates its VMs itself.
        let capk = [&labels.cluster, &labels.machine, &labels.machine_namespace]
            .iter()
            .all(|label| !label.is_empty());
        let guest = if labels.guest.is_empty() {
            capk.then(|| {
                (
                    Some(labels.machine_namespace.clone()),
                    labels.cluster.clone(),
                )
            })
        } else {
            Some((None, labels.guest.clone()))
        };
        Self {
            guest,
            strategy: strategy.map(|word| word.to_owned().into()),
            hostname,
            control_plane: labels.role == "control-plane",
            node_name: text::clean(&meta.annotations.node_name, NAME_LIMIT),
            capk_machine: if capk {
                labels.machine.clone()
            } else {
                String::new()
            },
        }
    }

    /// The guest as NAMESPACE/NAME, if the VM is Decant's.
    pub fn guest(&self, vm: &Key, external_by_default: bool) -> Option<String> {
        let (namespace, name) = self.guest.as_ref()?;
        let namespace = namespace.as_ref().unwrap_or(&vm.namespace);
        self.is_external(external_by_default)
            .then(|| format!("{namespace}/{name}"))
    }

    pub fn names_guest(&self) -> bool {
        self.guest.is_some()
    }

    /// KubeVirt leaves its evacuation to others.
    pub fn is_external(&self, by_default: bool) -> bool {
        self.strategy
            .map_or(by_default, |it| it == Strategy::External)
    }

    /// The hostname that KubeVirt gives the operating system.
    pub fn hostname(&self, vm: &Key) -> String {
        let name = if self.hostname.is_empty() {
            &vm.name
        } else {
            &self.hostname
        };
        name.chars()
            .take_while(|c| *c != '.')
            .take(HOSTNAME_LIMIT)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::objects::fixtures::{key, vmi};

    fn guest(labels: Value) -> Option<String> {
        let mut labels = labels;
        labels["decant.dev/guest"].take();
        vmi(json!({"metadata": {"labels": labels}}))
            .identity
            .guest(&key("w"), false)
    }

    #[test]
    fn the_guest_label_names_a_guest_in_the_vms_own_namespace() {
        assert_eq!(
            vmi(json!({})).identity.guest(&key("w"), false).unwrap(),
            "ns/blue"
        );
    }

    #[test]
    fn capks_labels_name_a_guest_and_kubermatics_do_not() {
        let mut labels = json!({"cluster.x-k8s.io/cluster-name": "red", "kubevirt.io/vm": "w"});
        assert_eq!(guest(labels.clone()), None);
        labels["capk.cluster.x-k8s.io/kubevirt-machine-name"] = "w".into();
        labels["capk.cluster.x-k8s.io/kubevirt-machine-namespace"] = "clusters".into();
        assert_eq!(guest(labels).unwrap(), "clusters/red");
    }

    #[test]
    fn only_the_external_strategy_makes_a_vm_ours() {
        let ours = |strategy: Value, default| {
            let vmi = vmi(json!({"spec": {"evictionStrategy": strategy}}));
            vmi.identity.guest(&key("w"), default).is_some()
        };
        assert!(!ours("LiveMigrate".into(), true));
        assert!(!ours(Value::Null, false));
        assert!(ours(Value::Null, true));
    }

    #[test]
    fn the_hostname_is_the_specs_or_the_name_up_to_its_first_dot() {
        assert_eq!(vmi(json!({})).identity.hostname(&key("w.example")), "w");
        assert_eq!(
            vmi(json!({}))
                .identity
                .hostname(&key(&"w".repeat(70)))
                .len(),
            63
        );
        assert_eq!(
            vmi(json!({"spec": {"hostname": "h"}}))
                .identity
                .hostname(&key("w")),
            "h"
        );
    }
}
