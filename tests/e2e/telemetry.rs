//! What a maintenance leaves in metrics, traces and records.

use anyhow::{Context, Result, ensure};
use decant_tests::{Cluster, Scenario, eventually, harness::Collector, run};
use serde_json::{Value, json};

use crate::support::*;

const MAINTENANCES: &str = "/apis/decant.dev/v1alpha1/hostmaintenances";

async fn start(s: &Scenario, name: &str, spec: Value) -> Result<()> {
    let object = json!({"apiVersion": "decant.dev/v1alpha1", "kind": "HostMaintenance", "metadata": {"name": name}, "spec": spec});
    s.install
        .management
        .call("POST", MAINTENANCES, &object)
        .await
        .map(drop)
}

async fn hosts_in(s: &Scenario, phase: &str, count: usize) -> Result<()> {
    exports(
        s,
        &format!(r#"decant_maintenance_hosts{{infra="infra",phase="{phase}"}} {count}"#),
    )
    .await
}

#[test]
fn a_maintenance_is_counted_traced_and_named_in_its_evacuations() {
    run(async {
        let collector = Collector::start().await?;
        // Every decider acts on every HostMaintenance of its cluster.
        let management = Cluster::start("management").await?;
        let setup = Scenario::setup()
            .with_management(&management)
            .policy(json!({"notice": "1h"}));
        let s = setup.tracing_to(collector.addr).start().await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        let blocked = async |count: u8| {
            exports(
                &s,
                &format!(r#"decant_maintenances_blocked{{infra="infra"}} {count}"#),
            )
            .await
        };
        blocked(0).await?;
        start(
            &s,
            "typo",
            json!({"reason": "kernel", "hosts": ["nowhere"]}),
        )
        .await?;
        blocked(1).await?;
        management
            .call("DELETE", &format!("{MAINTENANCES}/typo"), &Value::Null)
            .await?;
        blocked(0).await?;

        start(
            &s,
            "psu",
            json!({"reason": "power supply", "hosts": [s.hosts[0]], "within": "1h"}),
        )
        .await?;
        hosts_in(&s, "Empty", 1).await?;
        s.reaches("b", "Restarted/Recovered").await?;
        s.reboot(0).await?;
        hosts_in(&s, "Empty", 0).await?;
        let emergency = "Emergency: went past Notice";
        comes_to_show(&s, &["explain", "b"], &["Maintenance: psu", emergency]).await?;
        comes_to_show(
            &s,
            &["report", "--guest", &s.guest().name],
            &["maintenance psu", emergency],
        )
        .await?;

        eventually("the traces have arrived", async || {
            let spans = collector.spans();
            let named = |name: &'static str| spans.iter().filter(move |span| span.name == name);
            let root = |name: &str, outcome: &str| {
                let mut roots =
                    named("maintenance").filter(|it| it.attributes["decant.maintenance"] == name);
                roots
                    .find(|it| it.attributes["decant.outcome"] == outcome)
                    .with_context(|| format!("{name}: {spans:#?}"))
            };
            root("typo", "Cancelled")?;
            let (root, host) = (
                root("psu", "Complete")?,
                named("host").next().context("no host")?,
            );
            ensure!(
                (&host.trace, &host.parent, &*host.error) == (&root.trace, &root.id, ""),
                "{host:?}"
            );
            ensure!(
                host.links.len() == 2 && named("evacuation").count() == 2,
                "{spans:#?}"
            );
            for evacuation in named("evacuation") {
                ensure!(
                    host.links.contains(&evacuation.id) && evacuation.links == [host.id.clone()],
                    "{evacuation:?} {host:?}"
                );
            }
            Ok(())
        })
        .await
    });
}
