//! What a VM's owner and KubeVirt's administrator set or do, beside an evacuation.

use anyhow::ensure;
use decant_tests::{
    Object, Scenario, eventually, kind,
    kubevirt::{Infra, Pool, Vm},
    run, secs, stays,
};
use serde_json::json;

use crate::support::{NONE, assert_drained_first};

const STRATEGIES: [(&str, &str); 3] = [("a", "Always"), ("b", "Manual"), ("c", "RerunOnFailure")];

async fn one_of_each_strategy() -> anyhow::Result<Scenario> {
    let policy = json!({"maxUnavailable": "100%"});
    let s = Scenario::setup().policy(policy).start().await?;
    let vms = STRATEGIES.map(|(vm, strategy)| s.vm(vm).not_migratable().run_strategy(strategy));
    s.add(vms).await.map(|_| s)
}

#[test]
fn a_guest_that_has_to_be_killed_comes_back_once_under_every_run_strategy() {
    run(async {
        let s = one_of_each_strategy().await?;
        for (vm, _) in STRATEGIES {
            s.change(vm, |vm| vm.is_killed = true);
        }
        s.mark_host(0).await?;
        for (vm, _) in STRATEGIES {
            s.reaches(vm, "Restarted/Recovered").await?;
            assert_drained_first(&s, vm);
            let requests =
                |vm: &serde_json::Value| vm.items("/status/stateChangeRequests").is_empty();
            s.infra.wait(kind::VM, &s.namespace, vm, requests).await?;
        }
        Ok(())
    });
}

#[test]
fn a_vm_that_its_owner_stops_while_decant_shuts_it_down_stays_stopped() {
    run(async {
        let s = one_of_each_strategy().await?;
        for (vm, _) in STRATEGIES {
            s.change(vm, |vm| vm.shutdown = None);
        }
        s.mark_host(0).await?;
        for (vm, _) in STRATEGIES {
            s.wait_vmi(vm, Object::terminating).await?;
            s.subresource(kind::VM, vm, "stop", json!({})).await?;
        }
        // A guest takes longer to shut down than the actuator takes to hear of the request.
        tokio::time::sleep(secs(3)).await;
        for (vm, _) in STRATEGIES {
            s.change(vm, |vm| vm.shutdown = Some(secs(0)));
            s.infra.wait_gone(kind::VMI, &s.namespace, vm).await?;
        }
        stays("they are stopped", secs(5), async || {
            let vmis = s.infra.list(kind::VMI, &s.namespace).await?;
            ensure!(
                vmis.is_empty(),
                "{:?}",
                vmis.iter().map(Object::name).collect::<Vec<_>>()
            );
            Ok(())
        })
        .await
    });
}

#[test]
fn a_vm_that_its_owner_restarts_during_the_drain_is_not_deleted_again_and_its_node_serves() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable().run_strategy("Manual")])
            .await?;
        s.guest().block_drain("a").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining/PodsBlocked").await?;
        s.subresource(kind::VM, "a", "restart", json!({})).await?;
        s.wait_for("a", |it| it.time("/status/finishedAt").is_ok())
            .await?;
        s.guest().wait_in_service("a").await?;
        assert_eq!(s.vmi("a").await?.text("/status/nodeName"), s.hosts[1]);
        let deletions = s.journal().deletions;
        assert!(
            matches!(&deletions[..], [only] if !only.by.contains("infra")),
            "{deletions:?}"
        );
        Ok(())
    });
}

#[test]
fn the_clusters_eviction_strategy_counts_for_the_vms_that_started_under_it() {
    run(async {
        let pool = Pool::new(&Infra::start().await?, 2).await?;
        let (infra, cr) = (
            pool.infra.clone(),
            json!({"metadata": {"name": "kubevirt"}, "spec": {}}),
        );
        infra.ensure(kind::KUBEVIRT, "kubevirt", cr).await?;
        let s = Scenario::setup().with_pool(pool).start().await?;
        let unset = |vm: Vm| vm.with_vmi(json!({"spec": {"evictionStrategy": null}}));
        s.add([unset(s.vm("before").on(1))]).await?;
        let external = json!({"spec": {"configuration": {"evictionStrategy": "External"}}});
        infra
            .patch(kind::KUBEVIRT, "kubevirt", "kubevirt", external)
            .await?;
        // virt-api hears of it through a watch.
        let mut tries = 0;
        let after = eventually("a new VMI has the cluster's strategy", async || {
            tries += 1;
            let vmi = s
                .add([unset(s.vm(&format!("after-{tries}")))])
                .await?
                .remove(0);
            ensure!(vmi.text("/spec/evictionStrategy") == "External");
            Ok(vmi)
        })
        .await?;
        s.evict(after.name()).await?;
        s.reaches(after.name(), "Migrated").await?;
        assert_ne!(
            s.vmi("before").await?.text("/spec/evictionStrategy"),
            "External"
        );
        assert_eq!(s.deleted(), NONE);
        Ok(())
    });
}
