//! The commands that only look.

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Object, Scenario, eventually,
    harness::Program,
    kubevirt::{Migration, Vm},
    log_dir,
    process::Process,
    repository, run,
};
use serde_json::{Value, json};

use super::{json, shows};

fn background(s: &Scenario, name: &str, args: &[&str]) -> Result<Process> {
    let mut command = s.install.cli(s.decider.addr())?;
    command.args(args);
    Process::start(command, log_dir().join(format!("{name}.log")))
}

async fn prints(process: &Process, part: &str) -> Result<()> {
    eventually(&format!("it prints {part:?}"), async || {
        ensure!(process.log().contains(part), "{}", process.log());
        Ok(())
    })
    .await
}

#[test]
fn the_outcome_of_a_drain_is_what_its_plan_said() {
    run(async {
        let s = Scenario::setup().start().await?;
        let [stuck_1, stuck_2] = ["gpu-1", "gpu-2"].map(|name| s.vm(name).not_migratable());
        s.add([s.vm("web"), stuck_1, stuck_2]).await?;
        s.guest().add_pod("scratch", "gpu-1", json!({})).await?;
        let host = &s.hosts[0];

        let text = s.decant(&["plan", host]).await?;
        shows(
            text,
            0,
            &[
                "3 VMs:",
                "1 to migrate",
                "2 to restart",
                "At most",
                "scratch (no controller)",
            ],
        )?;
        let plan = json(s.decant(&["plan", host, "-o", "json"]).await?, 0)?;
        let guest_calls = s.guest().requests(&s.guest().namespace)?;
        ensure!(
            s.evacuations().await?.is_empty() && !guest_calls.iter().any(|call| call.is_write()),
            "a plan changed something"
        );

        let mut watch = background(&s, "watch", &["watch", host, "--until", "finished"])?;
        // One at a time and in the plan's order, as the order of marks is `kubectl drain`'s to choose.
        s.infra.kubectl(&["cordon", host]).await?.success()?;
        for vm in plan.items("/vms") {
            s.evict(vm.text("/vm/name")).await?;
            s.wait_count(vm.text("/vm/name"), 1).await?;
        }
        shows(
            s.decant(&["wait", host, "--for", "finished"]).await?,
            0,
            &["is clear"],
        )?;
        watch.succeeds().await?;

        let mut rounds = Vec::new();
        for vm in plan.items("/vms") {
            let name = vm.text("/vm/name");
            let outcome = json(s.decant(&["explain", name, "-o", "json"]).await?, 0)?;
            let (planned, ended) = (vm.text("/action"), outcome.text("/evacuation/phase"));
            match (planned, ended) {
                ("PLANNED_ACTION_MIGRATE", "PHASE_MIGRATED") => {
                    prints(&watch, &format!("{name}  Migrated")).await?
                }
                ("PLANNED_ACTION_RESTART", "PHASE_RESTARTED") => {
                    ensure!(
                        vm["node"] == outcome["evacuation"]["node"]
                            && vm["drain"]["lost"] == outcome["evacuation"]["drain"]["lost"],
                        "{vm}\n{outcome}"
                    );
                    rounds.push((vm["round"].as_u64(), name));
                }
                _ => anyhow::bail!("{name}: {planned} ended as {ended}"),
            }
        }
        let deleted = s.deleted();
        ensure!(
            rounds == [(Some(1), &*deleted[0]), (Some(2), &*deleted[1])],
            "{rounds:?} {deleted:?}"
        );

        let parts = [
            "3 evacuations",
            "Migrated",
            "Restarted",
            "2 nodes out of service",
            "1 pod evicted, 1 lost",
        ];
        shows(s.decant(&["timeline", host]).await?, 0, &parts)?;
        shows(
            s.decant(&["timeline", host, "--svg", "-"]).await?,
            0,
            &[&parts[..], &["<svg", "</svg>"]].concat(),
        )?;
        shows(
            s.decant(&["timeline", &s.hosts[1]]).await?,
            0,
            &["nothing to draw"],
        )?;
        Ok(())
    })
}

