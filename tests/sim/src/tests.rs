//! The simulation itself, and proof that its checker can fail.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use crate::{
    fault_points::FAULT_POINTS,
    sim::{Setup, run},
    soak::soak,
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[test]
fn no_rule_is_broken_in_runs_that_reach_every_phase_reason_and_fault() {
    let summary = soak(0..2000, Setup::default());
    assert!(summary.passed(), "{summary}");
}

#[test]
fn a_few_runs_reach_too_little_to_pass() {
    let summary = soak(0..3, Setup::default());
    assert!(summary.broken.is_empty() && !summary.passed(), "{summary}");
}

#[test]
fn a_seed_replays_exactly_whether_or_not_it_is_traced() {
    let setup = |trace| Setup {
        trace,
        ..Setup::default()
    };
    let [first, again, untraced] = [true, true, false].map(|trace| run(7, setup(trace)));
    assert_eq!(first.trace, again.trace);
    assert_eq!(first.coverage.to_string(), untraced.coverage.to_string());
    assert_ne!(first.trace, run(8, setup(true)).trace);
}

#[test]
fn the_checker_catches_every_fault_point() {
    let missed = FAULT_POINTS.iter().filter(|it| it.catch(10_000).is_none());
    let missed: Vec<_> = missed.map(|point| point.name).collect();
    assert!(missed.is_empty(), "not caught: {missed:?}");
}

fn fault_points_under(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return (entries.flat_map(|entry| fault_points_under(&entry.unwrap().path()))).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let quoted = |rest: &str| rest.split('"').next().unwrap_or_default().to_owned();
    let gates = text
        .split("\"skip-gate-")
        .skip(1)
        .map(|it| format!("skip-gate-{}", quoted(it)));
    text.split("fault!(\"")
        .skip(1)
        .map(quoted)
        .chain(gates)
        .collect()
}

#[test]
fn every_fault_point_of_the_product_is_listed() {
    let folders = ["guards/src", "decider/core/src"].map(|it| Path::new(ROOT).join(it));
    let found: BTreeSet<_> = folders
        .iter()
        .flat_map(|it| fault_points_under(it))
        .collect();
    let listed = FAULT_POINTS.iter().map(|it| it.name.to_owned()).collect();
    let odd: Vec<_> = found.symmetric_difference(&listed).collect();
    assert!(odd.is_empty(), "in the product or the list alone: {odd:?}");
}

/// Whether Cargo would switch the fault points on for these packages.
fn has_fault_points(packages: &str) -> bool {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--edges=no-dev", "--format={p} {f}"])
        .args(packages.split_whitespace())
        .current_dir(ROOT)
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&tree.stderr);
    assert!(tree.status.success(), "{complaint}");
    String::from_utf8_lossy(&tree.stdout).contains("fault-points")
}

#[test]
fn neither_the_release_build_nor_the_image_has_fault_points() {
    assert!(has_fault_points("--workspace"));
    for (file, start) in [
        ("Makefile", "PRODUCT :="),
        ("deploy/image/compile.sh", "--target \"$target\""),
    ] {
        let text = fs::read_to_string(Path::new(ROOT).join(file)).unwrap();
        let packages = text.lines().find_map(|line| line.split_once(start));
        assert!(!has_fault_points(packages.unwrap().1), "{file}");
    }
}
