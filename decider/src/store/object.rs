//! An Evacuation as it is found. Its status may be ours, damaged, or a later release's.

use std::sync::Arc;

use decant_core::{
    EvacuationId,
    record::{Glimpse, Record, Spec, Status},
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{finished, later};

#[derive(Deserialize)]
#[serde(from = "Raw")]
pub struct Object {
    pub id: EvacuationId,
    pub version: Version,
    has_condition: bool,
    spec: Spec,
    content: Content,
}

enum Content {
    Readable(Box<Status>),
    Newer(Glimpse),
    Damaged,
}

/// One version of an object, with what the write that follows it must respect.
#[derive(Clone, Default)]
pub struct Version {
    /// The resource version. Those of one kind compare as numbers.
    pub number: u64,
    /// A later release wrote it, in a way that this one cannot follow.
    pub newer: bool,
    /// The status as it is stored and as this release would store it, if the two differ.
    unknown: Option<Arc<(Value, Value)>>,
}

#[derive(Deserialize)]
struct Raw {
    metadata: Meta,
    spec: Spec,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta {
    name: EvacuationId,
    resource_version: String,
}

impl From<Raw> for Object {
    fn from(
        Raw {
            metadata,
            spec,
            mut status,
        }: Raw,
    ) -> Self {
        let has_condition = finished::remove(&mut status);
        let glimpse = Glimpse::deserialize(&status).unwrap_or_default();
        let mut unknown = None;
        let content = match Status::deserialize(&status) {
            _ if glimpse.is_newer() => Content::Newer(glimpse),
            Err(error) if later::is_unknown_word(&error) => Content::Newer(glimpse),
            Err(error) => {
                tracing::warn!(evacuation = %metadata.name, %error, "its status cannot be read");
                Content::Damaged
            }
            Ok(read) => {
                let known = json!(read);
                if known != status {
                    unknown = Some(Arc::new((status, known)));
                }
                Content::Readable(Box::new(read))
            }
        };
        Self {
            id: metadata.name,
            version: Version {
                number: metadata.resource_version.parse().unwrap_or_default(),
                newer: matches!(content, Content::Newer(_)),
                unknown,
            },
            has_condition,
            spec,
            content,
        }
    }
}

impl Object {
    /// The record, if release 0.1 has finished it. Nothing else would give it the condition
    /// `Finished` and the guest's label.
    pub fn finished_without_condition(&self) -> Option<Record> {
        match &self.content {
            Content::Readable(status) if status.phase.is_final() && !self.has_condition => {
                Some(Record {
                    id: self.id.clone(),
                    spec: self.spec.clone(),
                    status: Status::clone(status),
                })
            }
            _ => None,
        }
    }

    /// The record; or, if its status is damaged, the spec.
    pub fn record(self, now: Timestamp) -> Result<Record, Box<Spec>> {
        let Self { id, spec, .. } = self;
        match self.content {
            Content::Readable(status) => Ok(Record {
                id,
                spec,
                status: *status,
            }),
            Content::Newer(glimpse) => Ok(Record::newer(id, spec, glimpse, now)),
            Content::Damaged => Err(Box::new(spec)),
        }
    }
}

impl Version {
    /// What to store over this version: `status`, and the fields that this release does not know.
    pub fn followed_by(&self, status: &Status) -> Value {
        let mut next = json!(status);
        if let Some((stored, known)) = self.unknown.as_deref() {
            later::keep_unknown(stored, known, &mut next);
        }
        finished::add(status, &mut next);
        next
    }
}
