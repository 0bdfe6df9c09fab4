//! The kinds of object that the sandbox handles, and their REST paths.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Kind {
    /// An empty `namespace` means none, or all. An empty `name` means the collection. A name may
    /// end in a subresource, as in `web/status`.
    pub fn path(self, namespace: &str, name: &str) -> String {
        let root = if self.api_version == "v1" {
            "api"
        } else {
            "apis"
        };
        let mut path = format!("/{root}/{}", self.api_version);
        if !namespace.is_empty() {
            path += &format!("/namespaces/{namespace}");
        }
        path += &format!("/{}", self.plural);
        if !name.is_empty() {
            path += &format!("/{name}");
        }
        path
    }
}

/// Any other kind.
pub const fn of(api_version: &'static str, kind: &'static str, plural: &'static str) -> Kind {
    Kind {
        api_version,
        kind,
        plural,
    }
}

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
const KUBEVIRT_V1: &str = "kubevirt.io/v1";
const DECANT: &str = "decant.dev/v1alpha1";

pub const NAMESPACE: Kind = of("v1", "Namespace", "namespaces");
pub const NODE: Kind = of("v1", "Node", "nodes");
pub const POD: Kind = of("v1", "Pod", "pods");
pub const EVENT: Kind = of("v1", "Event", "events");
pub const SECRET: Kind = of("v1", "Secret", "secrets");
pub const SERVICE: Kind = of("v1", "Service", "services");
pub const SERVICE_ACCOUNT: Kind = of("v1", "ServiceAccount", "serviceaccounts");
pub const PV: Kind = of("v1", "PersistentVolume", "persistentvolumes");
pub const PVC: Kind = of("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const DEPLOYMENT: Kind = of("apps/v1", "Deployment", "deployments");
pub const REPLICA_SET: Kind = of("apps/v1", "ReplicaSet", "replicasets");
pub const DAEMON_SET: Kind = of("apps/v1", "DaemonSet", "daemonsets");
pub const STATEFUL_SET: Kind = of("apps/v1", "StatefulSet", "statefulsets");
pub const JOB: Kind = of("batch/v1", "Job", "jobs");
pub const PDB: Kind = of("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
pub const LEASE: Kind = of("coordination.k8s.io/v1", "Lease", "leases");
pub const VOLUME_ATTACHMENT: Kind =
    of("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments");
pub const ROLE: Kind = of(RBAC, "Role", "roles");
pub const ROLE_BINDING: Kind = of(RBAC, "RoleBinding", "rolebindings");
pub const CLUSTER_ROLE: Kind = of(RBAC, "ClusterRole", "clusterroles");
pub const CLUSTER_ROLE_BINDING: Kind = of(RBAC, "ClusterRoleBinding", "clusterrolebindings");
pub const VALIDATING_WEBHOOK: Kind = of(
    ADMISSION,
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
);
pub const MUTATING_WEBHOOK: Kind = of(
    ADMISSION,
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
);
pub const ADMISSION_POLICY: Kind = of(
    ADMISSION,
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
);
pub const ADMISSION_POLICY_BINDING: Kind = of(
    ADMISSION,
    "ValidatingAdmissionPolicyBinding",
    "validatingadmissionpolicybindings",
);
pub const API_SERVICE: Kind = of("apiregistration.k8s.io/v1", "APIService", "apiservices");
pub const CRD: Kind = of(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
);

pub const VM: Kind = of(KUBEVIRT_V1, "VirtualMachine", "virtualmachines");
pub const VMI: Kind = of(
    KUBEVIRT_V1,
    "VirtualMachineInstance",
    "virtualmachineinstances",
);
pub const VMIM: Kind = of(
    KUBEVIRT_V1,
    "VirtualMachineInstanceMigration",
    "virtualmachineinstancemigrations",
);
pub const KUBEVIRT: Kind = of(KUBEVIRT_V1, "KubeVirt", "kubevirts");
pub const DATA_VOLUME: Kind = of("cdi.kubevirt.io/v1beta1", "DataVolume", "datavolumes");
pub const DATA_SOURCE: Kind = of("cdi.kubevirt.io/v1beta1", "DataSource", "datasources");
pub const MACHINE: Kind = of("cluster.x-k8s.io/v1beta2", "Machine", "machines");
pub const KUBEVIRT_MACHINE: Kind = of(
    "infrastructure.cluster.x-k8s.io/v1alpha1",
    "KubevirtMachine",
    "kubevirtmachines",
);

pub const EVACUATION: Kind = of(DECANT, "Evacuation", "evacuations");
pub const MAINTENANCE: Kind = of(DECANT, "HostMaintenance", "hostmaintenances");
pub const POLICY: Kind = of(DECANT, "EvacuationPolicy", "evacuationpolicies");
