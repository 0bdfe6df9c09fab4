//! Names. Each concept has a type of its own, so that a host cannot be passed for a node.

use std::{borrow::Cow, fmt, str::FromStr, sync::Arc};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl<T: AsRef<str>> From<T> for $name {
            fn from(name: T) -> Self {
                Self(name.as_ref().into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}

names! {
    /// An infra cluster.
    InfraName;
    /// A Node of an infra cluster.
    HostName;
    /// A Node of a guest cluster.
    NodeName;
    /// One incarnation of a VM.
    VmiUid;
    /// The name of an Evacuation object.
    EvacuationId;
    /// The name of a HostMaintenance object.
    MaintenanceName;
}

/// A guest cluster, written `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GuestId {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a guest: write NAMESPACE/NAME")]
pub struct NotAGuest(String);

impl FromStr for GuestId {
    type Err = NotAGuest;

    fn from_str(text: &str) -> Result<Self, NotAGuest> {
        match text.split_once('/') {
            Some((namespace, name))
                if !namespace.is_empty() && !name.is_empty() && !name.contains('/') =>
            {
                Ok(Self {
                    namespace: namespace.into(),
                    name: name.into(),
                })
            }
            _ => Err(NotAGuest(text.to_owned())),
        }
    }
}

impl TryFrom<String> for GuestId {
    type Error = NotAGuest;

    fn try_from(text: String) -> Result<Self, NotAGuest> {
        text.parse()
    }
}

impl From<GuestId> for String {
    fn from(guest: GuestId) -> Self {
        guest.to_string()
    }
}

impl fmt::Display for GuestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl JsonSchema for GuestId {
    fn schema_name() -> Cow<'static, str> {
        "Guest".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[^/]+/[^/]+$"})
    }
}

/// A VM, and the VMIs that carry its name one after another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VmId {
    pub infra: InfraName,
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl fmt::Display for VmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A host. Its name alone may occur in several infra clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId {
    pub infra: InfraName,
    pub name: HostName,
}

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.infra, self.name)
    }
}

/// The first `bytes` of a hash of `parts`, in hex. Stored names depend on it: it must never change.
pub fn digest(parts: &[&str], bytes: usize) -> String {
    let hash = Sha256::digest(parts.join("\0"));
    hash.iter()
        .take(bytes)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
