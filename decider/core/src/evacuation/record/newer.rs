//! Records that a later release has stored (invariant 13). They are shown and counted, never written.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use super::{NodeRef, Phase, Reason, Record, Spec, Status};
use crate::EvacuationId;

/// Raise it when a decider of this release would act wrongly on what the next one stores.
pub const STATUS_VERSION: u32 = 2;

/// What can be read of a status whose meaning is unknown.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Glimpse {
    #[serde(deserialize_with = "if_readable")]
    version: Option<u32>,
    #[serde(deserialize_with = "if_readable")]
    phase: Option<Phase>,
    #[serde(deserialize_with = "if_readable")]
    node: Option<NodeRef>,
    #[serde(deserialize_with = "if_readable")]
    started_at: Option<Timestamp>,
    #[serde(deserialize_with = "if_readable")]
    epoch: Option<u64>,
    #[serde(deserialize_with = "if_readable")]
    revision: Option<u64>,
}

fn if_readable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Field<T> {
        Readable(T),
        Other(IgnoredAny),
    }
    Ok(match Field::deserialize(field)? {
        Field::Readable(value) => Some(value),
        Field::Other(_) => None,
    })
}

impl Glimpse {
    pub fn is_newer(&self) -> bool {
        self.version > Some(STATUS_VERSION)
    }
}

impl Record {
    /// Stands in for a record of a later release. If its phase is unknown, its node may be down.
    pub fn newer(id: EvacuationId, spec: Spec, glimpse: Glimpse, now: Timestamp) -> Self {
        let mut status = Status::new(glimpse.started_at.unwrap_or(now));
        status.version = glimpse.version.unwrap_or(0).max(STATUS_VERSION + 1);
        status.phase = glimpse.phase.unwrap_or(Phase::Restarting);
        status.node = glimpse.node;
        status.epoch = glimpse.epoch.unwrap_or(0);
        status.revision = glimpse.revision.unwrap_or(0);
        let message =
            "a later release of Decant stored this evacuation, so this one leaves it alone";
        let (alert, at) = (!status.phase.is_final(), status.started_at);
        status.say(Reason::NewerRelease, message.to_owned(), alert, at);
        Self { id, spec, status }
    }

    pub fn is_newer(&self) -> bool {
        self.status.version > STATUS_VERSION
    }
}
