//! The policies in files, as `kubectl apply -f` would find them. Other kinds are passed over.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use decant_core::policy::Policy;
use serde_json::{Map, Value};

const API_VERSION: &str = "decant.dev/v1alpha1";
const KIND: &str = "EvacuationPolicy";

/// Each policy, with the file that it is in.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Vec<(String, Policy)>> {
    let mut all: Vec<(String, Policy)> = Vec::new();
    for path in paths {
        let cannot_read = |path: &Path| format!("cannot read {}", path.display());
        let before = all.len();
        for file in files(path).with_context(|| cannot_read(path))? {
            for object in objects(&file).with_context(|| cannot_read(&file))? {
                let Some(mut policy) = policy(&object) else {
                    continue;
                };
                if let Some((other, _)) = all.iter().find(|(_, it)| it.name == policy.name) {
                    let problem = format!("it would replace the policy of that name in {other}");
                    policy.problems.push(problem);
                }
                all.push((file.display().to_string(), policy));
            }
        }
        if all.len() == before {
            bail!("{} holds no object of kind {KIND}", path.display());
        }
    }
    Ok(all)
}

fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    let is_manifest = |it: &str| matches!(it, "yaml" | "yml" | "json");
    files.retain(|file| {
        file.extension()
            .and_then(|it| it.to_str())
            .is_some_and(is_manifest)
    });
    files.sort();
    Ok(files)
}

fn objects(file: &Path) -> anyhow::Result<Vec<Value>> {
    let mut input: Box<dyn Read> = if file == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(file)?)
    };
    let mut objects = Vec::new();
    for document in serde_saphyr::read::<_, Value>(&mut input) {
        let mut document = document.map_err(|error| anyhow!("{}", error.without_snippet()))?;
        match document.get_mut("items") {
            Some(Value::Array(items)) => objects.append(items),
            _ => objects.push(document),
        }
    }
    Ok(objects)
}

/// `None` for an object of another kind. A misspelt kind of Decant's group is not one.
fn policy(object: &Value) -> Option<Policy> {
    let (version, kind) = (object["apiVersion"].as_str(), object["kind"].as_str());
    let is_of_group = version.is_some_and(|it| it.starts_with("decant.dev"));
    if kind != Some(KIND)
        && (!is_of_group || matches!(kind, Some("Evacuation" | "HostMaintenance")))
    {
        return None;
    }
    let mut problems = Vec::new();
    if (version, kind) != (Some(API_VERSION), Some(KIND)) {
        problems.push(format!("write apiVersion: {API_VERSION} and kind: {KIND}"));
    }
    let name = object["metadata"]["name"].as_str().unwrap_or("(unnamed)");
    if let Err(expected) = crate::args::object_name(name) {
        problems.push(format!("metadata.name: {expected}"));
    }
    for key in object.as_object()?.keys() {
        if !["apiVersion", "kind", "metadata", "spec", "status"].contains(&key.as_str()) {
            problems.push(format!(
                "{key} is not a field here: is it meant to be under spec?"
            ));
        }
    }
    let none = Map::new();
    let spec = match &object["spec"] {
        Value::Object(spec) => spec,
        Value::Null => &none,
        _ => {
            problems.push("spec: write its fields as KEY: VALUE".to_owned());
            &none
        }
    };
    let mut policy = Policy::read(name.to_owned(), spec, &Value::Null);
    policy.problems.extend(problems);
    Some(policy)
}