#[test]
fn what_a_plan_calls_blocked_does_block_and_every_view_says_why() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"onDrainTimeout": "Hold"}))
            .start()
            .await?;
        s.add([s.vm("db").not_migratable(), Vm::new("desktop")])
            .await?;
        s.guest().add_deployment("postgres", 1).await?;
        s.guest().add_pdb("postgres", 1).await?;
        let host = &s.hosts[0];
        let pdb = "is held by PodDisruptionBudget";
        shows(
            s.decant(&["plan", host]).await?,
            3,
            &[pdb, "postgres", "desktop", "would be blocked"],
        )?;
        shows(
            s.decant(&["status", host]).await?,
            0,
            &[
                "is not clear",
                "Not being evacuated",
                "Other VMs still there",
            ],
        )?;

        s.mark_host(0).await?;
        s.reaches("db", "Draining/PodsBlocked").await?;
        shows(s.decant(&["status"]).await?, 0, &["1 draining"])?;
        shows(
            s.decant(&["wait", host, "--timeout", "0"]).await?,
            3,
            &["Draining 0/1 pods", pdb],
        )?;
        let story = shows(
            s.decant(&["explain", "db"]).await?,
            0,
            &[
                "So far:",
                "NotMigratable",
                pdb,
                "Deadline:",
                "Next:",
                "You can:",
            ],
        )?;
        ensure!(!story.contains('\x1b'), "a pipe got escape codes");
        shows(
            s.decant(&["agents", "-o", "wide"]).await?,
            0,
            &["infra infra synced", "2 VMs", "1 node", "left"],
        )?;

        let yaml: Value =
            serde_saphyr::from_str(&s.decant(&["status", host, "-o", "yaml"]).await?.success()?)?;
        let json = json(s.decant(&["status", host, "-o", "json"]).await?, 0)?;
        ensure!(
            json["hosts"][0]["clear"] == false
                && json["hosts"][0]["otherVms"][0]["name"] == "desktop",
            "{json}"
        );
        ensure!(yaml["hosts"][0]["vms"] == json["hosts"][0]["vms"], "{yaml}");
        Ok(())
    })
}

#[test]
fn watch_and_wait_outlive_the_leader() {
    run(async {
        let mut s = Scenario::setup()
            .guests(0)
            .args(Program::Decider, &["--lease-duration=4s"])
            .start()
            .await?;
        s.add([s.vm("web").migration(Migration::HANGS)]).await?;
        let host = s.hosts[0].clone();
        let mut wait = background(&s, "wait", &["wait", &host, "--timeout", "1h"])?;
        let mut watch = background(&s, "watch", &["watch", &host, "--until", "finished"])?;
        s.mark_host(0).await?;
        prints(&watch, "Migrating").await?;
        eventually(
            "a short wait times out on a host that is not clear",
            async || {
                shows(
                    s.decant(&["wait", &host, "--timeout", "2s"]).await?,
                    3,
                    &["is not clear", "gave up"],
                )
            },
        )
        .await?;

        s.decider.kill().await?;
        prints(&watch, "trying again").await?;
        prints(&wait, "trying again").await?;
        s.change("web", |vm| vm.migration = Migration::QUICK);
        s.wait_empty(0).await?;
        s.decider.restart().await?;
        wait.succeeds().await?;
        watch.succeeds().await?;
        ensure!(
            watch.log().matches("web  Migrated").count() == 1,
            "{}",
            watch.log()
        );
        Ok(())
    })
}

#[test]
fn the_manuals_script_ends_though_a_vm_returns_to_the_uncordoned_host() {
    run(async {
        let s = Scenario::setup().start().await?;
        let pin = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": s.hosts[0]}}});
        s.add([s.vm("gpu").not_migratable().with_vmi(pin)]).await?;
        let page = std::fs::read_to_string(repository().join("docs/operate.md"))?;
        let page = page.replace("host-1", &s.hosts[0]);
        let script = page.lines().skip_while(|line| *line != "set -e");
        for line in script.take_while(|line| *line != "```") {
            let output = match &line.split(' ').collect::<Vec<_>>()[..] {
                ["decant", args @ ..] => s.decant(args).await?,
                ["kubectl", args @ ..] => s.infra.kubectl(args).await?,
                _ => continue,
            };
            output.success().context(line.to_owned())?;
        }
        ensure!(s.evacuation("gpu").await?.phase() == "Restarted");
        Ok(())
    })
}

#[test]
fn a_name_is_never_guessed() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("webserver")]).await?;
        s.mark_host(0).await?;
        s.reaches("webserver", "Migrated").await?;
        let host = &s.hosts[0];
        let commands = ["plan", "status", "watch", "wait", "timeline"];
        for command in commands {
            shows(
                s.decant(&[command, &host.replace("host", "hots")]).await?,
                4,
                &[host],
            )?;
        }
        for command in ["explain", "cancel", "release"] {
            shows(s.decant(&[command, "websrever"]).await?, 4, &["webserver"])?;
        }

        // A second actuator for the same cluster gives each host name a twin.
        let twin = s
            .install
            .infra_actuator("twin", &s.pool, s.decider.addr())
            .await?;
        let _twin = twin.start()?;
        eventually("the twin is known", async || {
            s.decant(&["status", &format!("twin/{host}")])
                .await?
                .success()
        })
        .await?;
        for command in commands {
            shows(
                s.decant(&[command, host]).await?,
                4,
                &[&format!("infra/{host}"), &format!("twin/{host}")],
            )?;
        }
        shows(s.decant(&["pause"]).await?, 4, &["infra", "twin"])?;
        shows(
            s.decant(&["wait", &format!("infra/{host}")]).await?,
            0,
            &["is clear"],
        )?;
        Ok(())
    })
}
