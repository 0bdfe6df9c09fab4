//! How a command for a Node is going, and the report that says so.

use decant_proto::v1::{DrainProgress, Outcome, Report};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Working,
    /// Nothing fails, and nothing can be done yet.
    Waiting(String),
    Done,
    Retrying(String),
    Refused(String),
}

#[derive(Clone, Default)]
pub struct Status {
    pub node: State,
    pub drain: State,
    pub progress: Option<DrainProgress>,
}

impl Status {
    pub fn fill(&self, report: &mut Report, draining: bool) {
        let state = match (&self.node, &self.drain) {
            (node, _) if !draining => node,
            // A drain ends only on a cordoned node, so the write that still fails is the notice.
            // Reporting that would keep a drained VM on its host.
            (_, State::Done) | (State::Working | State::Done, _) => &self.drain,
            (trouble, _) => trouble,
        };
        let (outcome, message) = match state {
            State::Working => (Outcome::Working, ""),
            State::Waiting(message) => (Outcome::Working, message.as_str()),
            State::Done => (Outcome::Done, ""),
            State::Retrying(message) => (Outcome::Retrying, message.as_str()),
            State::Refused(message) => (Outcome::Refused, message.as_str()),
        };
        report.set_outcome(outcome);
        report.message = message.to_owned();
        report.drain.clone_from(&self.progress);
    }
}
