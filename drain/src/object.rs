//! The parts of Kubernetes objects that more than one kind shares.

use std::collections::BTreeMap;

use serde::Deserialize;

/// An object as it comes, with just the fields of its spec and status that are used.
#[derive(Deserialize)]
pub struct Object<Spec, Status> {
    #[serde(default)]
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub generate_name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<Owner>,
    pub deletion_timestamp: Option<String>,
    pub deletion_grace_period_seconds: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub uid: String,
    pub controller: bool,
}

/// An object of which only the metadata matters.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Head {
    pub metadata: Meta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub message: String,
}

impl Condition {
    pub fn find<'a>(all: &'a [Self], r#type: &str) -> Option<&'a Self> {
        all.iter().find(|condition| condition.r#type == r#type)
    }
}
