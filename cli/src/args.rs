//! The command line, which is also the help text.

use std::{path::PathBuf, time::Duration};

use clap::{CommandFactory, builder::BoolishValueParser};
use clap_complete::Shell;
use decant_runtime::{connect::Address, flags, identity::Identity};

use crate::{maintenance, report::Moment, screen::Format};

const SHARED: &str = "Options of every command";
const EXIT_CODES: &str = "Exit codes:
  0  done                   3  the answer is no: blocked, timed out, unhealthy
  1  failed or refused      4  a name is unknown or ambiguous
  2  wrong command line     5  the decider is unreachable";

/// Shows and steers the evacuation of KubeVirt hosts
#[derive(clap::Parser)]
#[command(name = "decant", version, after_help = EXIT_CODES, max_term_width = 100)]
#[command(mut_arg("tls_dir", |arg| arg.global(true)), mut_arg("plaintext", |arg| arg.global(true)))]
pub struct Args {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Args)]
#[command(next_help_heading = SHARED)]
pub struct Global {
    /// Output format
    #[arg(
        short,
        long,
        global = true,
        env = "DECANT_OUTPUT",
        value_name = "FORMAT",
        default_value = "table"
    )]
    pub output: Format,

    /// Address of the decider; repeat it for several [default: as remembered by enrol, or else a
    /// port-forward through the kubeconfig]
    #[arg(
        long,
        global = true,
        env = "DECANT_DECIDER",
        value_name = "URL",
        value_delimiter = ','
    )]
    pub decider: Vec<Address>,

    #[command(flatten)]
    pub transport: flags::Transport,

    /// Where enrol remembers the connection [default: ~/.config/decant]
    #[arg(long, global = true, env = "DECANT_CONFIG_DIR", value_name = "DIR")]
    pub config_dir: Option<PathBuf>,

    /// Kubeconfig of the management cluster [default: as remembered, or kubectl's]
    #[arg(long, global = true, env = "DECANT_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Its context [default: as remembered, or the current one]
    #[arg(long, global = true, env = "DECANT_CONTEXT", value_name = "NAME", value_parser = filled)]
    pub context: Option<String>,

    /// The decider's namespace there [default: as remembered, or decant-system]
    #[arg(short, long, global = true, env = "DECANT_NAMESPACE", value_name = "NS", value_parser = object_name)]
    pub namespace: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Forecast what a drain would do to each VM, or a roll through every host; changes nothing
    Plan(Plan),
    /// Empty hosts in turn for a reboot or other work, or one host in an emergency
    #[command(subcommand)]
    Maintenance(maintenance::args::Command),
    /// Show what is left on each host, and whether Decant's VMs are off it
    Status {
        /// NAME or INFRA/NAME [default: every host]
        #[arg(value_parser = filled)]
        host: Option<String>,
        #[command(flatten)]
        only: OneGuest,
    },
    /// Follow evacuations live
    Watch(Watch),
    /// Wait until all of Decant's VMs, or anyone's, are off a host
    Wait(Wait),
    /// Tell a VM's story: what is awaited, what comes next, what you can do
    Explain {
        /// [[INFRA/]NAMESPACE/]NAME of a VM, or the name of an evacuation
        #[arg(value_parser = filled)]
        vm: String,
    },
    /// Draw the latest drain of a host, or of a guest's VMs, as a Gantt chart
    Timeline(Timeline),
    /// Say what happened to each guest, or to one: migrations, restarts, downtime, forced pods
    Report(Report),
    /// Show the policy fields in force for a guest, or check policy files without a cluster
    Policy(Policy),
    /// List the actuators, connected or away
    Agents,
    /// Call off an evacuation that has not deleted its VMI
    Cancel(VmOrder),
    /// End an evacuation's wait, past budget, quorum, schedule and holds
    Force(Force),
    /// Free the budget slot of a node that has not come back
    Release(VmOrder),
    /// Start no migration, drain or restart in an infra cluster
    Pause(InfraOrder),
    /// End a pause, and allow fallbacks again after a run of failed migrations
    Resume(InfraOrder),
    /// Check the installation, and give the fix for each finding
    Doctor,
    /// Issue a certificate from the built-in CA; needs only a kubeconfig
    #[command(alias = "enroll")]
    Enrol(Enrol),
    /// Refuse every certificate of an identity, and end its open streams
    Revoke {
        /// As it was given to enrol
        identity: Identity,
    },
    /// Print a shell's completion script
    #[command(alias = "completions")]
    Completion { shell: Shell },
}

