//! What Decant's programs share: start-up, telemetry, Kubernetes access, identity and transport.
//!
//! A service calls [`main`], checks its settings, and then calls [`Process::listen`]. Nothing is
//! logged before that call, so a start-up failure is the only line of output.

pub mod backoff;
pub mod connect;
pub mod detached;
pub mod flags;
pub mod grpc;
pub mod http;
pub mod identity;
pub mod k8s;
pub mod lease;
pub mod link;
pub mod pki;
mod process;
pub mod revocation;
pub mod telemetry;
pub mod text;
pub mod tls;

pub use process::{Process, main};

/// Property tests draw the same cases in every run, unless `PROPTEST_RNG_SEED` names others.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Locks data that stays valid even if a holder of the lock panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Tells this replica from others: the name of its pod or machine.
fn replica_name() -> String {
    let name =
        flags::variable("HOSTNAME").or_else(|| std::fs::read_to_string("/etc/hostname").ok());
    text::clean(name.as_deref().unwrap_or("unknown").trim(), 63)
}
