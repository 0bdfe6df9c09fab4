//! What earlier releases stored still opens, whole.

use std::{collections::BTreeMap, fs, path::Path};

use decant_core::{
    Control,
    policy::{Policy, PolicySpec},
    record::Record,
};
use serde_json::{Value, json};

use super::evacuations::Object;

/// The files of that name in every release's folder.
fn stored(name: &str) -> Vec<Value> {
    let releases = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("stored")).unwrap();
    let files =
        releases.map(|release| fs::read_to_string(release.unwrap().path().join(name)).unwrap());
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

fn records() -> Vec<(Value, Record)> {
    let open = |mut item: Value| {
        item["metadata"]["resourceVersion"] = "1".into();
        let record = serde_json::from_str::<Object>(&item.to_string())
            .unwrap()
            .record()
            .unwrap();
        (item, record)
    };
    stored("evacuations.yaml").into_iter().map(open).collect()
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
    for (item, record) in records() {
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
        assert_eq!(Policy::new(String::new(), spec).problems, [""; 0]);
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
