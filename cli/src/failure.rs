//! The ways in which a command ends badly, each with its exit code. `docs/operate.md` lists them.

use std::{io, process::ExitCode};

use decant_runtime::text;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    Error(String),
    Usage(String),
    /// The command worked and its answer is no: blocked, not in time, or not healthy.
    No(String),
    /// A name is unknown or fits several things.
    Name(String),
    Unreachable(String),
    /// Unreachable because one side refuses the other's certificate, so trying again is no use.
    Distrusted(String),
    /// Whoever read the output has gone.
    PipeClosed,
}

impl Failure {
    pub fn message(&self) -> &str {
        match self {
            Self::Error(m)
            | Self::Usage(m)
            | Self::No(m)
            | Self::Name(m)
            | Self::Unreachable(m)
            | Self::Distrusted(m) => m,
            Self::PipeClosed => "",
        }
    }

    pub fn report(&self) -> ExitCode {
        if !self.message().is_empty() {
            note(self.message());
        }
        ExitCode::from(match self {
            Self::Error(_) => 1,
            Self::Usage(_) => 2,
            Self::No(_) => 3,
            Self::Name(_) => 4,
            Self::Unreachable(_) | Self::Distrusted(_) => 5,
            // What a shell reports for SIGPIPE.
            Self::PipeClosed => 141,
        })
    }
}

pub fn note(message: &str) {
    text::complain("decant", message);
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(text::chain(error.as_ref()))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::Error(error.to_string()),
        }
    }
}
