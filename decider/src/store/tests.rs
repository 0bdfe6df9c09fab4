//! What earlier releases stored still opens, whole, and what later ones store is left alone.

use std::{collections::BTreeMap, fs, path::Path};

use decant_core::{
    Control,
    policy::{Mode, Policy, PolicySpec, Rules},
    record::{Order, OrderKind, Phase, Reason, Record, STATUS_VERSION},
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{controls, crd, object::Object};

/// The files of that name, in the folder of each release that has added to them.
fn stored(name: &str) -> Vec<Value> {
    let releases = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("stored")).unwrap();
    let paths = releases.map(|release| release.unwrap().path().join(name));
    let files = paths
        .filter(|path| path.exists())
        .map(|path| fs::read_to_string(path).unwrap());
    let items: Vec<_> = files
        .flat_map(|yaml| {
            serde_saphyr::from_str::<Value>(&yaml).unwrap()["items"]
                .as_array()
                .unwrap()
                .clone()
        })
        .collect();
    assert!(!items.is_empty());
    items
}

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn open(item: &Value) -> Object {
    let mut item = item.clone();
    item["metadata"]["resourceVersion"] = "1".into();
    serde_json::from_value(item).unwrap()
}

fn records() -> Vec<(Value, Record)> {
    let with_record = |item: Value| {
        let record = open(&item).record(NOW).unwrap();
        (item, record)
    };
    stored("evacuations.yaml")
        .into_iter()
        .map(with_record)
        .collect()
}

fn item(name: &str) -> Value {
    let mut items = stored("evacuations.yaml").into_iter();
    items.find(|item| item["metadata"]["name"] == name).unwrap()
}

/// Every value in `old` is in `new`, in the same place.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| keeps(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn stored_evacuations_open_whole() {
    for (mut item, record) in records() {
        // Each write derives them anew from the rest.
        item["status"].as_object_mut().unwrap().remove("conditions");
        assert!(keeps(&json!(record.spec), &item["spec"]), "{record:#?}");
        assert!(keeps(&json!(record.status), &item["status"]), "{record:#?}");
    }
}

#[test]
fn a_stored_evacuation_keeps_its_trace() {
    let traces: BTreeMap<_, _> = records()
        .into_iter()
        .map(|(_, record)| (record.id.to_string(), record.trace_id()))
        .collect();
    assert_eq!(
        traces["migrating-5c1f0a9e77"],
        "5c822e294e1bb31216eb86ada36de5cf"
    );
}

#[test]
fn stored_policies_open_whole_and_valid() {
    for item in stored("policies.yaml") {
        let spec: PolicySpec = serde_json::from_value(item["spec"].clone()).unwrap();
        assert!(keeps(&json!(spec), &item["spec"]), "{spec:#?}");
        let policy = Policy::read(
            String::new(),
            item["spec"].as_object().unwrap(),
            &Value::Null,
        );
        assert_eq!(policy.problems, [""; 0]);
    }
}

#[test]
fn stored_maintenances_open_whole() {
    for item in stored("maintenances.yaml") {
        let it = super::maintenances::read(serde_json::from_value(item.clone()).unwrap());
        assert_eq!((&it.unreadable, it.spec.problem()), (&None, None));
        assert!(keeps(&json!(it.spec), &item["spec"]), "{it:#?}");
        assert!(keeps(&json!(it.status), &item["status"]), "{it:#?}");
    }
}

#[test]
fn stored_pauses_open_whole() {
    let maps = stored("pauses.yaml");
    for json in maps
        .iter()
        .flat_map(|map| map["data"].as_object().unwrap().values())
    {
        let old: Value = serde_json::from_str(json.as_str().unwrap()).unwrap();
        let control: Control = serde_json::from_value(old.clone()).unwrap();
        assert!(keeps(&json!(control), &old), "{control:#?}");
    }
}

#[test]
fn a_higher_version_or_an_unknown_word_is_a_later_releases_and_keeps_its_slot() {
    for (field, value) in [
        ("version", json!(STATUS_VERSION + 1)),
        (
            "fallback",
            json!({"cause": "Eclipse", "message": "", "at": NOW}),
        ),
        ("restart", json!({"method": "Teleport"})),
        (
            "orders",
            json!([{"action": "Hurry", "by": "", "reason": "", "at": NOW}]),
        ),
        ("phase", json!("Hibernating")),
    ] {
        let mut item = item("draining-9e41c07b3d");
        item["status"][field] = value;
        let object = open(&item);
        assert!(object.version.newer, "{field}");
        let status = object.record(NOW).unwrap().status;
        assert_eq!((status.reason, status.alert), (Reason::NewerRelease, true));
        assert!(status.phase.holds_slot(), "{field}: {}", status.phase);
    }
}