#[derive(clap::Args)]
pub struct Plan {
    /// NAME or INFRA/NAME; several are taken to be drained at once
    #[arg(required_unless_present = "all", conflicts_with_all = ["all", "max_parallel"], value_name = "HOST", value_parser = filled)]
    pub hosts: Vec<String>,
    /// Forecast a maintenance of every host
    #[arg(long, env = "DECANT_ALL", value_parser = BoolishValueParser::new())]
    pub all: bool,
    #[command(flatten)]
    pub fleet: maintenance::args::Fleet,
    /// Exit 3 if the longest time is over this, such as 8h
    #[arg(long, env = "DECANT_WITHIN", value_name = "DURATION", value_parser = flags::duration)]
    pub within: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Watch {
    /// NAME or INFRA/NAME [default: every host]
    #[arg(value_parser = filled)]
    pub host: Option<String>,
    /// Only this guest's VMs
    #[arg(long, env = "DECANT_GUEST", value_name = "NAMESPACE/NAME", value_parser = filled)]
    pub guest: Option<String>,
    /// Exit once the host gets this far [default: run until interrupted]
    #[arg(long, env = "DECANT_UNTIL", value_name = "GOAL", requires = "host")]
    pub until: Option<Goal>,
}

#[derive(clap::Args)]
pub struct Wait {
    /// NAME or INFRA/NAME
    #[arg(value_parser = filled)]
    pub host: String,
    /// What to wait for
    #[arg(
        long = "for",
        env = "DECANT_FOR",
        value_name = "GOAL",
        default_value = "clear"
    )]
    pub goal: Goal,
    /// Give up after this long, such as 90s or 1h; 0 looks once [default: no limit]
    #[arg(long, env = "DECANT_TIMEOUT", value_name = "DURATION", value_parser = timeout)]
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Goal {
    /// All of Decant's VMs are off the host
    Clear,
    /// No VM of anyone's is on the host; for before its reboot
    Empty,
    /// The evacuations of Decant's VMs have ended too, so every restarted node is back
    Finished,
    /// No evacuation is under way, whatever is on the host; for after its uncordon
    Idle,
}

#[derive(clap::Args)]
pub struct OneGuest {
    /// Only this guest's VMs
    #[arg(long, env = "DECANT_GUEST", value_name = "[NAMESPACE/]NAME", value_parser = filled)]
    pub guest: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "-o csv prints one row for each evacuation.")]
pub struct Report {
    #[command(flatten)]
    pub only: OneGuest,
    /// What ended after this: a time ago such as 7d, or a local date such as 2026-12-01 [default:
    /// all that is on record]
    #[arg(long, env = "DECANT_SINCE", value_name = "TIME")]
    pub since: Option<Moment>,
    /// What ended before this, in the same forms [default: also what is under way]
    #[arg(long, env = "DECANT_BEFORE", value_name = "TIME")]
    pub before: Option<Moment>,
}

