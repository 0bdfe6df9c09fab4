//! Each field that is in force for a guest, and the policy that it comes from.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Policy, PolicySpec, Rules, matching};
use crate::GuestId;

#[derive(Debug, PartialEq, Eq)]
pub struct Effective {
    /// The matching policies, the one that counts most first.
    pub policies: Vec<String>,
    pub fields: Vec<Field>,
    /// Why none of the guest's VMs is restarted.
    pub invalid: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Field {
    /// Such as `timeouts.drain`.
    pub path: String,
    /// As it would be written in a policy, unless no policy could say it.
    pub value: String,
    /// `None` for a default.
    pub policy: Option<String>,
    /// The other matching policies that set it.
    pub overrides: Vec<String>,
}

/// [`Rules::default`], as a policy would say it. A test keeps the two alike, and this one complete.
pub(crate) fn defaults() -> Value {
    json!({
        "mode": "Act",
        "timeouts": {
            "submission": "10m", "migration": "10m", "migrationPerGiB": "0s",
            "drain": "10m", "return": "15m", "stall": "30m",
        },
        "onDrainTimeout": "Force", "maxUnavailable": "10%",
        "migrationAttempts": 2, "onNoRoom": "Wait",
        "fallback": "Auto", "replaceFirst": false, "unfenced": "Observe",
        "notice": "0s", "settle": "0s", "maxHold": "30m",
        "restartSchedules": [], "freezes": [], "allowVmsFrom": [],
    })
}

impl Effective {
    pub fn of(policies: &[Policy], guest: &GuestId) -> Self {
        let Rules {
            policies: names,
            invalid,
            migration_window_is_set,
            ..
        } = Rules::resolve(policies, guest);
        let matching = matching(policies, guest).into_iter();
        let set: Vec<_> = matching.map(|(_, it)| (it, it.spec.fields())).collect();
        let field = |(path, default): (String, Value)| {
            let mut setters = set
                .iter()
                .filter_map(|(policy, fields)| Some((&policy.name, fields.get(&path)?)));
            let first = setters.next();
            let mut value = as_written(first.map_or(&default, |(_, value)| value));
            if path == "timeouts.migration" && !migration_window_is_set {
                value += ", or KubeVirt's own timeout plus 1m if that is longer";
            }
            Field {
                value,
                policy: first.map(|(name, _)| name.clone()),
                overrides: setters.map(|(name, _)| name.clone()).collect(),
                path,
            }
        };
        Self {
            policies: names,
            fields: by_path(defaults()).into_iter().map(field).collect(),
            invalid,
        }
    }
}

impl PolicySpec {
    /// The fields that it sets for its guests, by their paths.
    pub(super) fn fields(&self) -> BTreeMap<String, Value> {
        let mut fields = by_path(json!(self));
        fields.retain(|path, value| path != "guests" && !value.is_null());
        fields
    }
}

fn by_path(spec: Value) -> BTreeMap<String, Value> {
    let Value::Object(spec) = spec else {
        return BTreeMap::new();
    };
    let flat = spec.into_iter().flat_map(|(key, value)| match value {
        Value::Object(inner) => inner
            .into_iter()
            .map(|(inner, value)| (format!("{key}.{inner}"), value))
            .collect(),
        value => vec![(key, value)],
    });
    flat.collect()
}

/// YAML's flow style, without its quotes.
fn as_written(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(as_written).collect();
            format!("[{}]", items.join(", "))
        }
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            let fields: Vec<_> = set
                .map(|(key, value)| format!("{key}: {}", as_written(value)))
                .collect();
            format!("{{{}}}", fields.join(", "))
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_that_are_shown_are_those_in_force_and_cover_every_field() {
        let spec: PolicySpec = serde_json::from_value(defaults()).unwrap();
        let mut rules = Rules::default();
        assert_eq!(rules.overlay(&spec), [""; 0]);
        // Unless a policy sets it, that window is only the least that a migration gets.
        rules.migration_window_is_set = false;
        assert_eq!(rules, Rules::default());
        let all = by_path(json!(spec)).into_iter();
        let unset: Vec<_> = all.filter(|(_, it)| it.is_null()).collect();
        assert_eq!(unset, [("guests".to_owned(), Value::Null)]);
    }

    #[test]
    fn the_default_migration_window_is_shown_as_the_least() {
        let fields = Effective::of(&[], &"ns/a".parse().unwrap()).fields;
        let window = fields.iter().find(|it| it.path == "timeouts.migration");
        assert!(window.unwrap().value.starts_with("10m, or KubeVirt's"));
    }
}
