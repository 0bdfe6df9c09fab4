//! Runs a test on the one runtime that all tests share, and waits for conditions.

use std::{
    fs,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use tokio::{
    runtime::Runtime,
    time::{Instant, sleep},
};

/// How long a condition is awaited. Only a failing test waits this long, so it is sized for an
/// overloaded machine. `DECANT_PATIENCE` gives other seconds.
pub fn patience() -> Duration {
    let chosen = std::env::var("DECANT_PATIENCE").ok();
    secs(chosen.map_or(120, |text| {
        text.parse().expect("DECANT_PATIENCE in seconds")
    }))
}

const TAIL_LINES: usize = 40;

/// Clusters outlive the test that started them, so their tasks and connections cannot live on a
/// runtime of that test's own.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    Runtime::new().expect("a tokio runtime")
});

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Runs work on the shared runtime, with an empty [`log_dir`].
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let _ = fs::remove_dir_all(log_dir());
    RUNTIME.block_on(work)
}

/// Runs a test. If it fails, prints the end of each log in [`log_dir`].
#[track_caller]
pub fn run(test: impl Future<Output = Result<()>>) {
    match catch_unwind(AssertUnwindSafe(|| block_on(test))) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            print_logs();
            panic!("{error:#}");
        }
        Err(panic) => {
            print_logs();
            resume_unwind(panic);
        }
    }
}

/// Tries `check` until it passes. After [`patience`], fails with the last error.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > patience() => {
                return Err(error.context(format!("gave up waiting until {what}")));
            }
            Err(_) => sleep(pause(start)).await,
        }
    }
}

/// Fails if `check` fails at any time during `period`.
pub async fn stays(
    what: &str,
    period: Duration,
    mut check: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    loop {
        check()
            .await
            .with_context(|| format!("it did not stay true that {what}"))?;
        if start.elapsed() > period {
            return Ok(());
        }
        sleep(pause(start)).await;
    }
}

/// Short waits end promptly, and long ones cost little.
pub(crate) fn pause(start: Instant) -> Duration {
    (start.elapsed() / 5).clamp(Duration::from_millis(25), Duration::from_millis(300))
}

/// The root of the checkout.
pub fn repository() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().unwrap_or(tests)
}

/// Where the current test's logs are kept: `target/logs/TEST`.
pub fn log_dir() -> PathBuf {
    let test = std::thread::current().name().map(|n| n.replace("::", "."));
    logs(test.as_deref().unwrap_or("main"))
}

pub(crate) fn logs(name: &str) -> PathBuf {
    repository().join("target/logs").join(name)
}

/// Opens a log for appending.
pub(crate) fn open_log(path: &Path) -> Result<fs::File> {
    fs::create_dir_all(
        path.parent()
            .ok_or_else(|| anyhow!("a log needs a folder"))?,
    )?;
    fs::File::options()
        .create(true)
        .append(true)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Adds a timed line to a stand-in's log.
pub(crate) fn note(log: &Path, line: impl std::fmt::Display) {
    if let Ok(mut file) = open_log(log) {
        let _ = file.write_all(format!("{:.3} {line}\n", jiff::Timestamp::now()).as_bytes());
    }
}

pub(crate) fn tail(log: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

fn print_logs() {
    for entry in fs::read_dir(log_dir()).into_iter().flatten().flatten() {
        eprintln!("--- {}\n{}", entry.path().display(), tail(&entry.path()));
    }
}
