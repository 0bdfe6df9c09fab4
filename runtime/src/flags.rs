//! The flags that the programs share. A later flag overrides an earlier one.

use std::{
    ffi::OsString,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{bail, ensure};
use clap::{builder::BoolishValueParser, error::ErrorKind};

use crate::{
    text,
    tls::{Credentials, Security},
};

/// Default gRPC ports. Each service's HTTP port is the next one.
pub const DECIDER_PORT: u16 = 7440;
pub const INFRA_PORT: u16 = 7442;
pub const GUEST_PORT: u16 = 7444;

/// Beyond any sensible setting, and far from overflowing a time that it is added to.
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

/// The flags of every service. Flatten it, and implement `AsRef<Service>` for [`crate::main`].
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Service {
    /// Kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, then the pod's ServiceAccount]
    #[arg(long, env = "DECANT_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Address for gRPC [default: every IPv4 and IPv6 address, or 127.0.0.1 with --plaintext;
    /// port 7440 for the decider, 7442 for the infra actuator, 7444 for the guest actuator]
    #[arg(long, env = "DECANT_LISTEN", value_name = "ADDR", value_parser = listen_address)]
    pub listen: Option<SocketAddr>,

    /// Address for /metrics, /healthz and /readyz [default: --listen's IP; port 7441, 7443 or 7445]
    #[arg(long, env = "DECANT_HTTP_LISTEN", value_name = "ADDR", value_parser = listen_address)]
    pub http_listen: Option<SocketAddr>,

    #[command(flatten)]
    pub transport: Transport,

    /// Format of the log on standard error; RUST_LOG sets its level
    #[arg(
        long,
        env = "DECANT_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Service {
    pub(crate) fn grpc_address(&self, port: u16) -> anyhow::Result<SocketAddr> {
        let address = SocketAddr::new(self.ip(), self.listen.map_or(port, |a| a.port()));
        ensure!(
            !self.transport.plaintext || address.ip().is_loopback(),
            "--plaintext is refused on {address}, which is not loopback; \
             listen on 127.0.0.1, or use --tls-dir"
        );
        Ok(address)
    }

    pub(crate) fn http_address(&self, port: u16) -> SocketAddr {
        self.http_listen.unwrap_or(SocketAddr::new(self.ip(), port))
    }

    fn ip(&self) -> IpAddr {
        match self.listen {
            Some(address) => address.ip(),
            None if self.transport.plaintext => Ipv4Addr::LOCALHOST.into(),
            None => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

/// How gRPC is protected.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Transport {
    /// Folder with tls.crt, tls.key and ca.crt; changes are picked up without a restart
    #[arg(
        long,
        env = "DECANT_TLS_DIR",
        value_name = "DIR",
        overrides_with = "plaintext"
    )]
    pub tls_dir: Option<PathBuf>,

    /// Use no TLS and check no identity; loopback only
    #[arg(long, env = "DECANT_PLAINTEXT", value_parser = BoolishValueParser::new())]
    pub plaintext: bool,
}

impl Transport {
    /// Loads the credentials. One of the two flags must be given.
    pub fn security(&self) -> anyhow::Result<Security> {
        match &self.tls_dir {
            Some(dir) => Ok(Security::Tls(Credentials::from_dir(dir)?)),
            None if self.plaintext => Ok(Security::Plaintext),
            None => bail!(
                "no certificate is given; pass --tls-dir with one from `decant enrol`, \
                 or --plaintext on loopback"
            ),
        }
    }
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let full = match text.rsplit_once(':') {
        Some(("", port)) => format!("[::]:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    full.parse()
        .map_err(|_| "expected IP:PORT, such as 127.0.0.1:7440".to_owned())
}

/// Reads a positive duration as people type it: `90s`, `10m`, `1h30m`, `2d`. For `value_parser`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = jiff::fmt::friendly::SpanParser::new()
        .parse_span(text)
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .ok()
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a positive duration with a unit, such as 90s, 10m or 2d")?;
    if duration > LONGEST {
        return Err("expected 3650d at most".into());
    }
    Ok(duration)
}

/// Parses the command line. A wrong one is explained in one line, with exit code 2.
pub fn parse<F: clap::Parser>() -> F {
    parse_from(std::env::args_os()).unwrap_or_else(|error| {
        if !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit()
        }
        text::complain(
            F::command().get_name(),
            &format!("{}; see --help", one_line(&error)),
        );
        std::process::exit(2)
    })
}

pub fn parse_from<F: clap::Parser>(
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<F, clap::Error> {
    F::from_arg_matches(
        &without_empty_variables(F::command())
            .args_override_self(true)
            .try_get_matches_from(args)?,
    )
}

/// A manifest or a script that has no value for a variable sets it to "", which clap would parse.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    command
        .mut_args(|arg| match arg.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => arg.env(None),
            _ => arg,
        })
        .mut_subcommands(without_empty_variables)
}

/// The value of an environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn one_line(error: &clap::Error) -> String {
    let rendered = error.to_string();
    let paragraphs: Vec<_> = rendered
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    text::line(&paragraphs.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, clap::Parser)]
    struct Flags {
        #[command(flatten)]
        service: Service,
    }

    fn service(args: &str) -> Result<Service, String> {
        parse_from::<Flags>(format!("test {args}").split(' '))
            .map(|flags| flags.service)
            .map_err(|error| one_line(&error))
    }

    #[test]
    fn a_later_flag_overrides_an_earlier_one() {
        let flags = service("--listen :1 --tls-dir a --listen localhost:2 --plaintext").unwrap();
        assert_eq!(flags.grpc_address(0).unwrap().to_string(), "127.0.0.1:2");
        assert_eq!(flags.transport.tls_dir, None);
        assert!(
            !service("--plaintext --tls-dir a")
                .unwrap()
                .transport
                .plaintext
        );
    }

    #[test]
    fn a_service_listens_on_both_ip_families_unless_it_is_given_an_address() {
        let addresses = |args| {
            let flags = service(args).unwrap();
            [flags.grpc_address(1).unwrap(), flags.http_address(2)].map(|a| a.to_string())
        };
        assert_eq!(addresses("--tls-dir a"), ["[::]:1", "[::]:2"]);
        assert_eq!(addresses("--listen :3"), ["[::]:3", "[::]:2"]);
        assert_eq!(addresses("--listen 0.0.0.0:3"), ["0.0.0.0:3", "0.0.0.0:2"]);
    }

    #[test]
    fn plaintext_listens_on_loopback_only() {
        assert!(
            service("--plaintext")
                .unwrap()
                .grpc_address(0)
                .unwrap()
                .ip()
                .is_loopback()
        );
        let refusal = service("--plaintext --listen :1")
            .unwrap()
            .grpc_address(0)
            .unwrap_err();
        assert!(refusal.to_string().contains("not loopback"), "{refusal}");
    }

    #[test]
    fn a_wrong_flag_is_one_line_with_the_fix() {
        assert_eq!(
            service("--lissen x").unwrap_err(),
            "unexpected argument '--lissen' found; tip: a similar argument exists: '--listen'"
        );
        assert!(
            service("--listen 80")
                .unwrap_err()
                .ends_with("such as 127.0.0.1:7440")
        );
    }

    #[test]
    fn a_duration_needs_a_unit_and_a_length() {
        assert_eq!(duration("1d1h30m").unwrap().as_secs(), 91_800);
        for wrong in ["10", "0s", "-5m", "", "1y", "7000000d"] {
            assert!(duration(wrong).is_err(), "{wrong}");
        }
    }
}
