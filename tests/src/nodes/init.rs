//! What runs as the first process of a namespace, through `decant-dev stage`.

use std::{
    ffi::OsString,
    fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitCode},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{WaitOptions, wait};

use super::{call_line, cgroup, config, isolation, network};

/// What the kubelet wants of the kernel. Each node is shown files that say so already.
const KERNEL_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

#[derive(clap::Subcommand)]
pub enum Stage {
    /// Sets up the bridge, and runs the test
    Control { command: Vec<OsString> },
    /// Enters a new cgroup, and becomes the command
    Join {
        run: u32,
        cgroup: String,
        command: Vec<OsString>,
    },
    /// Is a node, whose files are in the current folder
    Node(Machine),
}

#[derive(clap::Args)]
pub struct Machine {
    name: String,
    number: u8,
    boot_id: String,
    addresses: String,
    kubelet: PathBuf,
    kube_proxy: PathBuf,
}

impl Stage {
    pub fn run(self) -> Result<ExitCode> {
        // Anywhere else, what follows would change the machine's own mounts and network.
        ensure!(
            std::process::id() == 1,
            "this is for `make test-nodes` alone"
        );
        match self {
            Self::Control { command } => isolation::control(&command),
            Self::Join {
                run,
                cgroup,
                command,
            } => {
                cgroup::Run(run).join(&cgroup)?;
                let (program, args) = command.split_first().context("no command")?;
                Err(Command::new(program).args(args).exec().into())
            }
            Self::Node(machine) => machine.run(),
        }
    }
}

impl Machine {
    fn run(&self) -> Result<ExitCode> {
        // This one setting belongs to the UTS namespace.
        fs::write("/proc/sys/kernel/hostname", &self.name)?;
        cgroup::mount_own()?;
        guard_kernel_settings(&self.boot_id)?;
        hide_devices()?;
        for (own, place) in [("lib", "/var/lib"), ("log", "/var/log")] {
            fs::create_dir_all(own)?;
            call_line(&format!("mount --bind {own} {place}"))?;
        }
        call_line("mount -t tmpfs tmpfs /run")?;
        call_line("mount -o remount,bind,ro /")?;
        call_line("mount --make-rshared /")?;
        await_file("/sys/class/net/eth0");
        network::set_up_node(self.number)?;

        let start = |program: &Path, args: &str| {
            let mut command = Command::new(program);
            // runc writes there.
            command.env("TMPDIR", "/run").args(args.split(' ')).spawn()
        };
        let containerd = start("containerd".as_ref(), "--config=containerd.toml")?;
        await_file(config::SOCKET);
        let flags = format!(
            "--config=kubelet.json --kubeconfig=kubeconfig --node-ip={}",
            self.addresses
        );
        let kubelet = start(&self.kubelet, &flags)?;
        let kube_proxy = start(&self.kube_proxy, "--config=kube-proxy.json")?;
        reap_until_one_ends(&[containerd, kubelet, kube_proxy])
    }
}

/// Makes `/proc/sys` read-only but for `net/`, which belongs to the network namespace.
fn guard_kernel_settings(boot_id: &str) -> Result<()> {
    call_line("mount --bind /proc/sys /proc/sys")?;
    call_line("mount --bind /proc/sys/net /proc/sys/net")?;
    call_line("mount -o remount,bind,ro /proc/sys")?;
    if Path::new("/proc/sysrq-trigger").exists() {
        call_line("mount --bind /dev/null /proc/sysrq-trigger")?;
    }
    for (setting, value) in KERNEL_SETTINGS
        .into_iter()
        .chain([("kernel/random/boot_id", boot_id)])
    {
        let file = setting.replace('/', ".");
        fs::write(&file, format!("{value}\n"))?;
        call_line(&format!("mount --bind {file} /proc/sys/{setting}"))?;
    }
    Ok(())
}

/// A `/dev` without disks.
fn hide_devices() -> Result<()> {
    fs::create_dir_all("dev")?;
    call_line("mount -t tmpfs -o mode=755 tmpfs dev")?;
    call_line("cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev/")?;
    // The kubelet's OOM watcher opens kmsg.
    for (target, link) in [
        ("null", "dev/kmsg"),
        ("pts/ptmx", "dev/ptmx"),
        ("/proc/self/fd", "dev/fd"),
    ] {
        symlink(target, link)?;
    }
    call_line("mount --move dev /dev")?;
    call_line("mount -t devpts -o X-mount.mkdir,newinstance,ptmxmode=666 devpts /dev/pts")?;
    call_line("mount -t tmpfs -o X-mount.mkdir tmpfs /dev/shm")
}

/// The test gives up on a node that takes too long.
fn await_file(path: &str) {
    while !Path::new(path).exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Orphans come to a namespace's first process, and containerd's shims are orphans by design.
pub(super) fn reap_until_one_ends(children: &[Child]) -> Result<ExitCode> {
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && children
                .iter()
                .any(|it| it.id() == pid.as_raw_pid().unsigned_abs())
        {
            return Ok(ExitCode::from(u8::from(status.exit_status() != Some(0))));
        }
    }
}
