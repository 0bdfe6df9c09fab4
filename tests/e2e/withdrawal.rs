//! Migrations that KubeVirt cannot abort cleanly when Decant withdraws them.

use anyhow::Result;
use decant_tests::{Object, Scenario, kubevirt::Migration, run, secs};
use serde_json::json;

use crate::support::assert_drained_first;

async fn scenario() -> Result<Scenario> {
    let timeouts = json!({"submission": "6s", "migration": "6s"});
    let policy = json!({"timeouts": timeouts, "maxUnavailable": "100%", "migrationAttempts": 1});
    Scenario::setup().policy(policy).start().await
}

#[test]
fn a_migration_whose_target_never_gets_ready_falls_back_and_leaves_nothing_behind() {
    run(async {
        let s = scenario().await?;
        let no_pod = Migration {
            target_never_runs: true,
            ..Migration::QUICK
        };
        let no_listener = Migration {
            stuck_preparing: true,
            ..Migration::QUICK
        };
        s.add([
            s.vm("a").migration(no_pod),
            s.vm("b").migration(no_listener),
        ])
        .await?;
        let mut drain = s.drain(0)?;
        for vm in ["a", "b"] {
            s.reaches(vm, "Restarted/Recovered").await?;
            assert_drained_first(&s, vm);
        }
        drain.succeeds().await?;
        s.wait_no_migration().await
    });
}

#[test]
fn a_migration_that_ignores_its_abort_does_not_outlive_the_restart() {
    run(async {
        let s = scenario().await?;
        let deaf = Migration {
            ignores_abort: true,
            ..Migration::HANGS
        };
        s.add([s.vm("a").migration(deaf)]).await?;
        s.change("a", |vm| vm.shutdown = None);
        let mut drain = s.drain(0)?;
        s.wait_vmi("a", Object::terminating).await?;
        s.change("a", |vm| vm.shutdown = Some(secs(0)));
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        drain.succeeds().await?;
        s.wait_no_migration().await
    });
}
