//! Nodes with a real kubelet, containerd and kube-proxy, that change nothing on the machine.
//!
//! [`isolate`] gives the test a network with no way out, and processes and mounts of its own. There
//! the control planes, DNS and a [`Registry`] listen on a bridge. Each [`Node`] is a further set of
//! namespaces on that bridge, under a cgroup of its own, with the machine's files read-only.

mod cgroup;
mod config;
mod init;
mod isolation;
mod network;
mod node;
mod registry;

use std::{ffi::OsStr, process::Command};

use anyhow::{Context, Result, ensure};
pub use init::Stage;
pub use isolation::{isolate, work_folder};
pub use network::{CONTROL, start_dns};
pub use node::{Family, Node};
pub use registry::{IMAGE, REGISTRY, Registry};

/// Runs a program that ends at once, such as `ip` or `mount`.
fn call(program: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
    let mut command = Command::new(program);
    let output = command.args(args).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}", said.trim());
    Ok(())
}

/// Like [`call`], for a line whose words hold no space.
fn call_line(line: &str) -> Result<()> {
    let mut words = line.split_whitespace();
    call(words.next().unwrap_or_default(), words)
}
