//! What `deploy/` ships: the charts, the image's pin, the alerts and the dashboard.

mod charts;
mod image;
mod lifecycle;
mod monitoring;

use std::path::{Path, PathBuf};

use anyhow::Result;
use decant_tests::{
    harness,
    process::{Output, command, scratch},
    repository,
};
use serde_json::Value;
use tempfile::TempDir;

const CHARTS: [&str; 3] = ["decant", "decant-infra", "decant-guest"];

fn chart(name: &str) -> PathBuf {
    repository().join("deploy/charts").join(name)
}

/// A folder with a copy of `deploy/` that a test may change.
async fn copy_of_deploy() -> Result<TempDir> {
    let folder = scratch()?;
    let mut copy = command("cp");
    copy.arg("-RP")
        .arg(repository().join("deploy"))
        .arg(folder.path());
    Output::of(&mut copy).await?.success().map(|_| folder)
}

/// The objects of a chart, with `values` as for `--set`.
async fn render(chart: &Path, values: &str) -> Result<Vec<Value>> {
    harness::render(chart, "decant-system", values).await
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}
