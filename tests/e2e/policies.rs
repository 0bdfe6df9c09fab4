//! Policies as people write them, through the tools that they apply them with.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use decant_tests::{
    Cluster, Object, Scenario, eventually,
    harness::{Install, Program},
    kind,
    kubevirt::{Infra, Pool},
    process::{Output, scratch},
    run,
    tools::Tool,
};
use serde_json::Value;

use crate::cli::{json, shows};

const TOOLS: [&str; 4] = ["apply", "server-side", "kustomize", "helm"];

fn manifest(name: &str, spec: &str) -> String {
    format!(
        "apiVersion: decant.dev/v1alpha1\nkind: EvacuationPolicy\nmetadata:\n  name: {name}\nspec:\n  {}\n",
        spec.replace('\n', "\n  ")
    )
}

/// Creates or updates the policy that is named after `tool`.
async fn apply(cluster: &Cluster, tool: &str, spec: &str) -> Result<Output> {
    let folder = scratch()?;
    let write = |file: &str, text: &str| fs::write(folder.path().join(file), text);
    fs::create_dir(folder.path().join("templates"))?;
    write("templates/policy.yaml", &manifest(tool, spec))?;
    write("kustomization.yaml", "resources: [templates/policy.yaml]")?;
    write(
        "Chart.yaml",
        "{apiVersion: v2, name: policy, version: 1.0.0}",
    )?;
    let (program, args) = match tool {
        "apply" => (Tool::Kubectl, "apply -f templates"),
        "server-side" => (Tool::Kubectl, "apply --server-side -f templates"),
        "kustomize" => (Tool::Kubectl, "apply -k ."),
        _ => (Tool::Helm, "upgrade --install policy ."),
    };
    let mut command = cluster.command(program)?;
    Output::of(command.current_dir(folder.path()).args(args.split(' '))).await
}

async fn status_has(cluster: &Cluster, name: &str, pointer: &str, part: &str) -> Result<Value> {
    eventually(&format!("{name} says {part}"), async || {
        let policy = cluster.get(kind::POLICY, "", name).await?;
        ensure!(policy["status"].text(pointer).contains(part), "{policy}");
        Ok(policy)
    })
    .await
}

/// On a cluster of its own, since a policy for all guests would reach the other tests.
#[test]
fn the_same_file_means_the_same_through_every_tool() {
    run(async {
        let infra = Infra::start().await?;
        let pool = Pool::new(&infra, 2).await?;
        let s = Scenario::setup().guests(0).with_pool(pool).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        let guest = format!("{}/absent", s.namespace);
        let emptied = "guests:\n# - tenants/lab\nmaxUnavailable: 7";

        for tool in TOOLS {
            apply(&infra, tool, emptied).await?.success()?;
            status_has(&infra, tool, "/conditions/0/message", "guests is empty").await?;
        }
        let shown = shows(
            s.decant(&["policy", "absent"]).await?,
            0,
            &["maxUnavailable default 10%"],
        )?;
        ensure!(!shown.contains("None of its VMs"), "{shown}");

        // Only its annotation changes.
        apply(&infra, "apply", "maxUnavailable: 7")
            .await?
            .success()?;
        status_has(&infra, "apply", "/conditions/0/status", "True").await?;
        status_has(&infra, "apply", "/coverage/summary", "all guests (1)").await?;
        shows(
            s.decant(&["policy", &guest]).await?,
            0,
            &["maxUnavailable apply 7"],
        )?;

        for tool in TOOLS {
            apply(&infra, tool, "guests: [tenant/lab]")
                .await?
                .success()?;
            status_has(
                &infra,
                tool,
                "/coverage/warnings/0",
                "no guest matches tenant/lab",
            )
            .await?;
            shows(
                apply(&infra, tool, emptied).await?,
                1,
                &["guests has become empty"],
            )?;
        }

        let frozen = format!(
            "guests: [{guest}]\nfreezes:\n- from: 2020-01-01\n  to: 2099-12-26\n  timeZone: America/Los_Angeles"
        );
        for (n, tool) in TOOLS.into_iter().enumerate() {
            apply(&infra, tool, &format!("{frozen}\n  reason: by-{tool}"))
                .await?
                .success()?;
            if n == 0 {
                status_has(&infra, tool, "/coverage/summary", "1 guest").await?;
                s.mark_host(0).await?;
            } else {
                infra.delete(kind::POLICY, "", TOOLS[n - 1]).await?;
            }
            let waits = |e: &Value| e.text("/status/message").contains(&format!("by-{tool}"));
            let waiting = s.wait_for("a", waits).await?;
            assert_eq!(
                waiting.text("/status/earliestStart"),
                "2099-12-27T08:00:00Z",
                "{tool}"
            );
        }
        Ok(())
    });
}

