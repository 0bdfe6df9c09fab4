//! Telling what a later release stored from what is damaged, and keeping it (invariant 13).

use serde_json::Value;

/// Whether reading failed at a word that this release lacks. The API server admits only the words of
/// its CRD, so the word came with a later one. serde tells this case by its message alone.
pub fn is_unknown_word(error: &serde_json::Error) -> bool {
    error.to_string().starts_with("unknown variant")
}

/// Copies into `new` what `stored` has and `known` lacks. It goes with the object or the item of a
/// list that it is in: where `new` has dropped that, or changed the item, it is dropped too.
pub fn keep_unknown(stored: &Value, known: &Value, new: &mut Value) {
    match (stored, known, new) {
        (Value::Object(stored), Value::Object(known), Value::Object(new)) => {
            for (key, stored) in stored {
                match (known.get(key), new.get_mut(key)) {
                    (Some(known), Some(new)) => keep_unknown(stored, known, new),
                    (None, None) => drop(new.insert(key.clone(), stored.clone())),
                    _ => {}
                }
            }
        }
        (Value::Array(stored), Value::Array(known), Value::Array(new)) => {
            for item in new {
                if let Some((stored, _)) = stored.iter().zip(known).find(|(_, it)| *it == item) {
                    item.clone_from(stored);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_fields_stay_with_what_they_were_in_and_known_ones_may_be_removed() {
        let stored = json!({
            "x": 1, "removed": {"a": 1, "x": 2}, "changed": {"a": 1, "x": 3},
            "list": [{"a": 1, "x": 4}, {"a": 2, "x": 5}],
        });
        let known = json!({"removed": {"a": 1}, "changed": {"a": 1}, "list": [{"a": 1}, {"a": 2}]});
        let mut new = json!({"changed": {"a": 9}, "list": [{"a": 2}, {"a": 3}]});
        keep_unknown(&stored, &known, &mut new);
        assert_eq!(
            new,
            json!({"x": 1, "changed": {"a": 9, "x": 3}, "list": [{"a": 2, "x": 5}, {"a": 3}]})
        );
    }
}
