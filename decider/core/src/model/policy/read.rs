//! From a `spec` as it is stored or typed to a [`Policy`], with whatever is wrong with it.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Mode, Policy, PolicySpec};

/// Fields whose default protects the least, and what to write to ask for that default. YAML makes
/// a null of a list whose last entry is commented out, and of a value that a template left blank.
const NOT_LEFT_EMPTY: [(&str, &str); 6] = [
    ("guests", r#"name a guest, or write ["*/*"] for all"#),
    ("mode", "write Act or Observe"),
    ("onDrainTimeout", "write Force or Hold"),
    ("restartSchedules", "add one, or write [] for any time"),
    ("days", "name a day, or write [Mon-Sun]"),
    ("timeZone", "write an IANA name, or UTC"),
];

impl Policy {
    /// `applied` is the `spec` as `kubectl apply` was last given it, or null. A client-side apply
    /// drops the nulls from what it stores, and keeps them in that copy.
    ///
    /// A field or a word of a later release may be there to protect VMs, so it is not passed over:
    /// it makes the policy invalid. The other fields still hold, and say whose VMs those are.
    pub fn read(name: String, fields: &Map<String, Value>, applied: &Value) -> Self {
        let (mut readable, mut problems) = (Map::new(), Vec::new());
        for (key, value) in fields {
            let field = json!({key: value});
            match PolicySpec::deserialize(&field) {
                Ok(alone) => {
                    let unknown = unknown_fields(&field, &json!(alone), "").into_iter();
                    problems.extend(unknown.map(|path| {
                        format!("{path}: this release of Decant does not know the field")
                    }));
                    readable.insert(key.clone(), value.clone());
                }
                Err(error) if key == "guests" => {
                    return Self::unreadable(name, unreadable(key, &error));
                }
                Err(error) => {
                    problems.push(unreadable(key, &error));
                    if key == "mode" {
                        readable.insert(key.clone(), json!(Mode::Observe));
                    }
                }
            }
        }
        let mut policy = match PolicySpec::deserialize(readable) {
            Ok(spec) => Self::new(name, spec),
            Err(error) => Self::unreadable(name, error.to_string()),
        };
        policy.problems.extend(problems);
        for path in empty_fields(&json!(fields), applied, "") {
            let key = path.rsplit('.').next();
            match NOT_LEFT_EMPTY.iter().find(|(it, _)| Some(*it) == key) {
                Some((_, fix)) => policy.problems.push(format!("{path} is empty: {fix}")),
                None => policy
                    .warnings
                    .push(format!("{path} is empty, and counts as left out")),
            }
            if path == "guests" {
                policy.guests.clear();
            }
        }
        policy
    }
}

/// serde's error, in YAML's words.
fn unreadable(field: &str, error: &serde_json::Error) -> String {
    let words = [
        ("a sequence", "a list, such as [a, b]"),
        ("unknown variant", "unknown word"),
        (
            "data did not match any variant of untagged enum Scalar",
            "write a whole number or a text, such as 2, 10% or 90s",
        ),
    ];
    let error = words
        .iter()
        .fold(error.to_string(), |text, (old, new)| text.replace(old, new));
    match error.split_once("expected struct") {
        Some((found, _)) => format!("{field}: {found}expected fields, as KEY: VALUE"),
        None => format!("{field}: {error}"),
    }
}

fn join(path: &str, key: &str) -> String {
    match path {
        "" => key.to_owned(),
        _ => format!("{path}.{key}"),
    }
}

/// The paths of the fields that `stored` has and `known` lacks. `known` is `stored` after reading
/// and writing it again.
fn unknown_fields(stored: &Value, known: &Value, path: &str) -> Vec<String> {
    match (stored, known) {
        (Value::Object(stored), Value::Object(known)) => {
            let within = |(key, stored): (&String, &Value)| match known.get(key) {
                Some(known) => unknown_fields(stored, known, &join(path, key)),
                None => vec![join(path, key)],
            };
            stored.iter().flat_map(within).collect()
        }
        (Value::Array(stored), Value::Array(known)) => {
            let items = stored.iter().zip(known).enumerate();
            items
                .flat_map(|(at, (stored, known))| {
                    unknown_fields(stored, known, &format!("{path}[{at}]"))
                })
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The paths of the fields that are null in `stored`, or that it lacks and are null in `applied`.
fn empty_fields(stored: &Value, applied: &Value, path: &str) -> Vec<String> {
    match stored {
        Value::Null => vec![path.to_owned()],
        Value::Object(stored) => {
            let all_applied = applied.as_object().into_iter().flatten();
            let dropped =
                all_applied.filter(|(key, it)| it.is_null() && !stored.contains_key(*key));
            let fields = stored.iter().chain(dropped);
            fields
                .flat_map(|(key, it)| empty_fields(it, &applied[key], &join(path, key)))
                .collect()
        }
        Value::Array(stored) => {
            let items = stored.iter().enumerate();
            items
                .flat_map(|(at, it)| empty_fields(it, &applied[at], &format!("{path}[{at}]")))
                .collect()
        }
        _ => Vec::new(),
    }
}
