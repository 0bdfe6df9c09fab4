//! Calling an evacuation off, by uncordoning the host or by an operator's order.

use anyhow::Result;
use decant_proto::v1::{CancelRequest, PauseRequest, ResumeRequest};
use decant_tests::{
    Object, Scenario,
    kubevirt::{Migration, Settings},
    run,
};
use serde_json::json;

use crate::support::*;

/// A VM in each phase before the delete. The first two hold the host's migration slots.
const PHASES: [(&str, &str); 5] = [
    ("migrating", "Migrating"),
    ("submitted", "Submitted"),
    ("queued", "Queued"),
    ("draining", "Draining/PodsBlocked"),
    ("waiting", "Waiting/Budget"),
];

/// Also has the VM `restarting`, whose VMI is deleted.
async fn one_in_each_phase() -> Result<Scenario> {
    let s = Scenario::setup()
        .policy(json!({"maxUnavailable": 2}))
        .start()
        .await?;
    s.add([
        s.vm("migrating").migration(Migration::HANGS),
        s.vm("submitted").migration(Migration::NEVER_STARTS),
        s.vm("queued").migration(Migration::NEVER_STARTS),
        s.vm("draining").not_migratable(),
        s.vm("waiting").not_migratable(),
        slow_to_return(&s, "restarting"),
    ])
    .await?;
    s.guest().block_drain("draining").await?;
    s.infra.set_cordon(&s.hosts[0], true).await?;
    for (vm, state) in [("restarting", "Restarting/AwaitingNode")]
        .into_iter()
        .chain(PHASES)
    {
        s.evict(vm).await?;
        s.reaches(vm, state).await?;
    }
    Ok(s)
}

async fn all_undone(s: &Scenario, state: &str) -> Result<()> {
    for (vm, _) in PHASES {
        s.reaches(vm, state).await?;
        let vmi = s.wait_unmarked(vm).await?;
        assert_eq!(vmi.text("/status/nodeName"), s.hosts[0]);
        s.guest().wait_in_service(vm).await?;
    }
    s.wait_no_migration().await?;
    assert_eq!(s.guest().cordoned().await?, ["restarting"]);
    let_boot(s, "restarting");
    s.reaches("restarting", "Restarted/Recovered").await?;
    assert_eq!(s.deleted(), ["restarting"]);
    assert_eq!(s.evacuations().await?.len(), PHASES.len() + 1);
    Ok(())
}

#[test]
fn uncordoning_the_host_cancels_in_each_phase_before_the_delete() {
    run(async {
        let s = one_in_each_phase().await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        all_undone(&s, "Cancelled/HostUncordoned").await
    });
}

#[test]
fn an_operator_cancels_in_each_phase_before_the_delete_and_is_named() {
    run(async {
        let s = one_in_each_phase().await?;
        let mut api = s.api().await?;
        let order = |vm: &str| CancelRequest {
            target: vm.into(),
            reason: "wrong host".into(),
        };
        // Those that wait go first, or they would take the slots that the others free.
        for (vm, _) in PHASES.into_iter().rev() {
            let order = &api
                .cancel(order(vm))
                .await?
                .into_inner()
                .evacuation
                .unwrap()
                .orders[0];
            assert_eq!(
                (&*order.by, &*order.reason),
                ("operator/tester", "wrong host")
            );
        }
        let refusal = api.cancel(order("restarting")).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::FailedPrecondition, "{refusal}");
        all_undone(&s, "Cancelled/Operator").await
    });
}

#[test]
fn where_kubevirt_keeps_the_mark_nothing_starts_until_the_host_is_cordoned_again() {
    run(async {
        let mut s = Scenario::setup().guests(0).start().await?;
        s.configure(Settings {
            evacuate_cancel: false,
            ..Settings::default()
        });
        s.add([s.vm("a").migration(Migration::HANGS)]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrating").await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.reaches("a", "Cancelled/HostUncordoned").await?;
        s.wait_no_migration().await?;
        let_migrate(&s, "a");
        s.decider.terminate().await?;
        s.decider.restart().await?;
        s.synced().await?;
        s.rests_in("a", "Cancelled").await?;
        assert_eq!(
            s.vmi("a").await?.text("/status/evacuationNodeName"),
            s.hosts[0]
        );

        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.wait_count("a", 2).await?;
        assert_eq!(
            s.reaches("a", "Migrated").await?.text("/spec/host"),
            s.hosts[0]
        );
        Ok(())
    });
}

#[test]
fn a_pause_is_stored_and_holds_everything_until_it_is_lifted() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        s.api()
            .await?
            .pause(PauseRequest {
                reason: "upgrade".into(),
                ..<_>::default()
            })
            .await?;
        s.decider.terminate().await?;
        s.decider.restart().await?;
        s.synced().await?;
        s.mark_host(0).await?;
        s.reaches("a", "Queued/Paused").await?;
        s.rests_in("b", "Waiting/Paused").await?;
        assert!(s.journal().migrations.is_empty());

        s.api()
            .await?
            .resume(ResumeRequest {
                reason: "done".into(),
                ..<_>::default()
            })
            .await?;
        s.reaches("a", "Migrated").await?;
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}
