//! An evacuation whose guest node is real, and really reboots.
//!
//! The test plays the hypervisor: it switches the node off when its VMI is deleted, and on when the
//! next one runs.

use std::fs;

use anyhow::{Result, ensure};
use decant_tests::{
    Cluster, Guest, Object, eventually, kind,
    kubevirt::Vm,
    nodes::{Family, Node},
    run, secs, stays,
};
use futures::StreamExt;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use crate::world::{HOSTS, TENANT, World};

/// How long the pod `slow` takes to finish its work, and the grace period of the pod `deaf`.
const SLOW: u64 = 4;
const DEAF: u64 = 7;

/// Runs a Deployment of one pod on the one schedulable node.
async fn add_app(guest: &Guest, name: &str, grace: u64, on_term: &str) -> Result<()> {
    let idle = format!("trap '{on_term}' TERM; while :; do sleep 1000 & wait; done");
    let mut pod = decant_tests::guest::pod_template(name);
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", idle]);
    pod["spec"]["terminationGracePeriodSeconds"] = grace.into();
    guest.add_deployment_with(name, 1, pod).await
}

/// The exit code of each pod that ends, by its app, from now on.
fn exit_codes(guest: &Guest) -> tokio::sync::watch::Receiver<Value> {
    let (codes, seen) = tokio::sync::watch::channel(json!({}));
    let mut events = guest.watch(kind::POD, &guest.namespace);
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            if let Event::Apply(pod) | Event::Delete(pod) = event
                && let Some(code) =
                    pod.pointer("/status/containerStatuses/0/state/terminated/exitCode")
            {
                codes.send_modify(|all| all[pod.text("/metadata/labels/app")] = code.clone());
            }
        }
    });
    seen
}

#[test]
fn a_node_is_drained_within_real_grace_periods_and_uncordoned_after_its_reboot() {
    run(async {
        let w = World::get().await?;
        let guest = Guest::own(Cluster::start_for_kubelets("guest").await?).await?;
        let mut worker = Node::new(&guest, "worker", 3, Family::Ipv4)?;
        let mut spare = Node::new(&guest, "spare", 4, Family::Ipv4)?;
        let (first_boot, _) = tokio::try_join!(worker.boot(), spare.boot())?;
        guest.set_cordon("spare", true).await?;
        let finish = format!("sleep {SLOW}; exit 0");
        tokio::try_join!(
            add_app(&guest, "slow", 60, &finish),
            add_app(&guest, "deaf", DEAF, ""),
        )?;
        guest.set_cordon("spare", false).await?;
        let codes = exit_codes(&guest);

        let secret = json!({
            "metadata": {"name": "shop-kubeconfig", "labels": {"cluster.x-k8s.io/cluster-name": "shop"}},
            "type": "cluster.x-k8s.io/secret",
            "stringData": {"value": fs::read_to_string(guest.kubeconfig())?},
        });
        w.cluster().create(kind::SECRET, TENANT, secret).await?;
        let mut vm = Vm::new("worker").labelled("shop").not_migratable();
        vm.shutdown = None;
        let old = w.pool.add_vm(vm).await?;
        w.pool
            .add_vm(Vm::new("spare").labelled("shop").on(1))
            .await?;
        eventually("the plan is a restart", async || {
            let plan = w.run(&format!("decant plan {}", HOSTS[0])).await?;
            ensure!(plan.contains("restart"), "{plan}");
            Ok(())
        })
        .await?;

        // Not `kubectl drain`, which would move Decant too.
        w.cluster().set_cordon(HOSTS[0], true).await?;
        w.pool.evict("worker").await?;
        w.pool.wait_vmi("worker", Object::terminating).await?;
        assert!(guest.is_cordoned("worker").await?);
        let left = guest.pods_on("worker").await?;
        assert!(left.iter().all(Object::finished), "{}", json!(left));
        worker.pull_plug().await?;
        eventually(
            "one pod had time to finish, and the kubelet killed the other",
            async || {
                ensure!(
                    *codes.borrow() == json!({"slow": 0, "deaf": 137}),
                    "{}",
                    *codes.borrow()
                );
                Ok(())
            },
        )
        .await?;
        w.pool.change("worker", |vm| vm.shutdown = Some(secs(0)));

        let is_next = |vmi: &Value| vmi.uid() != old.uid() && vmi.phase() == "Running";
        let new = w.pool.wait_vmi("worker", is_next).await?;
        assert_eq!(new.text("/status/nodeName"), HOSTS[1]);
        // The Node still says Ready, from the old boot.
        stays("a node that is off stays cordoned", secs(3), async || {
            let node = guest.get(kind::NODE, "", "worker").await?;
            ensure!(node["spec"]["unschedulable"] == true, "{node}");
            Ok(())
        })
        .await?;
        let second_boot = worker.boot().await?;
        assert_ne!(
            second_boot["status"]["nodeInfo"]["bootID"],
            first_boot["status"]["nodeInfo"]["bootID"]
        );
        w.reaches("worker", "Restarted/Recovered").await?;
        guest.wait_in_service("worker").await?;
        guest.add_pod("after", "worker", json!({})).await?;
        guest
            .wait(kind::POD, &guest.namespace, "after", |pod| pod.is("Ready"))
            .await?;

        w.cluster().set_cordon(HOSTS[0], false).await?;
        tokio::try_join!(w.remove_vm("worker"), w.remove_vm("spare"))?;
        w.cluster()
            .delete(kind::SECRET, TENANT, "shop-kubeconfig")
            .await
    })
}
