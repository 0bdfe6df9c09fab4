//! A registry on the bridge, and the images that a run needs besides Decant's.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::json;
use tokio::{net::TcpStream, process::Command};

use super::{call, isolation::on_path, work_folder};
use crate::{
    harness::Program,
    process::{Output, Process, command},
    runner::logs,
};

pub const REGISTRY: &str = "10.200.0.1:5000";
/// What every pod of the sandbox names. It is busybox, and idles until it gets SIGTERM. Only real
/// kubelets pull it, and they find it in the [`Registry`].
pub const IMAGE: &str = "10.200.0.1:5000/idle:1";
/// Stands in for the Rust image, which cannot be pulled.
const BUILDER: &str = "localhost/builder";

const IDLE: &str = "trap 'exit 0' TERM; sleep 1000000 & wait";
/// Puts the programs that were built outside where `cargo build --release --target T` would.
const CARGO: &str = r#"#!/bin/sh
set -eu
while [ "$1" != --target ]; do shift; done
mkdir -p "target/$2"
ln -s /built "target/$2/release"
"#;

pub struct Registry {
    _process: Process,
}

impl Registry {
    /// Starts it with [`IMAGE`] in it.
    pub async fn start() -> Result<Self> {
        let folder = work_folder()?.join("registry");
        fs::create_dir(&folder)?;
        let config = json!({
            "version": "0.1", "http": {"addr": REGISTRY},
            "storage": {"filesystem": {"rootdirectory": folder}},
        });
        fs::write(folder.join("config.yml"), config.to_string())?;
        let mut serve = command("docker-registry");
        serve.arg("serve").arg(folder.join("config.yml"));
        let mut process = Process::start(serve, logs("nodes").join("registry.log"))?;
        process
            .until(async || Ok(TcpStream::connect(REGISTRY).await.map(drop)?))
            .await?;
        let settings = folder.join("registries.conf");
        fs::write(
            &settings,
            format!("[[registry]]\nlocation = \"{REGISTRY}\"\ninsecure = true\n"),
        )?;
        // In this run's mounts only. `buildah manifest push` 1.28 heeds no variable that names it.
        call(
            "mount",
            [
                Path::new("--bind"),
                &settings,
                Path::new("/etc/containers/registries.conf"),
            ],
        )?;
        let registry = Self { _process: process };

        let root = tempfile::tempdir_in(work_folder()?)?;
        add_busybox(root.path()).await?;
        registry.commit(root.path(), IMAGE).await?;
        Output::of(registry.command("buildah").args(["push", IMAGE]))
            .await?
            .success()?;
        add_toolchain(root.path()).await?;
        registry.commit(root.path(), BUILDER).await?;
        Ok(registry)
    }

    /// A command under which buildah, skopeo, `make image` and `deploy/release.sh` use this
    /// registry and its builder, and build for this machine alone.
    pub fn command(&self, program: &str) -> Command {
        let arch = std::env::consts::ARCH
            .replace("x86_64", "amd64")
            .replace("aarch64", "arm64");
        let mut command = command(program);
        command
            .env("BUILDAH_ISOLATION", "chroot")
            .env("BUILDER", BUILDER)
            .env("PLATFORMS", format!("linux/{arch}"))
            .env("HELM_PUSH_FLAGS", "--plain-http");
        command
    }

    async fn commit(&self, root: &Path, image: &str) -> Result<()> {
        let root = root.to_str().context("not UTF-8")?;
        let idle = json!(["/bin/sh", "-c", IDLE]).to_string();
        for args in [
            &["from", "--name=work", "scratch"][..],
            &["copy", "work", root, "/"],
            &["config", "--env=PATH=/bin", "--cmd", &idle, "work"],
            &["commit", "--rm", "work", image],
        ] {
            Output::of(self.command("buildah").args(args))
                .await?
                .success()?;
        }
        Ok(())
    }
}

async fn add_busybox(root: &Path) -> Result<()> {
    add_program(root, "busybox").await?;
    let applets = Output::of(command("busybox").arg("--list"))
        .await?
        .success()?;
    for applet in applets
        .lines()
        .filter(|it| !["busybox", "install"].contains(it))
    {
        symlink("busybox", root.join("bin").join(applet))?;
    }
    Ok(())
}

/// What `deploy/image/compile.sh` finds in the Rust image.
async fn add_toolchain(root: &Path) -> Result<()> {
    add_program(root, "install").await?;
    fs::write(root.join("bin/cargo"), CARGO)?;
    fs::set_permissions(root.join("bin/cargo"), fs::Permissions::from_mode(0o755))?;
    let roots = "/etc/ssl/certs/ca-certificates.crt";
    copy(roots.as_ref(), &root.join(&roots[1..]))?;
    for program in Program::SERVICES.into_iter().chain([Program::Cli]) {
        let built = Program::Cli.path()?.with_file_name("../static");
        copy(
            &built.join(program.name()),
            &root.join("built").join(program.name()),
        )?;
    }
    Ok(())
}

/// Copies one of this machine's programs to `/bin`, with its libraries.
async fn add_program(root: &Path, name: &str) -> Result<()> {
    let program = on_path(name)?;
    copy(&program, &root.join("bin").join(name))?;
    let libraries = Output::of(command("ldd").arg(&program)).await?.stdout;
    for library in libraries
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
    {
        copy(library.as_ref(), &root.join(&library[1..]))?;
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}
