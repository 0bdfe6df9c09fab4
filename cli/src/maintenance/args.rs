//! The command line of `decant maintenance`.

use clap::{ArgGroup, builder::BoolishValueParser};

use decant_core::maintenance::Spec;

use crate::{
    args::{Why, filled, object_name},
    report::Moment,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Empty hosts in turn; each is labelled decant.dev/maintenance=empty until its work is done
    Start(Start),
    /// Show each host of the maintenances that are not complete, or of one
    Status {
        #[arg(value_parser = filled)]
        name: Option<String>,
        /// Follow it live, and exit when it is complete
        #[arg(short, long, env = "DECANT_WATCH", value_parser = BoolishValueParser::new())]
        watch: bool,
    },
    /// Start no further host
    Pause(Named),
    /// End a pause
    Resume(Named),
    /// Say that the work on an empty host is done
    Done(Done),
    /// Delete a maintenance, which undoes its cordons, labels and taints
    Cancel(Named),
}

#[derive(clap::Args)]
pub struct Named {
    /// May be left out where only one is not complete
    #[arg(value_parser = filled)]
    pub name: Option<String>,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("which").required(true))]
pub struct Start {
    /// A name for the maintenance, such as kernel
    #[arg(value_parser = object_name)]
    pub name: String,
    /// NAME or INFRA/NAME
    #[arg(group = "which", value_name = "HOST", value_parser = filled)]
    pub hosts: Vec<String>,
    /// The hosts that a label selector fits, such as rack=a
    #[arg(group = "which", short = 'l', long, env = "DECANT_SELECTOR", value_parser = filled)]
    pub selector: Option<String>,
    /// Every host that KubeVirt runs on
    #[arg(group = "which", long, env = "DECANT_ALL", value_parser = BoolishValueParser::new())]
    pub all: bool,
    /// Why; tenants see it
    #[arg(long, env = "DECANT_REASON", value_name = "TEXT", value_parser = filled)]
    pub reason: String,
    #[command(flatten)]
    pub fleet: Fleet,
    /// Start no host before this time, such as 2027-01-09T22:00 (local) or 12h (from now)
    #[arg(long, env = "DECANT_NOT_BEFORE", value_name = "TIME")]
    pub not_before: Option<Moment>,
    /// An emergency: empty each host within this time, past notice, holds, schedules and freezes
    #[arg(long, env = "DECANT_WITHIN", value_name = "DURATION", value_parser = duration)]
    pub within: Option<String>,
    /// What ends the work on an empty host
    #[arg(
        long,
        env = "DECANT_MAINTENANCE_UNTIL",
        value_name = "EVENT",
        default_value = "reboot",
        ignore_case = true
    )]
    pub until: Until,
    /// Create it paused
    #[arg(long, env = "DECANT_PAUSED", value_parser = BoolishValueParser::new())]
    pub paused: bool,
}

#[derive(clap::Args)]
pub struct Fleet {
    /// How many hosts may be out of service: a count, or a share such as 10% [default: 1]
    #[arg(long, env = "DECANT_MAX_PARALLEL", value_name = "N", value_parser = places)]
    pub max_parallel: Option<String>,
    /// The infra cluster, where there are several
    #[arg(long, env = "DECANT_INFRA", value_name = "NAME", value_parser = filled)]
    pub infra: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Until {
    /// A new boot, and Ready
    Reboot,
    /// `decant maintenance done`
    Released,
}

#[derive(clap::Args)]
pub struct Done {
    #[arg(value_parser = filled)]
    pub host: String,
    /// Its maintenance, where several have the host
    #[arg(long, env = "DECANT_MAINTENANCE", value_name = "NAME", value_parser = filled)]
    pub maintenance: Option<String>,
    /// Leave the host out, whether or not it is empty, and undo what was done to it
    #[arg(long, env = "DECANT_SKIP", value_parser = BoolishValueParser::new())]
    pub skip: bool,
    #[command(flatten)]
    pub why: Why,
}

fn places(text: &str) -> Result<String, String> {
    let spec = Spec {
        max_parallel: Some(text.trim().into()),
        ..Spec::default()
    };
    spec.places(1).map(|_| text.trim().to_owned())
}

fn duration(text: &str) -> Result<String, String> {
    let spec = Spec {
        within: Some(text.trim().into()),
        ..Spec::default()
    };
    spec.time_limit().map(|_| text.trim().to_owned())
}
