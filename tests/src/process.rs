//! Child processes, ports and scratch folders that never outlive this process.
//!
//! Every child joins one process group. A janitor outside that group reads a pipe whose other end
//! only we hold. However we end, SIGKILL included, the pipe closes, and the janitor kills the group
//! and removes the scratch folder.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, ExitStatus, Stdio},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, getrlimit, kill_process, setrlimit};
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use crate::runner::{open_log, patience, tail};

/// The second `rm` takes what a dying process wrote during the first.
const SWEEP: &str = r#"read -r _; kill -s KILL -- "-$1"; rm -rf "$2"; sleep 1; rm -rf "$2""#;

struct Janitor {
    group: i32,
    scratch: PathBuf,
    _pipes: [process::Child; 2],
}

static JANITOR: LazyLock<Janitor> =
    LazyLock::new(|| Janitor::start().expect("the sandbox needs `sh` and a temporary folder"));

impl Janitor {
    fn start() -> Result<Self> {
        // Every watch is a connection, and a whole test run shares this process.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        let _ = setrlimit(Resource::Nofile, files);

        // etcd is quickest on tmpfs.
        let scratch = TempDir::with_prefix_in("decant-", "/dev/shm")
            .or_else(|_| TempDir::with_prefix("decant-"))?
            .keep();
        let shell = |script: &str| {
            let mut shell = process::Command::new("sh");
            shell
                .args(["-c", script, "decant-janitor"])
                .process_group(0);
            shell.stdin(Stdio::piped());
            shell.stdout(Stdio::null()).stderr(Stdio::null());
            shell
        };
        let leader = shell("read -r _").spawn()?;
        let group = leader.id();
        let sweeper = shell(SWEEP).arg(group.to_string()).arg(&scratch).spawn()?;
        Ok(Self {
            group: group.try_into()?,
            scratch,
            _pipes: [leader, sweeper],
        })
    }
}

/// A new folder, removed when it is dropped or this process ends.
pub fn scratch() -> Result<TempDir> {
    Ok(TempDir::new_in(&JANITOR.scratch)?)
}

/// A command whose process ends when it is dropped or this process ends. It inherits no variable
/// that could point it at anything outside the sandbox.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let ours = ["DECANT_", "OTEL_", "KUBE", "HELM_"];
        if ours.iter().any(|prefix| upper.starts_with(prefix)) || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
        .env("HOME", &JANITOR.scratch)
        .env_remove("XDG_CONFIG_HOME")
        .process_group(JANITOR.group)
        .stdin(Stdio::null())
        .kill_on_drop(true);
    command
}

/// What a finished command left.
#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Runs a command to its end.
    pub async fn of(command: &mut Command) -> Result<Self> {
        let output = timeout(patience(), command.output())
            .await
            .with_context(|| format!("{:?} did not end", command.as_std()))?
            .with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        Ok(Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        })
    }

    /// The standard output, if the command succeeded.
    pub fn success(self) -> Result<String> {
        let Self {
            code,
            stdout,
            stderr,
        } = self;
        ensure!(code == Some(0), "exit code {code:?}: {stderr}{stdout}");
        Ok(stdout)
    }
}

