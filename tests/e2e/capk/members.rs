//! Members of a KubeadmControlPlane: its etcd must survive.

use decant_tests::{
    Object,
    kubevirt::{Boot, Vm},
    run,
};
use serde_json::json;

use super::*;
use crate::support::{NONE, let_boot};

/// A member whose address is on a network of its own, and may well outlast a restart.
fn member(name: &str) -> Vm {
    let spec = json!({
        "networks": [{"name": "default", "multus": {"networkName": "tenant", "default": true}}],
        "domain": {"devices": {"interfaces": [{"name": "default", "bridge": {}}]}},
    });
    Vm::new(name)
        .not_migratable()
        .with_vmi(json!({"spec": spec}))
}

/// A member on the pod network, where each start brings a new address.
fn on_pod_network(name: &str) -> Vm {
    let spec = json!({
        "networks": [{"name": "default", "pod": {}}],
        "domain": {"devices": {"interfaces": [{"name": "default", "bridge": {}}]}},
    });
    Vm::new(name)
        .not_migratable()
        .with_vmi(json!({"spec": spec}))
}

/// `first`, named `cp-1`, on the first host, and two more members on the second.
async fn three(s: &Scenario, first: Vm) -> Result<Capk<'_>> {
    let capk = fenced(s, Release::Main).await?;
    for vm in [first, member("cp-2").on(1), member("cp-3").on(1)] {
        capk.add_member(vm).await?;
    }
    s.synced().await.map(|()| capk)
}

async fn set_etcd(capk: &Capk<'_>, vm: &str, runs: bool) -> Result<()> {
    capk.set_etcd(vm, runs);
    capk.machine(vm, |it| it.is("EtcdPodHealthy") == runs)
        .await
        .map(drop)
}

#[test]
fn a_member_whose_etcd_dies_under_a_ready_node_stops_anothers_delete() {
    run(async {
        let s = scenario(json!({"maxUnavailable": "100%"})).await?;
        let capk = three(&s, member("cp-1")).await?;
        s.guest().block_drain("cp-1").await?;
        capk.beside(async {
            set_etcd(&capk, "cp-2", false).await?;
            s.mark_host(0).await?;
            s.rests_in("cp-1", "Waiting/Quorum").await?;
            set_etcd(&capk, "cp-2", true).await?;
            s.reaches("cp-1", "Draining/PodsBlocked").await?;

            set_etcd(&capk, "cp-3", false).await?;
            s.guest().unblock_drain("cp-1").await?;
            s.rests_in("cp-1", "Draining/Quorum").await?;
            assert_eq!(s.deleted(), NONE);
            set_etcd(&capk, "cp-3", true).await?;
            s.reaches("cp-1", "Restarted/Recovered").await.map(drop)
        })
        .await
    });
}

#[test]
fn a_restarted_member_is_back_only_with_its_etcd() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = three(&s, member("cp-1").boot(Boot::NEVER)).await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.reaches("cp-1", "Restarting/AwaitingNode").await?;
            set_etcd(&capk, "cp-1", false).await?;
            let_boot(&s, "cp-1");
            s.guest()
                .wait(kind::NODE, "", "cp-1", |node| node.is("Ready"))
                .await?;
            s.rests_in("cp-1", "Restarting").await?;
            set_etcd(&capk, "cp-1", true).await?;
            s.reaches("cp-1", "Restarted/Recovered").await.map(drop)
        })
        .await
    });
}

#[test]
fn a_member_whose_address_a_restart_would_change_is_replaced() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = three(&s, on_pod_network("cp-1")).await?;
        capk.set_etcd("cp-1-next", false);
        s.mark_host(0).await?;
        capk.beside(async {
            s.guest().wait_in_service("cp-1-next").await?;
            s.rests_in("cp-1", "Restarting").await?;
            capk.set_etcd("cp-1-next", true);
            is_replaced(&s, "cp-1").await
        })
        .await
    });
}

async fn the_last_member_waits(vm: Vm) -> Result<()> {
    let s = scenario(json!({})).await?;
    let capk = fenced(&s, Release::Main).await?;
    capk.add_member(vm).await?;
    s.synced().await?;
    s.mark_host(0).await?;
    let waiting = s.rests_in("cp-1", "Waiting/LastMember").await?;
    assert_eq!(waiting["status"]["alert"], true);
    assert_eq!(planned(&s).await?.action(), PlannedAction::Blocked);
    assert_eq!(s.guest().cordoned().await?, NONE);
    assert_eq!(s.deleted(), NONE);
    assert!(!capk.machine("cp-1", |_| true).await?.terminating());

    let force = ["force", "cp-1", "--reason=the host is failing", "--yes"];
    s.decant(&force).await?.success()?;
    capk.beside(s.wait_empty(0)).await
}

#[test]
fn the_last_member_is_not_wiped_unless_forced() {
    run(the_last_member_waits(ephemeral("cp-1")));
}

#[test]
fn the_last_member_does_not_lose_its_address_unless_forced() {
    run(the_last_member_waits(on_pod_network("cp-1")));
}
