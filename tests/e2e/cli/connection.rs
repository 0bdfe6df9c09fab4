//! Enrolling, being remembered, being revoked, and not getting through.

use std::{os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, ensure};
use decant_runtime::pki::Bundle;
use decant_tests::{
    Scenario, eventually,
    harness::Program,
    process::{Output, Port, scratch},
    run,
    tools::Tool,
};

use super::shows;

/// Runs `decant` with no other setting than its home folder.
async fn decant(home: &Path, line: &str) -> Result<Output> {
    Output::of(
        Program::Cli
            .command()?
            .env("HOME", home)
            .args(line.split(' ')),
    )
    .await
}

#[test]
fn an_enrolled_operator_needs_no_flag_until_revoked() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let (home, old) = (scratch()?, scratch()?);
        let home = home.path();
        let kubeconfig = format!(
            "--kubeconfig={}",
            s.install.management.kubeconfig().display()
        );
        let enrol = format!(
            "enrol operator/on-call {kubeconfig} -n {} --decider {}",
            s.install.namespace,
            s.decider.addr()
        );
        shows(decant(home, "agents").await?, 2, &["decant enrol"])?;
        shows(
            decant(home, &enrol).await?,
            0,
            &["Enrolled operator/on-call"],
        )?;
        shows(decant(home, "agents").await?, 0, &["synced"])?;
        let folder = home.join(".config/decant");
        ensure!(folder.join("tls.key").metadata()?.permissions().mode() & 0o077 == 0);
        Bundle::read_dir(&folder)?.write_dir(old.path())?;

        let programs = Program::Cli.path()?;
        let mut kubectl = Tool::Kubectl.command()?;
        kubectl
            .env("HOME", home)
            .env("PATH", programs.parent().context("no folder")?);
        shows(
            Output::of(kubectl.args(["decant", "status"])).await?,
            0,
            &[&s.hosts[0]],
        )?;
        shows(
            Output::of(kubectl.arg("--help")).await?,
            0,
            &["Usage: kubectl decant status"],
        )?;

        shows(
            decant(
                home,
                &format!("revoke operator/on-call {kubeconfig} -n {}", s.namespace),
            )
            .await?,
            1,
            &["no decider", "nothing was revoked"],
        )?;
        shows(
            decant(home, &format!("revoke operator/on-call {kubeconfig}")).await?,
            0,
            &["Revoked"],
        )?;
        eventually("the operator is refused", async || {
            shows(decant(home, "agents").await?, 5, &["revoked"])
        })
        .await?;
        shows(
            decant(home, &enrol).await?,
            0,
            &["earlier ones stay refused"],
        )?;
        eventually("the new certificate works", async || {
            decant(home, "agents").await?.success()
        })
        .await?;
        shows(
            decant(home, &format!("agents --tls-dir {}", old.path().display())).await?,
            5,
            &["revoked"],
        )?;

        let viewer = old.path().display();
        decant(
            home,
            &format!("enrol viewer/board {kubeconfig} --dir {viewer}"),
        )
        .await?
        .success()?;
        shows(
            decant(home, &format!("status --tls-dir {viewer}")).await?,
            0,
            &[&s.hosts[0]],
        )?;
        shows(
            decant(home, &format!("pause --tls-dir {viewer}")).await?,
            1,
            &["viewer/board"],
        )?;
        shows(
            decant(home, &format!("enrol infra/east {kubeconfig}")).await?,
            2,
            &["--dir", "--secret"],
        )?;
        shows(
            decant(home, &format!("enrol viewer/a {kubeconfig} -n nowhere")).await?,
            1,
            &["nowhere"],
        )?;
        Ok(())
    })
}

#[test]
fn a_wrong_command_line_or_address_gets_one_line_and_its_exit_code() {
    run(async {
        let (home, closed) = (scratch()?, Port::reserve()?);
        let at = format!("--plaintext --decider {closed}");
        let refused = [&closed.to_string(), "connection refused"];
        for (line, code, parts) in [
            (format!("status {at}"), 5, &refused[..]),
            (format!("cancel web {at}"), 5, &refused),
            (format!("status --decider {closed}"), 2, &["--tls-dir"]),
            (
                format!(
                    "status --decider {closed} --tls-dir {}",
                    home.path().display()
                ),
                1,
                &["tls.crt"],
            ),
            (format!("stauts {at}"), 2, &["status"]),
            (format!("wait host --timeout 10 {at}"), 2, &["with a unit"]),
            ("enrol admin".into(), 2, &["operator/NAME"]),
        ] {
            let output = decant(home.path(), &line).await?;
            ensure!(
                output.stdout.is_empty() && output.stderr.lines().count() == 1,
                "{line}: {output:?}"
            );
            shows(output, code, parts).context(line)?;
        }
        shows(
            decant(home.path(), &format!("wait host --timeout 1s {at}")).await?,
            5,
            &["gave up"],
        )?;
        shows(
            decant(home.path(), &format!("doctor {at}")).await?,
            3,
            &["error decider", "skipped agents", "skipped crds"],
        )?;
        for shell in ["bash", "zsh", "fish"] {
            shows(
                decant(home.path(), &format!("completion {shell}")).await?,
                0,
                &["timeline", "skip-drain"],
            )?;
        }
        Ok(())
    })
}

#[test]
fn the_exit_code_holds_when_nobody_reads_the_error() {
    run(async {
        let (_, unread) = std::io::pipe()?;
        let mut decant = Program::Cli.command()?;
        let status = decant.arg("agents").stderr(unread).status().await?;
        ensure!(status.code() == Some(2), "{status}");
        Ok(())
    })
}
