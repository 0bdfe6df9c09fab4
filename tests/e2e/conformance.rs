//! `conformance.txt` lists the scenarios that `make conformance` runs against the real programs.

use anyhow::ensure;
use decant_tests::{
    process::{Output, command},
    run,
};

/// A test runner passes over a name that it does not know, and reports success.
#[test]
fn every_scenario_on_the_list_exists() {
    run(async {
        let all = Output::of(command(std::env::current_exe()?).arg("--list")).await?;
        let all = all.success()?;
        let lines = include_str!("conformance.txt").lines();
        for name in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            ensure!(
                all.lines()
                    .any(|it| it.strip_suffix(": test") == Some(name)),
                "no test is named {name}"
            );
        }
        Ok(())
    })
}
