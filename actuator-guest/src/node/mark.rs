//! The annotations that say whose a cordon or a notice is. Their values are JSON.

use decant_proto::v1::Cordon;
use decant_runtime::text;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// A tenant writes a Node's fields, and the decider refuses a message that is too large.
const FIELD_LIMIT: usize = 320;

pub fn field(value: &str) -> String {
    text::clean(value, FIELD_LIMIT)
}

/// For whom a write was made. Release 0.1 wrote neither part, and its decider names no installation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Signer {
    pub guest: String,
    pub installation: String,
}

impl Signer {
    pub(super) fn read(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    /// A part that either side lacks matches any, so that an upgrade or a rollback in mid-drain
    /// leaves no cordon that nobody would lift.
    pub(super) fn owns(&self, other: &Self) -> bool {
        let fits = |a: &str, b: &str| a.is_empty() || b.is_empty() || a == b;
        fits(&self.guest, &other.guest) && fits(&self.installation, &other.installation)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub cordon: Cordon,
    pub signer: Signer,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    evacuation: String,
    vmi_uid: String,
    boot_id: String,
}

impl Mark {
    pub fn new(cordon: &Cordon, signer: Signer) -> Self {
        let cordon = Cordon {
            evacuation: field(&cordon.evacuation),
            vmi_uid: field(&cordon.vmi_uid),
            boot_id: field(&cordon.boot_id),
        };
        Self { cordon, signer }
    }

    /// A damaged mark still says that the cordon is Decant's, so that the decider can lift it.
    pub fn read(json: &str) -> Self {
        let wire: Wire = serde_json::from_str(json).unwrap_or_default();
        let cordon = Cordon {
            evacuation: wire.evacuation,
            vmi_uid: wire.vmi_uid,
            boot_id: wire.boot_id,
        };
        Self::new(&cordon, Signer::read(json))
    }

    pub fn write(&self) -> String {
        let mut json = json!(self.signer);
        json["evacuation"] = self.cordon.evacuation.as_str().into();
        json["vmiUid"] = self.cordon.vmi_uid.as_str().into();
        json["bootId"] = self.cordon.boot_id.as_str().into();
        json.to_string()
    }
}
