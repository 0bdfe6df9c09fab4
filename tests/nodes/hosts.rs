//! Decant runs on the hosts that it empties, and on hosts that fail.

use anyhow::{Result, ensure};
use decant_tests::{Object, eventually, kind, kubevirt::Vm, run};
use serde_json::Value;
use tokio::time::Instant;

use crate::world::{HOSTS, NAMESPACE, World, script};

#[test]
fn the_manuals_script_empties_the_leaders_own_host_and_a_rollout_parts_the_replicas_again() {
    run(async {
        let w = World::get().await?;
        w.wait_spread().await?;
        let (old, host) = (w.leader().await?, w.leaders_host().await?);
        w.pool
            .add_vm(Vm::new("beside").labelled("absent").on(host))
            .await?;
        let mut watch = w.start_script("watch", "exec decant watch")?;

        let lines = script("docs/operate.md", "A script for one host")?;
        // The guest has no agent, for which `plan` would stop the script.
        let lines = lines.replace("decant plan host-1", "decant status host-1");
        let mut drain = w.start_script("drain", &lines.replace("host-1", HOSTS[host]))?;
        drain.succeeds().await?;
        assert_ne!(w.leader().await?.uid(), old.uid());
        w.reaches("beside", "Migrated").await?;
        eventually("the watch has outlived its port-forward", async || {
            let log = watch.log();
            ensure!(
                log.lines()
                    .any(|it| it.contains("beside") && it.contains("Migrated")),
                "{log}"
            );
            Ok(())
        })
        .await?;
        watch.ensure_running()?;
        w.remove_vm("beside").await?;

        let pods = w.pods().await?;
        assert!(
            pods.iter()
                .all(|pod| pod.text("/spec/nodeName") != HOSTS[host])
        );
        w.run(&format!(
            "kubectl -n {NAMESPACE} rollout restart deployment"
        ))
        .await?;
        w.wait_spread().await
    })
}

/// The pod of the infra actuator that acts.
async fn acting(w: &World) -> Result<Value> {
    let answer: Value = serde_json::from_str(&w.run("decant agents -o json").await?)?;
    let mut agents = answer.items("/agents").iter();
    let acts = agents.find(|it| it["name"] == "infra" && it["state"] == "AGENT_STATE_SYNCED");
    let name = acts.map_or("", |agent| agent.text("/replica"));
    ensure!(!name.is_empty(), "{answer}");
    w.cluster().get(kind::POD, NAMESPACE, name).await
}

#[test]
fn the_other_host_takes_over_when_the_leaders_falls_silent() {
    run(async {
        let w = World::get().await?;
        w.wait_spread().await?;
        let lost = w.leaders_host().await?;
        w.hosts[lost].set_connected(false)?;
        let since = Instant::now();
        let other = HOSTS[1 - lost];
        let taken_over = async {
            eventually("the other host's replicas lead and act", async || {
                ensure!(w.leader().await?.text("/spec/nodeName") == other);
                ensure!(acting(&w).await?.text("/spec/nodeName") == other);
                Ok(())
            })
            .await?;
            println!("Taken over after {:.1?}", since.elapsed());
            w.run(&format!("decant status {other}")).await
        }
        .await;
        w.hosts[lost].set_connected(true)?;
        taken_over?;
        w.wait_spread().await
    })
}
