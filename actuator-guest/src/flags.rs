//! The command line.

use std::time::Duration;

use anyhow::bail;
use clap::{ArgGroup, builder::BoolishValueParser};
use decant_runtime::{
    flags::{self, Service},
    k8s::Key,
    link,
};

/// Cordons, drains and uncordons guest nodes at the decider's command
#[derive(Debug, clap::Parser)]
#[command(name = "decant-actuator-guest", version)]
#[command(group = ArgGroup::new("guests").required(true).multiple(true).args(["guest", "discover"]))]
pub struct Flags {
    /// Serve this one guest, which the kubeconfig leads to
    #[arg(long, env = "DECANT_GUEST", value_name = "NAMESPACE/NAME", value_parser = key)]
    pub guest: Option<Key>,

    /// Serve every guest with a kubeconfig Secret in the cluster that the kubeconfig leads to
    #[arg(long, env = "DECANT_DISCOVER", value_parser = BoolishValueParser::new())]
    pub discover: bool,

    /// Look for Secrets only in this namespace; may be repeated [default: all]
    #[arg(
        long,
        env = "DECANT_DISCOVER_NAMESPACE",
        value_name = "NS",
        conflicts_with = "guest"
    )]
    #[arg(value_delimiter = ',', value_parser = name)]
    pub discover_namespace: Vec<String>,

    /// The pod that runs this program inside the guest; it is never evicted
    #[arg(long, env = "DECANT_OWN_POD", value_name = "NAMESPACE/NAME", value_parser = key)]
    #[arg(requires = "guest")]
    pub own_pod: Option<Key>,

    /// How long past its grace period a drain waits for a terminating pod
    #[arg(
        long,
        env = "DECANT_STUCK_POD_TIMEOUT",
        value_name = "DURATION",
        default_value = "1m"
    )]
    #[arg(value_parser = flags::duration)]
    pub stuck_pod_timeout: Duration,

    #[command(flatten)]
    pub link: link::Flags,

    #[command(flatten)]
    pub service: Service,
}

impl Flags {
    /// clap counts `DECANT_DISCOVER=false` as the flag being given, so it cannot judge this.
    pub fn check(&self) -> anyhow::Result<()> {
        match (&self.guest, self.discover) {
            (Some(_), true) => bail!("--guest cannot be used with --discover"),
            (None, false) => bail!("no guest is named; pass --guest NAMESPACE/NAME or --discover"),
            _ => Ok(()),
        }
    }
}

impl AsRef<Service> for Flags {
    fn as_ref(&self) -> &Service {
        &self.service
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    let valid = !text.is_empty() && text.chars().all(allowed);
    valid
        .then(|| text.to_owned())
        .ok_or("expected a name of letters, digits, dots and hyphens")
}

fn key(text: &str) -> Result<Key, &'static str> {
    let parts = text
        .split_once('/')
        .and_then(|(a, b)| name(a).ok().zip(name(b).ok()));
    let (namespace, name) = parts.ok_or("expected NAMESPACE/NAME, such as tenant-a/prod")?;
    Ok(Key { namespace, name })
}
