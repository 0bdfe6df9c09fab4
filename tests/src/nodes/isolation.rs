//! The namespaces that hold a whole run. When their first process ends, the kernel ends the rest.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::{call, call_line, cgroup, config, init, network};
use crate::{eventually, repository, runner::logs, tools::Tool};

const WORK: &str = "DECANT_NODES_WORK";
const RUN: &str = "DECANT_NODES_RUN";
pub(super) const UNSHARE: &str = "unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc --propagation=private";

/// Each program, and the Debian package that has it.
const INSTALLED: [(&str, &str); 11] = [
    ("buildah", "buildah"),
    ("busybox", "busybox-static"),
    ("conntrack", "conntrack"),
    ("containerd", "containerd"),
    ("docker-registry", "docker-registry"),
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("runc", "runc"),
    ("setpriv", "util-linux"),
    ("skopeo", "skopeo"),
    ("unshare", "util-linux"),
];

/// Runs `command` as the first process of the namespaces, and then removes what is outside them.
pub async fn isolate(command: &[OsString]) -> Result<ExitCode> {
    check_machine()?;
    // Nothing can be fetched from inside.
    for tool in Tool::FOR_NODES {
        tool.path()?;
    }
    let _ = std::fs::remove_dir_all(logs("nodes"));
    let (work, run) = (tempfile::tempdir()?, cgroup::Run(std::process::id()));
    let mut first = Command::new("setpriv");
    first
        .arg("--pdeathsig=KILL")
        .args(UNSHARE.split(' '))
        .arg(env::current_exe()?)
        .args(["stage", "control", "--"])
        .args(command)
        .env(WORK, work.path())
        .env(RUN, run.0.to_string())
        .kill_on_drop(true);
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let succeeded = async {
        run.create()?;
        tokio::select! {
            status = first.status() => anyhow::Ok(status?.success()),
            _ = interrupt.recv() => Ok(false),
            _ = terminate.recv() => Ok(false),
        }
    }
    .await;
    eventually("the nodes' cgroups are gone", async || run.remove()).await?;
    Ok(ExitCode::from(u8::from(!succeeded?)))
}

fn check_machine() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "real kubelets need root"
    );
    let mut missing: Vec<_> = INSTALLED
        .iter()
        .filter(|(program, _)| on_path(program).is_err())
        .map(|(_, package)| *package)
        .collect();
    if config::cni_folder().is_err() {
        missing.push("containernetworking-plugins");
    }
    ensure!(
        missing.is_empty(),
        "install the packages {}",
        missing.join(" ")
    );
    for hidden in ["/run", "/var/lib", "/var/log", "/var/tmp"] {
        ensure!(
            !repository().starts_with(hidden) && !env::temp_dir().starts_with(hidden),
            "the nodes have a {hidden} of their own, so the checkout and TMPDIR must be elsewhere"
        );
    }
    Ok(())
}

pub(super) fn on_path(program: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut files = env::split_paths(&path).map(|folder| folder.join(program));
    files
        .find(|file| file.is_file())
        .with_context(|| format!("{program} is not on PATH"))
}

/// A folder in memory that the test and every node see. Fails outside [`isolate`].
pub fn work_folder() -> Result<PathBuf> {
    let folder = env::var_os(WORK).context("these tests run only through `make test-nodes`")?;
    Ok(folder.into())
}

pub(super) fn run_id() -> Result<String> {
    Ok(env::var(RUN)?)
}

/// The first process of the namespaces.
pub(super) fn control(command: &[OsString]) -> Result<ExitCode> {
    // buildah keeps its state in the last three, and the sandbox's scratch folder is in the first.
    let own = ["/dev/shm", "/run", "/var/lib", "/var/tmp"].map(Path::new);
    for folder in own.into_iter().chain([&*work_folder()?]) {
        call("mount", [Path::new("-ttmpfs"), Path::new("tmpfs"), folder])?;
    }
    call_line("ip link set lo up")?;
    network::set_up_bridge()?;
    let (program, args) = command.split_first().context("no command")?;
    let mut command = std::process::Command::new(program);
    init::reap_until_one_ends(&[command.args(args).spawn()?])
}
