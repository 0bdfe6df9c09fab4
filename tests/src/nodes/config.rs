//! The files that a node's programs read, in the node's folder.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::json;

use super::{CONTROL, Family, IMAGE, REGISTRY, network};
use crate::Cluster;

pub(super) const SOCKET: &str = "/run/containerd/containerd.sock";

pub(super) fn cni_folder() -> Result<&'static str> {
    let usual = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];
    let mut found = usual
        .into_iter()
        .filter(|it| Path::new(it).join("ptp").exists());
    found.next().context("the CNI plugins are not installed")
}

pub(super) fn write(folder: &Path, cluster: &Cluster, node: u8, first: Family) -> Result<()> {
    let ranges = first
        .order(network::pod_ranges(node))
        .map(|it| json!([{"subnet": it}]));
    let ipam = json!({
        "type": "host-local", "dataDir": "/run/ipam", "ranges": ranges,
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    });
    let cni =
        json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
    // Lowering an OOM score takes CAP_SYS_RESOURCE, which root in a container may lack.
    let containerd = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{cni_folder}", conf_dir = "{folder}/cni" }}
registry = {{ config_path = "{folder}/registries" }}
"#,
        cni_folder = cni_folder()?,
        folder = folder.display(),
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        // Nothing outside the run can reach its port.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [CONTROL], "clusterDomain": "cluster.local", "resolvConf": "",
        "cgroupDriver": "cgroupfs", "enforceNodeAllocatable": [], "oomScoreAdj": 0,
        "protectKernelDefaults": true, "failSwapOn": false,
        "volumePluginDir": "/var/lib/kubelet/volumeplugins",
        "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100,
    });
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": folder.join("kubeconfig")},
        "mode": "iptables", "bindAddress": network::addresses(node)[0], "clusterCIDR": network::ALL_PODS,
        "oomScoreAdj": 0,
        // Any other values would be written to the machine's sysctls.
        "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    });
    for (name, content) in [
        ("cni/pods.conflist", cni.to_string()),
        ("containerd.toml", containerd),
        (
            &format!("registries/{REGISTRY}/hosts.toml"),
            format!("server = \"http://{REGISTRY}\"\n[host.\"http://{REGISTRY}\"]\n"),
        ),
        ("kubelet.json", kubelet.to_string()),
        ("kube-proxy.json", proxy.to_string()),
        ("kubeconfig", fs::read_to_string(cluster.kubeconfig())?),
    ] {
        let file = folder.join(name);
        fs::create_dir_all(file.parent().unwrap_or(folder))?;
        fs::write(file, content)?;
    }
    Ok(())
}