#[test]
fn a_status_of_another_shape_is_damaged_unless_its_version_is_higher() {
    let mut item = item("draining-9e41c07b3d");
    item["status"]["startedAt"] = json!({"seconds": 1});
    assert!(open(&item).record(NOW).is_err());
    item["status"]["version"] = json!(STATUS_VERSION + 1);
    assert!(open(&item).version.newer);
    item["status"] = Value::Null;
    assert!(open(&item).record(NOW).is_err());
}

#[test]
fn a_write_keeps_the_fields_and_reasons_that_this_release_does_not_know() {
    let mut item = item("migrating-5c1f0a9e77");
    item["status"]["bandwidth"] = json!({"limit": "1Gi"});
    item["status"]["history"][0]["reason"] = "AwaitingEclipse".into();
    let object = open(&item);
    let version = object.version.clone();
    let mut status = object.record(NOW).unwrap().status;
    status.phase = Phase::Migrated;
    status.deadline = None;

    let written = version.followed_by(&status);
    assert_eq!(written["bandwidth"], item["status"]["bandwidth"]);
    assert_eq!(written["history"], item["status"]["history"]);
    assert_eq!(
        (&written["phase"], written.get("deadline")),
        (&json!("Migrated"), None)
    );
}

#[test]
fn a_later_releases_policy_is_invalid_for_its_own_guests_alone() {
    for (field, value, problem, mode) in [
        ("neverRestart", json!(true), "neverRestart: ", Mode::Act),
        (
            "timeouts",
            json!({"boot": "1m"}),
            "timeouts.boot: ",
            Mode::Act,
        ),
        ("fallback", json!("Hibernate"), "fallback: ", Mode::Act),
        ("mode", json!("Advise"), "mode: ", Mode::Observe),
    ] {
        let spec = json!({"guests": ["a/*"], field: value});
        let all = [Policy::read(
            "later".into(),
            spec.as_object().unwrap(),
            &Value::Null,
        )];
        let problems = &all[0].problems;
        assert!(
            matches!(&problems[..], [it] if it.starts_with(problem)),
            "{problems:?}"
        );
        let rules = |guest: &str| Rules::resolve(&all, &guest.parse().unwrap());
        assert_eq!(rules("b/b"), Rules::default());
        assert!(rules("a/a").invalid.is_some());
        assert_eq!(rules("a/a").mode, mode);
    }
}

#[test]
fn an_order_keeps_what_a_later_release_put_in_the_entry_and_ends_an_unreadable_pause() {
    let order = |action| Order {
        action,
        by: "operator/o".into(),
        reason: "why".into(),
        at: NOW,
    };
    let (pause, resume) = (order(OrderKind::Pause), order(OrderKind::Resume));
    let later = json!({"throttle": 2, "resume": {"action": "Thaw"}}).to_string();
    assert!(controls::read(&later).pause.is_some());

    let paused = controls::with_order(&later, &pause);
    assert_eq!(controls::read(&paused).pause, Some(pause));
    let resumed = controls::with_order(&paused, &resume);
    assert_eq!(
        serde_json::from_str::<Value>(&resumed).unwrap(),
        json!({"throttle": 2, "resume": resume})
    );
}

/// The paths of a schema's fields that none of `objects` has.
fn unused(schema: &Value, objects: &[&Value], path: &str) -> Vec<String> {
    if let Some(item) = schema.get("items") {
        let items: Vec<_> = objects
            .iter()
            .filter_map(|it| it.as_array())
            .flatten()
            .collect();
        return unused(item, &items, path);
    }
    let fields = schema["properties"].as_object().into_iter().flatten();
    let within = |(key, field): (&String, &Value)| {
        let values: Vec<_> = objects.iter().filter_map(|it| it.get(key)).collect();
        match values[..] {
            [] => vec![format!("{path}.{key}")],
            _ => unused(field, &values, &format!("{path}.{key}")),
        }
    };
    fields.flat_map(within).collect()
}

#[test]
fn every_field_of_the_crds_is_in_some_stored_object() {
    let [evacuation, policy, maintenance] =
        crd::definitions().map(|crd| json!(crd.spec.versions[0].schema));
    let mut missing = Vec::new();
    for (schema, file, part) in [
        (&evacuation, "evacuations.yaml", "spec"),
        (&evacuation, "evacuations.yaml", "status"),
        (&policy, "policies.yaml", "spec"),
        (&maintenance, "maintenances.yaml", "spec"),
        (&maintenance, "maintenances.yaml", "status"),
    ] {
        let items = stored(file);
        let parts: Vec<_> = items.iter().map(|item| &item[part]).collect();
        missing.extend(unused(
            &schema["openAPIV3Schema"]["properties"][part],
            &parts,
            part,
        ));
    }
    assert_eq!(
        missing, [""; 0],
        "add them to the newest folder of decider/stored"
    );
}
