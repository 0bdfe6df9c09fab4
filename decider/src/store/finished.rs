//! The condition `Finished`, for `kubectl wait`. It follows from the phase, so it is added to each
//! write and taken from each read, and the core knows nothing of it.

use decant_core::record::Status;
use serde_json::{Value, json};

const TYPE: &str = "Finished";

/// Adds it to `stored`, which is `status` as JSON, beside any condition of a later release.
pub fn add(status: &Status, stored: &mut Value) {
    let is_final = status.phase.is_final();
    let condition = json!({
        "type": TYPE,
        "status": if is_final { "True" } else { "False" },
        "reason": status.phase,
        "message": "",
        "lastTransitionTime": if is_final { status.phase_since } else { status.started_at }
            .strftime("%FT%TZ")
            .to_string(),
    });
    match &mut stored["conditions"] {
        Value::Array(others) => others.push(condition),
        none => *none = json!([condition]),
    }
}

/// Returns whether it was there.
pub fn remove(stored: &mut Value) -> bool {
    let Some(Value::Array(conditions)) = stored.get_mut("conditions") else {
        return false;
    };
    let removed = conditions.extract_if(.., |it| it["type"] == TYPE).count();
    if conditions.is_empty()
        && let Some(fields) = stored.as_object_mut()
    {
        fields.remove("conditions");
    }
    removed > 0
}
