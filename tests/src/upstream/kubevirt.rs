//! Installs virt-api and virt-controller, as virt-operator would.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Upstream, ensure_crd};
use crate::{
    Cluster, Object,
    cluster::{ADMIN, ca_bundle},
    kind,
    kubevirt::{POOL, register_subresources},
    process::Port,
};

const NAMESPACE: &str = "kubevirt";

/// How the API server proves to virt-api that a request comes through it.
pub(super) const AGGREGATION: [&str; 6] = [
    "--proxy-client-cert-file=tls.crt",
    "--proxy-client-key-file=tls.key",
    "--requestheader-client-ca-file=tls.crt",
    "--requestheader-username-headers=X-Remote-User",
    "--requestheader-group-headers=X-Remote-Group",
    "--requestheader-extra-headers-prefix=X-Remote-Extra-",
];

/// Neither program starts until it can list these, besides the kinds of `tests/crds`.
const KINDS: [(&str, &str, &str); 18] = [
    (
        "kubevirt.io/v1",
        "VirtualMachineInstancePreset",
        "virtualmachineinstancepresets",
    ),
    (
        "kubevirt.io/v1",
        "VirtualMachineInstanceReplicaSet",
        "virtualmachineinstancereplicasets",
    ),
    (
        "pool.kubevirt.io/v1beta1",
        "VirtualMachinePool",
        "virtualmachinepools",
    ),
    (
        "snapshot.kubevirt.io/v1beta1",
        "VirtualMachineSnapshot",
        "virtualmachinesnapshots",
    ),
    (
        "snapshot.kubevirt.io/v1beta1",
        "VirtualMachineSnapshotContent",
        "virtualmachinesnapshotcontents",
    ),
    (
        "snapshot.kubevirt.io/v1beta1",
        "VirtualMachineRestore",
        "virtualmachinerestores",
    ),
    (
        "export.kubevirt.io/v1",
        "VirtualMachineExport",
        "virtualmachineexports",
    ),
    (
        "backup.kubevirt.io/v1alpha1",
        "VirtualMachineBackup",
        "virtualmachinebackups",
    ),
    (
        "backup.kubevirt.io/v1alpha1",
        "VirtualMachineBackupTracker",
        "virtualmachinebackuptrackers",
    ),
    (
        "clone.kubevirt.io/v1beta1",
        "VirtualMachineClone",
        "virtualmachineclones",
    ),
    (
        "instancetype.kubevirt.io/v1beta1",
        "VirtualMachineInstancetype",
        "virtualmachineinstancetypes",
    ),
    (
        "instancetype.kubevirt.io/v1beta1",
        "VirtualMachinePreference",
        "virtualmachinepreferences",
    ),
    (
        "instancetype.kubevirt.io/v1beta1",
        "VirtualMachineClusterInstancetype",
        "virtualmachineclusterinstancetypes",
    ),
    (
        "instancetype.kubevirt.io/v1beta1",
        "VirtualMachineClusterPreference",
        "virtualmachineclusterpreferences",
    ),
    (
        "migrations.kubevirt.io/v1alpha1",
        "MigrationPolicy",
        "migrationpolicies",
    ),
    ("cdi.kubevirt.io/v1beta1", "CDI", "cdis"),
    ("cdi.kubevirt.io/v1beta1", "CDIConfig", "cdiconfigs"),
    (
        "cdi.kubevirt.io/v1beta1",
        "StorageProfile",
        "storageprofiles",
    ),
];

/// Each webhook's name, which its refusals quote; virt-api's path; its resource and operations.
const WEBHOOKS: [(&str, &str, &str, &str); 9] = [
    (
        "virtualmachines-mutator",
        "virtualmachines-mutate",
        "virtualmachines",
        "CREATE UPDATE",
    ),
    (
        "virtualmachineinstances-mutator",
        "virtualmachineinstances-mutate",
        "virtualmachineinstances",
        "CREATE UPDATE",
    ),
    (
        "migrations-mutator",
        "migration-mutate-create",
        "virtualmachineinstancemigrations",
        "CREATE",
    ),
    (
        "virt-launcher-eviction-interceptor",
        "pod-eviction-validate",
        "pods/eviction",
        "CREATE",
    ),
    (
        "virtualmachineinstances-create-validator",
        "virtualmachineinstances-validate-create",
        "virtualmachineinstances",
        "CREATE",
    ),
    (
        "virtualmachineinstances-update-validator",
        "virtualmachineinstances-validate-update",
        "virtualmachineinstances",
        "UPDATE",
    ),
    (
        "virtualmachine-validator",
        "virtualmachines-validate",
        "virtualmachines",
        "CREATE UPDATE",
    ),
    (
        "migration-create-validator",
        "migration-validate-create",
        "virtualmachineinstancemigrations",
        "CREATE",
    ),
    (
        "migration-update-validator",
        "migration-validate-update",
        "virtualmachineinstancemigrations",
        "UPDATE",
    ),
];

