//! `decant`, run as a user would run it.

mod connection;
mod doctor;
mod new_leader;
mod orders;
mod report;
mod tunnel;
mod views;

use anyhow::{Result, ensure};
use decant_tests::process::Output;
use serde_json::Value;

/// Checks the exit code, and that each of `parts` was printed. Returns the standard output.
pub fn shows(output: Output, code: i32, parts: &[&str]) -> Result<String> {
    let Output { stdout, stderr, .. } = &output;
    ensure!(
        output.code == Some(code),
        "exit code {:?}, not {code}:\n{stdout}{stderr}",
        output.code
    );
    let words = format!("{stdout} {stderr}")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for part in parts {
        ensure!(words.contains(part), "no {part:?} in:\n{stdout}{stderr}");
    }
    Ok(output.stdout)
}

pub fn json(output: Output, code: i32) -> Result<Value> {
    Ok(serde_json::from_str(&shows(output, code, &[])?)?)
}
