//! The life of a service, from its flags to its exit code.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    num::NonZero,
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    flags,
    http::{self, Metrics, Readiness},
    telemetry, text, tls,
};

/// Well inside the 30 s after which the kubelet kills a pod.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(5);
/// A pod without a CPU limit sees every core of its host, and each thread costs memory.
const MAX_THREADS: usize = 4;
/// Every agent reconnects at once after a change of leader.
const BACKLOG: u32 = 4096;

/// What the parts of one service share.
#[derive(Clone, Default)]
pub struct Process {
    /// Cancelled by SIGTERM or SIGINT, and when the service's main future returns.
    pub shutdown: CancellationToken,
    pub readiness: Readiness,
    pub metrics: Metrics,
    tasks: TaskTracker,
}

impl Process {
    /// Spawns a task that may finish its work after `shutdown`: the exit waits for it.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Spawns a task that is dropped at `shutdown`.
    pub fn background(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(task));
    }

    /// Binds both ports, logs them, starts the HTTP endpoints and returns the gRPC listener.
    ///
    /// Register the readiness conditions first: with none, the service is ready.
    pub fn listen(&self, flags: &flags::Service, default_port: u16) -> anyhow::Result<TcpListener> {
        let grpc = bind(flags.grpc_address(default_port)?, "--listen")?;
        let http = bind(flags.http_address(default_port + 1), "--http-listen")?;
        tracing::info!(grpc = %grpc.local_addr()?, http = %http.local_addr()?, "listening");
        tokio::spawn(http::serve(
            http,
            self.metrics.clone(),
            self.readiness.clone(),
        ));
        Ok(grpc)
    }
}

fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let (socket, address) = socket_for(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| {
        anyhow::anyhow!("cannot listen on {address}: {error}; choose another address with {flag}")
    })
}

/// `[::]` stands for every address: the kubelet probes a pod's first one, of either family.
fn socket_for(address: SocketAddr) -> io::Result<(TcpSocket, SocketAddr)> {
    if address.is_ipv4() {
        return Ok((TcpSocket::new_v4()?, address));
    }
    match TcpSocket::new_v6() {
        Ok(socket) => {
            // The default is the sysctl net.ipv6.bindv6only.
            socket2::SockRef::from(&socket).set_only_v6(false)?;
            Ok((socket, address))
        }
        // A kernel that was booted with ipv6.disable=1.
        Err(_) if address.ip().is_unspecified() => {
            socket_for((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        Err(error) => Err(error),
    }
}

/// Runs a service. An error from `run` is printed as one line, with exit code 1.
///
/// `run` should return soon after [`Process::shutdown`]; it is dropped if it takes over 5 s.
pub fn main<F>(run: impl AsyncFnOnce(F, Process) -> anyhow::Result<()>) -> ExitCode
where
    F: clap::Parser + AsRef<flags::Service>,
{
    let flags: F = flags::parse();
    let name = F::command().get_name().to_owned();
    match start(&name, flags, run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            text::complain(&name, &text::chain(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

fn start<F: AsRef<flags::Service>>(
    name: &str,
    flags: F,
    run: impl AsyncFnOnce(F, Process) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    tls::install_provider();
    raise_file_limit();
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_THREADS))
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let entered = runtime.enter();
    telemetry::init(name, flags.as_ref().log_format)?;
    let process = Process::default();
    cancel_on_signal(process.shutdown.clone())?;
    let result = runtime.block_on(async {
        let work = async {
            let result = run(flags, process.clone()).await;
            process.shutdown.cancel();
            process.tasks.close();
            let _ = tokio::time::timeout(SHUTDOWN_LIMIT, process.tasks.wait()).await;
            result
        };
        let overdue = async {
            process.shutdown.cancelled().await;
            tokio::time::sleep(SHUTDOWN_LIMIT + Duration::from_secs(1)).await;
        };
        tokio::select! {
            result = work => result,
            () = overdue => Ok(()),
        }
    });
    telemetry::flush();
    drop(entered);
    runtime.shutdown_background();
    result
}

/// Each agent and each watch is a socket, and container runtimes start with a soft limit of 1,024.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
}

fn cancel_on_signal(shutdown: CancellationToken) -> anyhow::Result<()> {
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = signal(kind).context("cannot handle signals")?;
        let shutdown = shutdown.clone();
        tokio::spawn(async move {
            signals.recv().await;
            tracing::info!("shutting down");
            shutdown.cancel();
        });
    }
    Ok(())
}
