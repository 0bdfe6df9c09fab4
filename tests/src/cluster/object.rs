//! Reads Kubernetes objects that are held as JSON.

use serde_json::Value;

pub trait Object {
    /// The string at a JSON pointer such as `/status/phase`, or "".
    fn text(&self, pointer: &str) -> &str;
    /// The array at a JSON pointer, or an empty one.
    fn items(&self, pointer: &str) -> &[Value];

    /// The time at a JSON pointer.
    fn time(&self, pointer: &str) -> anyhow::Result<jiff::Timestamp> {
        Ok(self.text(pointer).parse()?)
    }
    fn name(&self) -> &str {
        self.text("/metadata/name")
    }
    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }
    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }
    fn phase(&self) -> &str {
        self.text("/status/phase")
    }
    /// Whether a pod, VMI or VMIM has succeeded or failed.
    fn finished(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }
    fn terminating(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }
    fn condition(&self, name: &str) -> Option<&Value> {
        self.items("/status/conditions")
            .iter()
            .find(|c| c["type"] == name)
    }
    /// Whether the condition is `True`.
    fn is(&self, condition: &str) -> bool {
        self.condition(condition)
            .is_some_and(|c| c["status"] == "True")
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }
    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer)
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }
}

/// Applies a JSON merge patch.
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        *target = patch.clone();
        return;
    };
    if !target.is_object() {
        *target = serde_json::json!({});
    }
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(target)) => drop(target.remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}

/// Appends to an array that may be absent.
pub(crate) fn push(array: &mut Value, item: Value) {
    match array.as_array_mut() {
        Some(items) => items.push(item),
        None => *array = Value::Array(vec![item]),
    }
}

/// Replaces the condition of that type, or with `None` removes it.
pub(crate) fn set_condition(object: &mut Value, name: &str, condition: Option<Value>) {
    let conditions = &mut object["status"]["conditions"];
    if let Some(all) = conditions.as_array_mut() {
        all.retain(|c| c["type"] != name);
    }
    if let Some(mut condition) = condition {
        condition["type"] = name.into();
        push(conditions, condition);
    }
}

/// The time, as Kubernetes writes it.
pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
