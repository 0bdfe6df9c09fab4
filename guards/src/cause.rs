//! The words in which a drain reports on pods. They are sent and stored as text, and a later
//! release may add some, so a reader must expect one that does not parse.

use strum::{Display, EnumString, IntoStaticStr};

/// Why a drain waits for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
pub enum BlockerCause {
    /// It is shutting down, which needs nobody's help.
    Terminating,
    /// Its label asks to let it finish.
    WaitCompleted,
    Unreadable,
    DisruptionBudget,
    MultipleBudgets,
    Throttled,
    NamespaceTerminating,
    Webhook,
    Forbidden,
    /// The pod has gone or been replaced, which its watch is about to show.
    Gone,
    Error,
}

impl BlockerCause {
    pub fn is_budget(self) -> bool {
        matches!(self, Self::DisruptionBudget | Self::MultipleBudgets)
    }
}

/// Why an evicted pod cannot be had again as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
pub enum LossCause {
    NoController,
    EmptyDir,
}
