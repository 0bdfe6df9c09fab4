//! One node, as its test sees it.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{config, isolation, network, work_folder};
use crate::{
    Cluster, Object,
    cluster::unique,
    eventually,
    harness::Program,
    kind,
    process::{Process, command},
    runner::logs,
    tools::Tool,
};

/// Every node has both. The first is the one that the kubelet probes its pods on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub(super) fn order<T>(self, [v4, v6]: [T; 2]) -> [T; 2] {
        match self {
            Self::Ipv4 => [v4, v6],
            Self::Ipv6 => [v6, v4],
        }
    }
}

/// Its disk lasts across boots. Dropping it pulls its plug.
pub struct Node {
    pub name: String,
    cluster: Cluster,
    number: u8,
    first: Family,
    folder: PathBuf,
    running: Option<Process>,
}

impl Node {
    /// A node of a cluster from [`Cluster::start_for_kubelets`], switched off. No two may have the
    /// same `number`, whatever their clusters.
    pub fn new(cluster: &Cluster, name: &str, number: u8, first: Family) -> Result<Self> {
        ensure!(
            (1..=network::NODES).contains(&number),
            "no address for node {number}"
        );
        let folder = work_folder()?.join(name);
        config::write(&folder, cluster, number, first)?;
        Ok(Self {
            name: name.into(),
            cluster: cluster.clone(),
            number,
            first,
            folder,
            running: None,
        })
    }

    /// Switches it on, and waits until its Node is Ready from this boot.
    pub async fn boot(&mut self) -> Result<Value> {
        let (dev, boot) = (Program::Cli.path()?.with_file_name("decant-dev"), boot_id());
        let (unshare, flags) = isolation::UNSHARE.split_once(' ').context("no flags")?;
        let mut init = command(unshare);
        init.args(flags.split(' '))
            .arg(&dev)
            .args([
                "stage",
                "join",
                &isolation::run_id()?,
                &unique("boot-"),
                "--",
            ])
            .args(["unshare", "--cgroup"])
            .arg(&dev)
            .args(["stage", "node", &self.name, &self.number.to_string(), &boot])
            .arg(self.first.order(network::addresses(self.number)).join(","))
            .args([Tool::Kubelet.path()?, Tool::KubeProxy.path()?])
            .current_dir(&self.folder);
        let log = logs("nodes").join(format!("{}.log", self.name));
        let init = self.running.insert(Process::start(init, log)?);
        let pid = init.pid()?;
        eventually("the node has a network of its own", async || {
            let of = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net"));
            ensure!(of(&pid.to_string())? != of("self")?);
            Ok(())
        })
        .await?;
        network::plug_in(self.number, pid)?;
        let get = async || self.cluster.get(kind::NODE, "", &self.name).await;
        init.until(async || {
            let node = get().await?;
            let is_this_boot = node.text("/status/nodeInfo/bootID") == boot;
            ensure!(
                is_this_boot && node.is("Ready"),
                "{}",
                node["status"]["conditions"]
            );
            Ok(())
        })
        .await?;
        get().await
    }

    /// Its `/var/log`, which lasts across boots.
    pub fn var_log(&self) -> PathBuf {
        self.folder.join("log")
    }

    /// Ends every process at once. Their sockets are closed, so this is no silent loss.
    pub async fn pull_plug(&mut self) -> Result<()> {
        self.running.take().context("it is off")?.kill().await
    }

    /// While it is not connected it runs on, and its peers hear nothing at all.
    pub fn set_connected(&self, is_connected: bool) -> Result<()> {
        network::set_connected(self.number, is_connected)
    }
}

fn boot_id() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}
