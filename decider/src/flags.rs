//! The decider's command line.

use std::{num::NonZeroUsize, path::PathBuf};

use decant_core::Settings;
use decant_runtime::flags;
use jiff::SignedDuration;

use crate::server;

/// Keeps the deadlines of evacuations and commands the actuators
#[derive(Debug, clap::Parser)]
#[command(name = "decant-decider", version)]
pub struct Flags {
    /// Where the Evacuations, the Lease and the CA are kept
    #[arg(long, env = "DECANT_NAMESPACE", default_value = "decant-system", value_parser = name)]
    pub namespace: String,

    /// Tells this installation's cordons from another's on the same guest [default: the namespace]
    #[arg(long, env = "DECANT_INSTALLATION", value_name = "NAME", value_parser = name)]
    pub installation: Option<String>,

    /// The infra cluster whose VMs may be nodes of the guests of their own namespace without a grant
    #[arg(long, env = "DECANT_HOME_INFRA", value_name = "NAME", default_value = "infra", value_parser = name)]
    home_infra: String,

    /// How long to wait for an absent agent before going on without it
    #[arg(long, env = "DECANT_AGENT_GRACE", value_name = "DURATION", default_value = "30s", value_parser = duration)]
    agent_grace: SignedDuration,

    /// How long to keep a finished Evacuation
    #[arg(long, env = "DECANT_RETENTION", value_name = "DURATION", default_value = "31d", value_parser = duration)]
    retention: SignedDuration,

    /// How many finished Evacuations to keep at most
    #[arg(
        long,
        env = "DECANT_RETENTION_COUNT",
        value_name = "COUNT",
        default_value = "5000"
    )]
    retention_count: usize,

    /// Stop fallbacks of migratable VMs after this many failed migrations in a row in an infra cluster
    #[arg(
        long,
        env = "DECANT_BREAKER_FAILURES",
        value_name = "COUNT",
        default_value = "10"
    )]
    breaker_failures: NonZeroUsize,

    /// The failures of --breaker-failures must span this many namespaces
    #[arg(
        long,
        env = "DECANT_BREAKER_NAMESPACES",
        value_name = "COUNT",
        default_value = "3"
    )]
    breaker_namespaces: NonZeroUsize,

    /// How long a host of a maintenance may take to drain, to reboot or to recover before it alerts
    #[arg(long, env = "DECANT_HOST_TIMEOUT", value_name = "DURATION", default_value = "30m", value_parser = duration)]
    host_timeout: SignedDuration,

    #[command(flatten)]
    pub service: flags::Service,

    #[command(flatten)]
    pub server: server::Flags,

    #[command(subcommand)]
    pub command: Option<Subcommand>,
}

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    /// Write the CustomResourceDefinitions into a folder
    Crds { dir: PathBuf },
}

impl AsRef<flags::Service> for Flags {
    fn as_ref(&self) -> &flags::Service {
        &self.service
    }
}

impl Flags {
    pub fn settings(&self) -> Settings {
        Settings {
            home_infra: self.home_infra.as_str().into(),
            agent_grace: self.agent_grace,
            retention: self.retention,
            retention_count: self.retention_count,
            breaker_failures: self.breaker_failures.get(),
            breaker_namespaces: self.breaker_namespaces.get(),
            host_timeout: self.host_timeout,
            ..Settings::default()
        }
    }
}

fn duration(text: &str) -> Result<SignedDuration, String> {
    SignedDuration::try_from(flags::duration(text)?).map_err(|error| error.to_string())
}

pub fn name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    let valid = (1..=63).contains(&text.len()) && text.chars().all(allowed);
    valid
        .then(|| text.to_owned())
        .ok_or("expected up to 63 lower-case letters, digits, - or .")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_duration_flag_refuses_zero_and_what_would_overflow() {
        let parse = |arg: &str| flags::parse_from::<Flags>(["decant-decider", arg]);
        for flag in [
            "agent-grace",
            "retention",
            "lease-duration",
            "certificate-lifetime",
        ] {
            assert!(parse(&format!("--{flag}=1m")).is_ok(), "{flag}");
            for wrong in ["0s", "60", "7000000d"] {
                assert!(
                    parse(&format!("--{flag}={wrong}")).is_err(),
                    "{flag}={wrong}"
                );
            }
        }
    }
}
