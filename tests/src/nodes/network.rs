//! The bridge that joins the nodes, their addresses, and the cluster's DNS.

use std::{fs, net::Ipv4Addr, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{call_line, work_folder};
use crate::{Cluster, Object, process::Process, runner::logs, tools::Tool};

/// Where the control planes, DNS and the registry listen.
pub const CONTROL: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
/// Nodes are numbered from 1 to this, across all clusters.
pub(super) const NODES: u8 = 4;
pub(super) const ALL_PODS: &str = "10.244.0.0/16,fd00:244::/32";

/// A node's own addresses, IPv4 first.
pub(super) fn addresses(node: u8) -> [String; 2] {
    [format!("10.200.0.1{node}"), format!("fd00:200::1{node}")]
}

/// The addresses of its pods, IPv4 first.
pub(super) fn pod_ranges(node: u8) -> [String; 2] {
    [
        format!("10.244.{node}.0/24"),
        format!("fd00:244:{node}::/64"),
    ]
}

pub(super) fn set_up_bridge() -> Result<()> {
    call_line("ip link add br0 address 02:00:00:00:00:01 up type bridge")?;
    call_line(&format!("ip address add {CONTROL}/24 dev br0"))?;
    call_line("ip address add fd00:200::1/64 dev br0 nodad")?;
    route_to_pods_but_of(0)
}

fn route_to_pods_but_of(own: u8) -> Result<()> {
    for node in (1..=NODES).filter(|node| *node != own) {
        for (range, address) in pod_ranges(node).iter().zip(addresses(node)) {
            call_line(&format!("ip route add {range} via {address}"))?;
        }
    }
    Ok(())
}

/// Joins the network namespace of `pid` to the bridge, where it finds `eth0`.
pub(super) fn plug_in(node: u8, pid: u32) -> Result<()> {
    // That of the last boot goes only once the kernel has freed its namespace.
    let _ = call_line(&format!("ip link delete node{node}"));
    call_line(&format!(
        "ip link add node{node} master br0 up type veth peer name eth0 address 02:00:00:00:00:1{node} netns {pid}"
    ))
}

/// Off the bridge, a node's packets vanish, and no connection to it is closed or refused.
pub(super) fn set_connected(node: u8, is_connected: bool) -> Result<()> {
    let master = if is_connected {
        "master br0"
    } else {
        "nomaster"
    };
    call_line(&format!("ip link set node{node} {master}"))
}

/// In a node, once it is plugged in.
pub(super) fn set_up_node(node: u8) -> Result<()> {
    let [v4, v6] = addresses(node);
    call_line("ip link set lo up")?;
    call_line("ip link set eth0 up")?;
    call_line(&format!("ip address add {v4}/24 dev eth0"))?;
    call_line(&format!("ip address add {v6}/64 dev eth0 nodad"))?;
    // kube-proxy rewrites a packet for a Service only if it has a route.
    call_line(&format!("ip route add default via {CONTROL}"))?;
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        fs::write(Path::new("/proc/sys/net").join(setting), "1")?;
    }
    route_to_pods_but_of(node)
}

/// Starts CoreDNS for a cluster's Services. It forwards nothing.
pub fn start_dns(cluster: &Cluster) -> Result<Process> {
    let kubeconfig = cluster.kubeconfig();
    let config: Value = serde_json::from_slice(&fs::read(&kubeconfig)?)?;
    let (path, context) = (
        kubeconfig.to_str().context("not UTF-8")?,
        config.text("/current-context"),
    );
    let file = work_folder()?.join("Corefile");
    let zone = format!("kubernetes cluster.local {{\nkubeconfig {path} {context}\n}}");
    fs::write(
        &file,
        format!(".:53 {{\nbind {CONTROL}\nerrors\n{zone}\n}}\n"),
    )?;
    let mut coredns = Tool::Coredns.command()?;
    coredns.arg("-conf").arg(file);
    Process::start(coredns, logs("nodes").join("coredns.log"))
}
