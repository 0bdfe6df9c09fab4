//! The commands that change something, and what differs on a terminal.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Object, Scenario,
    kubevirt::{Boot, Migration},
    patience,
    process::{Output, command},
    run,
};
use serde_json::json;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::shows;

/// Runs `env VARIABLES decant ARGS` on a terminal of 80 columns, and types `typed`.
async fn on_terminal(s: &Scenario, variables: &str, args: &str, typed: &str) -> Result<Output> {
    let decant = s.install.cli(s.decider.addr())?;
    let words = [decant.as_std().get_program()]
        .into_iter()
        .chain(decant.as_std().get_args());
    let decant: String = words.map(|word| format!("'{}' ", word.display())).collect();
    let line = format!("stty cols 80 rows 24; env TERM=xterm NO_COLOR= {variables} {decant}{args}");
    let mut script = command("script");
    script
        .args(["-qec", &line, "/dev/null"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = script.spawn().context("cannot run util-linux's `script`")?;
    let mut keyboard = child.stdin.take().context("no input")?;
    keyboard.write_all(typed.as_bytes()).await?;
    let output = timeout(patience(), child.wait_with_output()).await??;
    Ok(Output {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::new(),
    })
}

#[test]
fn force_needs_a_reason_and_a_yes_and_release_frees_the_slot() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"notice": "1h"}))
            .start()
            .await?;
        s.add([s.vm("gpu").not_migratable().boot(Boot::NEVER)])
            .await?;
        s.mark_host(0).await?;
        s.reaches("gpu", "Waiting/Notice").await?;

        shows(
            s.decant(&["force", "gpu", "--yes"]).await?,
            2,
            &["--reason"],
        )?;
        shows(
            s.decant(&["force", "gpu", "--reason", "fire"]).await?,
            2,
            &["--yes"],
        )?;
        shows(s.decant(&["release", "gpu"]).await?, 1, &[])?;
        let force = "force gpu --reason 'the rack is on fire'";
        shows(
            on_terminal(&s, "", force, "\n").await?,
            1,
            &["drains its node now", "nothing was changed"],
        )?;
        ensure!(
            s.evacuation("gpu")
                .await?
                .items("/status/orders")
                .is_empty()
        );

        shows(
            on_terminal(&s, "", force, "y\n").await?,
            0,
            &["Force is stored"],
        )?;
        s.reaches("gpu", "Restarting/AwaitingNode").await?;
        shows(
            s.decant(&["release", "gpu", "--reason", "it is broken"])
                .await?,
            0,
            &["Release is stored"],
        )?;
        s.reaches("gpu", "Restarted/Released").await?;
        let orders = [
            "by operator/tester: the rack is on fire",
            "by operator/tester: it is broken",
        ];
        shows(s.decant(&["explain", "gpu"]).await?, 0, &orders)?;

        let watch = format!("watch {} --until finished", s.hosts[0]);
        shows(
            on_terminal(&s, "", &watch, "").await?,
            0,
            &["\x1b[2K\x1b[32m", "is clear"],
        )?;
        shows(
            on_terminal(&s, "", "explain gpu", "").await?,
            0,
            &["\x1b[32mRestarted"],
        )?;
        let plain = on_terminal(&s, "NO_COLOR=1", "explain gpu", "")
            .await?
            .success()?;
        ensure!(
            !plain.contains('\x1b') && plain.lines().all(|line| line.chars().count() <= 80),
            "{plain}"
        );
        Ok(())
    })
}

#[test]
fn pause_holds_a_migration_until_resume_and_cancel_calls_it_off() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("web").migration(Migration::HANGS)]).await?;
        shows(
            s.decant(&["pause", "--reason", "upgrade"]).await?,
            0,
            &["Paused infra"],
        )?;
        shows(
            s.decant(&["agents"]).await?,
            0,
            &["paused by operator/tester: upgrade"],
        )?;
        s.mark_host(0).await?;
        s.reaches("web", "Queued/Paused").await?;

        shows(s.decant(&["resume", "infra"]).await?, 0, &["Resumed infra"])?;
        s.reaches("web", "Migrating").await?;
        shows(
            s.decant(&["cancel", "web"]).await?,
            0,
            &["Cancel is stored"],
        )?;
        s.reaches("web", "Cancelled/Operator").await.map(drop)
    })
}
