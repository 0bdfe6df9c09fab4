//! One of Decant's programs, from its command line to its running process.

use std::{
    ffi::OsStr,
    net::SocketAddr,
    ops::{Deref, DerefMut},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    time::timeout,
};

use crate::{
    eventually, log_dir, patience,
    process::{Output, Port, Process, command},
    repository,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Decider,
    InfraActuator,
    GuestActuator,
    Cli,
}

impl Program {
    pub const SERVICES: [Self; 3] = [Self::Decider, Self::InfraActuator, Self::GuestActuator];

    pub fn name(self) -> &'static str {
        match self {
            Self::Decider => "decant-decider",
            Self::InfraActuator => "decant-actuator-infra",
            Self::GuestActuator => "decant-actuator-guest",
            Self::Cli => "decant",
        }
    }

    /// The build of the same profile as this process.
    pub fn path(self) -> Result<PathBuf> {
        let this = std::env::current_exe()?;
        let folder = this
            .ancestors()
            .skip(1)
            .find(|folder| !folder.ends_with("deps"));
        let path = folder.context("no build folder")?.join(self.name());
        ensure!(
            path.exists(),
            "{} is missing; run `cargo build` first",
            path.display()
        );
        Ok(path)
    }

    /// The build of the last release.
    pub fn released(self) -> Result<PathBuf> {
        let path = released_dir().join(self.name());
        ensure!(
            path.exists(),
            "{} is missing; run `make released` first",
            path.display()
        );
        Ok(path)
    }

    /// A [`command`] with no arguments.
    pub fn command(self) -> Result<Command> {
        Ok(command(self.path()?))
    }
}

/// Where `make released` puts the programs of the last release, and under `source` its files.
pub fn released_dir() -> PathBuf {
    repository().join("target/released")
}

/// `current`, with the last release's build of `program`.
pub fn as_released(program: Program, current: &Command) -> Result<Command> {
    let mut released = command(program.released()?);
    released.args(current.as_std().get_args());
    for (name, value) in current.as_std().get_envs() {
        released.envs(value.map(|value| (name, value)));
    }
    Ok(released)
}

/// A service that has not started yet. A later flag overrides an earlier one.
pub struct Launch {
    command: Command,
    name: String,
    grpc: Port,
    http: Port,
}

impl Launch {
    /// Has `args`, and then loopback ports of its own.
    pub fn new(program: Program, args: &[String]) -> Result<Self> {
        let (grpc, http) = (Port::reserve()?, Port::reserve()?);
        let mut command = program.command()?;
        command
            .args(args)
            .arg(format!("--listen={grpc}"))
            .arg(format!("--http-listen={http}"));
        let name = format!("{}-{}", program.name(), grpc.addr.port());
        command.env("HOSTNAME", &name);
        Ok(Self {
            command,
            name,
            grpc,
            http,
        })
    }

    /// Runs the last release's build of `program` instead.
    pub fn released(self, program: Program) -> Result<Self> {
        let command = as_released(program, &self.command)?;
        Ok(Self { command, ..self })
    }

    /// Where its gRPC will be.
    pub fn addr(&self) -> SocketAddr {
        self.grpc.addr
    }

    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.args([name.as_ref(), value.as_ref()])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Exports its spans, promptly, to a [`super::Collector`].
    pub fn tracing_to(self, collector: SocketAddr) -> Self {
        self.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{collector}"))
            .env("OTEL_BSP_SCHEDULE_DELAY", "200")
    }

    /// Starts it, and does not wait: see [`Service::ready`].
    pub fn start(self) -> Result<Service> {
        let process = Process::start(self.command, log_dir().join(format!("{}.log", self.name)))?;
        Ok(Service {
            process,
            grpc: self.grpc,
            http: self.http,
        })
    }

    /// Runs it to its end, for a start that should fail.
    pub async fn output(mut self) -> Result<Output> {
        Output::of(&mut self.command).await
    }
}

/// A running service. It derefs to [`Process`], and keeps its ports across a restart.
pub struct Service {
    process: Process,
    grpc: Port,
    http: Port,
}

impl Service {
    /// Where its gRPC is.
    pub fn addr(&self) -> SocketAddr {
        self.grpc.addr
    }

    /// The status and body of `/metrics`, `/healthz` or `/readyz`.
    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        get(self.http.addr, path).await
    }

    /// Waits until `/readyz` answers 200.
    pub async fn ready(&mut self) -> Result<()> {
        let addr = self.http.addr;
        let ready = async || {
            let (status, body) = get(addr, "/readyz").await?;
            ensure!(status == 200, "{body}");
            Ok(())
        };
        self.process.until(ready).await
    }

    /// Waits until `/readyz` answers 503, and returns why.
    pub async fn unready(&self) -> Result<String> {
        eventually("/readyz reports trouble", async || {
            let (status, body) = self.get("/readyz").await?;
            let trouble = |line: &str| line.contains("not ready") && !line.ends_with("starting");
            ensure!(status == 503 && body.lines().any(trouble), "{body}");
            Ok(body)
        })
        .await
    }

    /// The sum of the samples whose line starts with `series`, such as `decant_leader `.
    pub async fn metric(&self, series: &str) -> Result<f64> {
        let (_, text) = self.get("/metrics").await?;
        let samples = text.lines().filter(|line| line.starts_with(series));
        samples
            .map(|line| Ok(line.rsplit(' ').next().unwrap_or(line).parse::<f64>()?))
            .sum()
    }
}

async fn get(addr: SocketAddr, path: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(addr).await?;
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await?;
    let mut answer = String::new();
    timeout(patience(), stream.read_to_string(&mut answer)).await??;
    let (head, body) = answer.split_once("\r\n\r\n").context("not HTTP")?;
    Ok((
        head.split(' ').nth(1).context("no status")?.parse()?,
        body.into(),
    ))
}

impl Deref for Service {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Service {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