#[derive(clap::Args)]
pub struct Policy {
    /// [NAMESPACE/]NAME; with --file, NAMESPACE/NAME
    #[arg(required_unless_present = "file", value_parser = filled)]
    pub guest: Option<String>,
    /// Read the policies in this file or folder, or in standard input for -, and ask no cluster;
    /// repeat it for several
    #[arg(short, long, env = "DECANT_FILE", value_name = "FILE")]
    pub file: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Timeline {
    /// NAME or INFRA/NAME
    #[arg(required_unless_present = "guest", value_parser = filled)]
    pub host: Option<String>,
    #[command(flatten)]
    pub only: OneGuest,
    /// Draw everything of the last DURATION instead, such as 2h or 7d
    #[arg(long, env = "DECANT_SINCE", value_name = "DURATION", value_parser = flags::duration)]
    pub since: Option<Duration>,
    /// Write an SVG to FILE, or to standard output for -
    #[arg(long, env = "DECANT_SVG", value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Why {
    /// Why; it is stored with your identity
    #[arg(
        long,
        env = "DECANT_REASON",
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub reason: String,
}

#[derive(clap::Args)]
pub struct VmOrder {
    /// [[INFRA/]NAMESPACE/]NAME of a VM, or the name of an evacuation
    #[arg(value_parser = filled)]
    pub vm: String,
    #[command(flatten)]
    pub why: Why,
}

#[derive(clap::Args)]
pub struct Force {
    /// [[INFRA/]NAMESPACE/]NAME of a VM, or the name of an evacuation
    #[arg(value_parser = filled)]
    pub vm: String,
    /// Why; it is stored with your identity
    #[arg(long, env = "DECANT_REASON", value_name = "TEXT", value_parser = filled)]
    pub reason: String,
    /// Delete the VMI at once, without draining its node or waiting for a migration
    #[arg(long, env = "DECANT_SKIP_DRAIN", value_parser = BoolishValueParser::new())]
    pub skip_drain: bool,
    /// Do not ask first
    #[arg(short, long, env = "DECANT_YES", value_parser = BoolishValueParser::new())]
    pub yes: bool,
}

#[derive(clap::Args)]
pub struct InfraOrder {
    /// May be left out where there is only one
    #[arg(value_parser = filled)]
    pub infra: Option<String>,
    #[command(flatten)]
    pub why: Why,
}

#[derive(clap::Args)]
#[command(
    after_help = "Without --dir or --secret, an operator's or viewer's certificate is kept in --config-dir \
    together with the cluster or --decider, and later commands use them."
)]
pub struct Enrol {
    /// operator/NAME, viewer/NAME, infra/NAME, guest/NAMESPACE/NAME, guests/PATTERN/PATTERN or decider
    pub identity: Identity,
    /// Write tls.crt, tls.key and ca.crt to this folder, for --tls-dir
    #[arg(
        long,
        env = "DECANT_DIR",
        value_name = "DIR",
        conflicts_with = "secret"
    )]
    pub dir: Option<PathBuf>,
    /// Print a Secret of this name, for `kubectl apply -f -`
    #[arg(long, env = "DECANT_SECRET", value_name = "NAME", value_parser = object_name)]
    pub secret: Option<String>,
    /// How long the certificate lasts; it renews itself while it is in use
    #[arg(long, env = "DECANT_LIFETIME", value_name = "DURATION", default_value = "90d", value_parser = flags::duration)]
    pub lifetime: Duration,
    /// A name that its holder serves gRPC under, besides localhost
    #[arg(
        long,
        env = "DECANT_DNS_NAME",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub dns_name: Vec<String>,
}

/// To the decider an empty name means all, which a script's unset variable must not ask for.
pub fn filled(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|text| !text.is_empty())
        .ok_or("it is empty")
}

pub fn object_name(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed);
    valid
        .then(|| text.into())
        .ok_or("expected a Kubernetes name: lower-case letters, digits and hyphens")
}

fn timeout(text: &str) -> Result<Duration, String> {
    match text {
        "0" | "0s" => Ok(Duration::ZERO),
        _ => flags::duration(text),
    }
}

pub fn completion(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "decant", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_options_go_before_or_after_the_command() {
        for line in [
            "decant --plaintext -o json --decider a,b agents",
            "decant agents --plaintext -ojson --decider a --decider b",
        ] {
            let Args { global, .. } = flags::parse_from(line.split(' ')).unwrap();
            assert!(
                global.transport.plaintext
                    && global.output == Format::Json
                    && global.decider.len() == 2,
                "{line}"
            );
        }
    }

    #[test]
    fn an_empty_host_or_reason_is_refused() {
        for line in [
            &["decant", "wait", ""][..],
            &["decant", "pause", ""],
            &["decant", "force", "vm", "--reason", " "],
        ] {
            let error = flags::parse_from::<Args>(line).err().unwrap();
            assert!(error.to_string().contains("it is empty"), "{error}");
        }
    }
}
