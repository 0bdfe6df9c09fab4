//! An infra actuator that has nothing but a Role in the namespaces that it watches.

use anyhow::{Result, ensure};
use decant_tests::{Scenario, eventually, harness::INFRA, run, secs, stays};
use serde_json::json;

use crate::{
    disks::cloned_disk,
    support::{NONE, assert_drained_first},
};

pub async fn scenario() -> Result<Scenario> {
    let mut s = Scenario::setup().start().await?;
    s.infra_agent.terminate().await?;
    s.infra_agent = s
        .install
        .role_only_actuator(INFRA, &s.pool, s.infra_link.addr)
        .await?
        .start()?;
    s.infra_agent.ready().await?;
    s.synced().await.map(|()| s)
}

#[test]
fn a_role_is_enough_to_migrate_restart_and_start_vms() {
    run(async {
        let s = scenario().await?;
        // It may not read this image, which is no reason to keep the VM.
        let unreadable = cloned_disk(s.vm("fixed").not_migratable(), "kube-public", "golden");
        s.add([s.vm("mobile"), unreadable.run_strategy("Manual")])
            .await?;
        s.mark_host(0).await?;
        s.reaches("mobile", "Migrated/Migrated").await?;
        s.reaches("fixed", "Restarted/Recovered").await?;
        assert_drained_first(&s, "fixed");
        assert_eq!(s.guest().cordoned().await?, NONE);

        let requests = s.infra.requests(&format!("{}-agent", s.namespace))?;
        let outside: Vec<_> = requests
            .iter()
            .filter(|it| it.namespace != s.namespace)
            .collect();
        assert!(
            !outside.is_empty() && outside.iter().all(|it| it.code == 403),
            "{outside:?}"
        );
        Ok(())
    });
}

#[test]
fn what_a_role_costs_is_said_once_and_shown_on_request() {
    run(async {
        let s = scenario().await?;
        let method = "decant.v1.InfraActuatorService/GetInfraState";
        let state = s
            .install
            .ask(s.infra_agent.addr(), method, json!({}))
            .await?;
        assert!(
            state["hosts"].is_null() && state["partial"].is_null(),
            "{state}"
        );
        let cluster = &state["cluster"];
        assert_eq!(cluster["migrationsPerCluster"], 5);

        let said_once = async || {
            for cost in [
                "cordons are not seen",
                "limits come from the flags",
                "a local volume pins",
            ] {
                ensure!(s.infra_agent.log().matches(cost).count() == 1, "{cost}");
            }
            Ok(())
        };
        eventually("each cost is logged", said_once).await?;
        assert!(
            cluster["limitations"]
                .to_string()
                .contains("cordons are not seen"),
            "{cluster:?}"
        );
        // The watches try again twice in this time.
        stays("no cost is logged again", secs(2), said_once).await
    });
}
