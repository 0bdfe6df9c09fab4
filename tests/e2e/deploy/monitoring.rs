//! The alert rules and the dashboard.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Object, Scenario, eventually,
    process::{Output, scratch},
    repository, run,
    tools::Tool,
};
use serde_json::{Value, json};

use super::{chart, of_kind, render};

/// The rules and the panels' queries, as the chart installs them.
async fn shipped() -> Result<(Vec<Value>, Vec<String>)> {
    let objects = render(
        &chart("decant"),
        "monitoring.rules=true,monitoring.dashboard=true,monitoring.podMonitor=true",
    )
    .await?;
    let rules = of_kind(&objects, "PrometheusRule")
        .next()
        .context("no rules")?;
    let dashboard = of_kind(&objects, "ConfigMap")
        .next()
        .context("no dashboard")?;
    let dashboard: Value = serde_json::from_str(dashboard.text("/data/decant.json"))?;
    let targets = dashboard
        .items("/panels")
        .iter()
        .flat_map(|panel| panel.items("/targets"));
    let queries: Vec<_> = targets
        .map(|target| target.text("/expr").to_owned())
        .collect();
    let rules = rules.items("/spec/groups/0/rules").to_vec();
    ensure!(!rules.is_empty() && !queries.is_empty());
    Ok((rules, queries))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// The labels that a query groups by, and the labels and values by which it selects `metric`.
fn labels<'a>(query: &'a str, metric: &str) -> Vec<&'a str> {
    let groups = query
        .split("by (")
        .skip(1)
        .filter_map(|rest| rest.split(')').next());
    let selectors = query
        .split(metric)
        .skip(1)
        .filter_map(|rest| rest.strip_prefix('{')?.split('}').next());
    groups.chain(selectors).flat_map(words).collect()
}

#[test]
fn each_alert_is_tested_and_in_the_runbook_and_each_panel_is_valid() {
    run(async {
        let tests = repository().join("deploy/monitoring/alerts.test.yaml");
        Output::of(
            Tool::Promtool
                .command()?
                .args(["test", "rules"])
                .arg(&tests),
        )
        .await?
        .success()?;
        let (rules, queries) = shipped().await?;
        let (tests, runbook) = (
            fs::read_to_string(tests)?,
            fs::read_to_string(repository().join("docs/operate.md"))?,
        );
        for rule in &rules {
            let name = rule.text("/alert");
            ensure!(tests.contains(name), "{name} is not tested");
            ensure!(
                runbook.contains(&format!("\n### {name}\n")),
                "{name} is not in the runbook"
            );
            ensure!(
                rule.text("/annotations/runbook_url")
                    == format!("docs/operate.md#{}", name.to_lowercase()),
                "{rule}"
            );
        }

        let folder = scratch()?;
        let file = folder.path().join("panels.json");
        let filled = queries.iter().map(|query| {
            query
                .replace("$__rate_interval", "5m")
                .replace("$__interval", "1m")
        });
        let panels: Vec<_> = filled
            .enumerate()
            .map(|(n, expr)| json!({"record": format!("panel{n}"), "expr": expr}))
            .collect();
        fs::write(
            &file,
            json!({"groups": [{"name": "panels", "rules": panels}]}).to_string(),
        )?;
        Output::of(Tool::Promtool.command()?.args(["check", "rules"]).arg(file))
            .await?
            .success()
            .map(drop)
    })
}

#[test]
fn every_metric_and_label_that_is_queried_is_exported() {
    run(async {
        let (rules, mut queries) = shipped().await?;
        queries.extend(rules.iter().map(|rule| rule.text("/expr").to_owned()));
        let s = Scenario::setup().start().await?;
        s.add([
            s.vm("restarts").not_migratable(),
            s.vm("alerts").not_migratable().standalone(),
        ])
        .await?;
        s.mark_host(0).await?;
        s.reaches("restarts", "Restarted").await?;
        s.reaches("alerts", "Waiting/NoVm").await?;

        eventually("the decider exports them", async || {
            let (_, exported) = s.decider.get("/metrics").await?;
            for query in &queries {
                for metric in words(query).filter(|word| word.starts_with("decant_")) {
                    let samples = exported
                        .lines()
                        .filter(|line| line.split(['{', ' ']).next() == Some(metric));
                    let known: BTreeSet<_> = samples.flat_map(words).collect();
                    ensure!(!known.is_empty(), "{metric} has no sample in\n{exported}");
                    ensure!(
                        labels(query, metric)
                            .iter()
                            .all(|label| known.contains(label)),
                        "{query} does not fit {known:?}"
                    );
                }
            }
            Ok(())
        })
        .await
    })
}