async fn check(file: &Path, more: &[&str]) -> Result<Output> {
    let mut decant = Program::Cli.command()?;
    Output::of(decant.args(["policy", "-f"]).arg(file).args(more)).await
}

#[test]
fn a_file_is_judged_as_the_api_server_would_and_a_refusal_says_what_to_write() {
    run(async {
        let infra = Infra::shared().await?;
        Install::new(&infra, "checked-policies").await?;
        let folder = scratch()?;
        let file = folder.path().join("policy.yaml");
        for (spec, hint) in [
            ("timeouts: {drain: 1.5d, stall: 1h 30m}", None),
            (
                "restartSchedules: [{days: [Mon-Fri, sun], start: 22:00, end: 24:00}]",
                None,
            ),
            (
                "freezes: [{from: '2026-12-24[Asia/Tokyo]', to: 2026-12-26 18:00}]",
                None,
            ),
            ("notice: 600", Some("10m|600s")),
            ("notice: 1h, 30m", Some("1h30m")),
            ("maxUnavailable: 05%", Some("1% to 100%")),
            ("mode: observe", Some("Observe")),
            ("onDrainTimeout: Wait", Some("Hold")),
            ("guests: [lab]", Some("NAMESPACE/NAME")),
            ("guests: [Tenants/lab]", Some("NAMESPACE/NAME")),
            ("allowVmsFrom: [{namespace: 'a,b'}]", Some("lower case")),
            (
                "restartSchedules: [{days: [weekdays], start: '1:00', end: '2:00'}]",
                Some("[Mon-Fri]"),
            ),
            (
                "restartSchedules: [{start: 10pm, end: '2:00'}]",
                Some("HH:MM"),
            ),
            (
                "freezes: [{from: 24.12.2026, to: 26.12.2026}]",
                Some("2026-12-24"),
            ),
            ("maxUnavailible: 1", Some("maxUnavailible")),
        ] {
            fs::write(&file, manifest("tried", spec))?;
            let args = ["apply", "--dry-run=server", "-f", &file.to_string_lossy()];
            let (server, offline) = tokio::try_join!(infra.kubectl(&args), check(&file, &[]))?;
            for (output, refused) in [(server, 1), (offline, 3)] {
                let said = format!("{}{}", output.stdout, output.stderr);
                assert_eq!(
                    output.code,
                    Some(hint.map_or(0, |_| refused)),
                    "{spec}: {said}"
                );
                let has_hint = hint.is_none_or(|it| it.split('|').any(|it| said.contains(it)));
                assert!(
                    has_hint && !said.contains("null") && !said.contains("[0-9"),
                    "{spec}: {said}"
                );
            }
        }

        let both = [manifest("a", "mode: Act"), manifest("b", "mode: Observe")];
        fs::write(&file, both.join("---\nkind: ConfigMap\n---\n"))?;
        let verdicts = json(check(folder.path(), &["-ojson"]).await?, 0)?;
        assert!(
            verdicts
                .text("/policies/1/warnings/0")
                .contains("disagree on mode"),
            "{verdicts}"
        );
        shows(
            check(&file, &["x/y"]).await?,
            0,
            &["mode a Act (overrides b)"],
        )
        .map(drop)
    });
}