impl Upstream {
    pub(crate) async fn start_kubevirt(&self, cluster: &Cluster) -> Result<()> {
        for (api_version, kind, plural) in KINDS {
            let is_global = kind.contains("Cluster") || !kind.starts_with('V');
            let scope = if is_global { "Cluster" } else { "Namespaced" };
            ensure_crd(cluster, kind::of(api_version, kind, plural), scope).await?;
        }
        cluster.add_namespace(NAMESPACE).await?;
        // Pools share the cluster, so only the limit for each host should bind.
        let configuration = json!({
            "migrations": {"parallelMigrationsPerCluster": 100},
            "developerConfiguration": {"featureGates": ["HostDisk"]},
        });
        let settings =
            json!({"metadata": {"name": "kubevirt"}, "spec": {"configuration": configuration}});
        cluster.create(kind::KUBEVIRT, NAMESPACE, settings).await?;
        // KubeVirt ignores that object until it has a phase.
        let deployed = json!({"status": {"phase": "Deployed", "defaultArchitecture": "amd64"}});
        cluster
            .patch(kind::KUBEVIRT, NAMESPACE, "kubevirt/status", deployed)
            .await?;

        // KubeVirt's webhooks know its own programs by these accounts.
        let (api, controller) = (Port::reserve()?, Port::reserve()?);
        let (api_addr, controller_port) = (api.addr, controller.addr.port());
        self.start(
            "virt-api",
            (NAMESPACE, "kubevirt-apiserver"),
            cluster,
            api,
            |command| {
                command.args(["--listen=127.0.0.1", &format!("--port={}", api_addr.port())]);
                command.args(["--tls-cert-file=tls.crt", "--tls-key-file=tls.key"]);
                command.args(["--handler-cert-file=tls.crt", "--handler-key-file=tls.key"]);
            },
        )
        .await?;
        for (kind, word) in [
            (kind::MUTATING_WEBHOOK, "-mutate"),
            (kind::VALIDATING_WEBHOOK, "-validate"),
        ] {
            let rows = WEBHOOKS.iter().filter(|(_, path, ..)| path.contains(word));
            let hooks: Vec<_> = rows
                .map(|row| webhook(row, &format!("https://{api_addr}")))
                .collect();
            cluster
                .create(
                    kind,
                    "",
                    json!({"metadata": {"name": "virt-api"}, "webhooks": hooks}),
                )
                .await?;
        }
        register_subresources(cluster, api_addr).await?;
        self.start(
            "virt-controller",
            (NAMESPACE, "kubevirt-controller"),
            cluster,
            controller,
            |command| {
                command.args(["--listen=127.0.0.1", &format!("--port={controller_port}")]);
                command.args(["--prom-cert-file=tls.crt", "--prom-key-file=tls.key"]);
                command.arg(format!("--launcher-image={}", crate::nodes::IMAGE));
            },
        )
        .await?;
        let is_held = |lease: &Value| !lease.text("/spec/holderIdentity").is_empty();
        cluster
            .wait(kind::LEASE, NAMESPACE, "virt-controller", is_held)
            .await
            .map(drop)
    }

    /// What virt-handler and KubeVirt's device plugins would add to a host.
    pub(crate) async fn equip_host(cluster: &Cluster, host: &str) -> Result<()> {
        let labels = json!({
            "kubernetes.io/arch": "amd64",
            "machine-type.node.kubevirt.io/q35": "true",
            "host-model-cpu.node.kubevirt.io/sandbox": "true",
            "cpu-model-migration.node.kubevirt.io/sandbox": "true",
        });
        cluster
            .patch(
                kind::NODE,
                "",
                host,
                json!({"metadata": {"labels": labels}}),
            )
            .await?;
        let devices = json!({
            "ephemeral-storage": "1Ti", "devices.kubevirt.io/kvm": "1k",
            "devices.kubevirt.io/tun": "1k", "devices.kubevirt.io/vhost-net": "1k",
        });
        let status = json!({"status": {"capacity": devices, "allocatable": devices}});
        cluster
            .patch(kind::NODE, "", &format!("{host}/status"), status)
            .await
            .map(drop)
    }
}

fn webhook((name, path, resource, operations): &(&str, &str, &str, &str), url: &str) -> Value {
    let group = if resource.starts_with("pods") {
        ""
    } else {
        "kubevirt.io"
    };
    // The administrator also plays virt-handler, whose updates KubeVirt lets through.
    let checked = format!(
        "request.operation != 'UPDATE' || request.resource.resource != 'virtualmachineinstances' || \
         request.userInfo.username != '{ADMIN}'"
    );
    json!({
        "name": format!("{name}.kubevirt.io"),
        "clientConfig": {"url": format!("{url}/{path}"), "caBundle": ca_bundle()},
        "rules": [{
            "operations": operations.split(' ').collect::<Vec<_>>(),
            "apiGroups": [group], "apiVersions": ["v1"], "resources": [resource],
        }],
        "namespaceSelector": {"matchExpressions": [{"key": POOL, "operator": "Exists"}]},
        "matchConditions": [{"name": "checked", "expression": checked}],
        "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 30,
    })
}