/// A running program that writes to a log. Dropping it kills it.
pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts a [`command`], appending its output to `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Result<Self> {
        let file = open_log(&log)?;
        command.stdout(file.try_clone()?).stderr(file);
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        Ok(Self {
            command,
            child,
            log,
        })
    }

    pub fn pid(&self) -> Result<u32> {
        self.child.id().context("the process has ended")
    }

    /// The most memory that it has had resident, in MiB. Linux only.
    pub fn peak_memory(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()?))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = line.and_then(|line| line.split_whitespace().next());
        Ok(kib.context("no VmHWM")?.parse::<f64>()? / 1024.0)
    }

    /// The processor time that it has used. Linux only.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid()?))?;
        // After the name come the state, ten more fields, and the user and system ticks.
        let fields = stat.rsplit(')').next().unwrap_or_default();
        let ticks = fields
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(str::parse::<f64>);
        let per_second = rustix::param::clock_ticks_per_second() as f64;
        Ok(Duration::from_secs_f64(
            ticks.sum::<Result<f64, _>>()? / per_second,
        ))
    }

    /// Sends a signal: `Signal::STOP` freezes the process, and `Signal::CONT` wakes it.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        send(self.pid()?, signal)
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            self.child.kill().await?;
        }
        Ok(())
    }

    /// Sends SIGTERM and waits for the end.
    pub async fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.wait().await
    }

    /// Kills the process if it still runs, and starts it again with the same arguments.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill().await?;
        self.child = self.command.spawn()?;
        Ok(())
    }

    pub async fn wait(&mut self) -> Result<ExitStatus> {
        match timeout(patience(), self.child.wait()).await {
            Ok(status) => Ok(status?),
            Err(_) => bail!("{} did not end:\n{}", self.log.display(), tail(&self.log)),
        }
    }

    /// Waits for the end, and fails unless the exit code is 0.
    pub async fn succeeds(&mut self) -> Result<()> {
        let status = self.wait().await?;
        ensure!(status.success(), "{status}:\n{}", tail(&self.log));
        Ok(())
    }

    /// Fails, with the end of the log, if the process has ended.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => bail!("{}: {status}:\n{}", self.log.display(), tail(&self.log)),
        }
    }

    /// Waits until `ready` passes, and fails at once if the process ends first.
    pub async fn until(&mut self, mut ready: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        let what = format!("the writer of {} is ready", self.log.display());
        crate::eventually(&what, async || match self.ensure_running() {
            Ok(()) => ready().await.map(Ok),
            ended => Ok(ended),
        })
        .await?
    }

    /// All that it has printed, across restarts.
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }
}

fn send(pid: u32, signal: Signal) -> Result<()> {
    let pid = Pid::from_raw(pid.try_into()?).context("no process ID")?;
    Ok(kill_process(pid, signal)?)
}

/// A loopback TCP port for a child to listen on. Displays as `127.0.0.1:PORT`.
///
/// It lies below the range of outgoing connections, and holding the UDP port of the same number
/// keeps other sandboxes off it, even while its listener restarts.
pub struct Port {
    pub addr: SocketAddr,
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        (0..1000)
            .find_map(|_| {
                let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(12_000..32_000)));
                let _claim = UdpSocket::bind(addr).ok()?;
                TcpListener::bind(addr).ok()?;
                Some(Self { addr, _claim })
            })
            .context("no free port on loopback")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

    use super::*;

    const AS_VICTIM: &str = "SANDBOX_VICTIM";

    /// Runs itself again as the victim, whose child holds the victim's standard error open.
    #[test]
    fn nothing_outlives_a_sandbox_that_is_terminated_or_killed() {
        crate::run(async {
            if std::env::var_os(AS_VICTIM).is_some() {
                let mut child = command("sleep").arg("600").spawn()?;
                eprintln!("{}", JANITOR.scratch.display());
                return Ok(child.wait().await.map(drop)?);
            }
            for signal in [Signal::TERM, Signal::KILL] {
                let mut victim = command(std::env::current_exe()?)
                    .args(["nothing_outlives_a_sandbox", "--nocapture"])
                    .env(AS_VICTIM, "1")
                    .stdout(Stdio::null())
                    .stderr(Stdio::piped())
                    .spawn()?;
                let mut said = BufReader::new(victim.stderr.take().unwrap());
                let mut scratch = String::new();
                said.read_line(&mut scratch).await?;
                let scratch = Path::new(scratch.trim());
                assert!(scratch.is_dir());

                send(victim.id().unwrap(), signal)?;
                timeout(patience(), said.read_to_end(&mut vec![]))
                    .await
                    .context("the child lives on")??;
                crate::eventually("the scratch folder is gone", async || {
                    ensure!(!scratch.exists());
                    Ok(())
                })
                .await?;
            }
            Ok(())
        });
    }
}
