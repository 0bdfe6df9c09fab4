//! The stand-ins behave as KubeVirt and the kubelet do, with no Decant running.

use anyhow::{Result, ensure};
use decant_tests::{
    Guest, Object,
    cluster::{ADMIN, kubelet},
    eventually, kind,
    kubevirt::{Infra, Migration, Pool, Vm},
    run, secs, stays,
};
use serde_json::{Value, json};

async fn pool(vms: impl IntoIterator<Item = Vm>) -> Result<Pool> {
    let pool = Pool::new(&Infra::shared().await?, 2).await?;
    pool.add_vms(vms).await?;
    Ok(pool)
}

async fn reaches(pool: &Pool, vmim: &Value, phase: &str) -> Result<Value> {
    pool.infra
        .wait(kind::VMIM, &pool.namespace, vmim.name(), |m| {
            m.phase() == phase
        })
        .await
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, code: u16, words: &str) {
    let error = result.unwrap_err();
    let status = decant_tests::cluster::refusal(&error).unwrap();
    assert!(
        status.code == code && status.message.contains(words),
        "{status:?}"
    );
}

#[test]
fn a_drain_marks_a_vmi_and_ends_once_it_has_migrated() {
    run(async {
        let pool = pool([Vm::new("a")]).await?;
        let mut drain = pool.drain(0)?;
        let vmi = pool
            .wait_vmi("a", |vmi| vmi.is("EvictionRequested"))
            .await?;
        assert_eq!(vmi.text("/status/evacuationNodeName"), pool.hosts[0]);
        assert!(pool.evict("a").await?.contains("Evacuation in progress"));

        reaches(&pool, &pool.migrate("a").await?, "Succeeded").await?;
        let vmi = pool.vmi("a").await?;
        assert_eq!(vmi.text("/status/nodeName"), pool.hosts[1]);
        assert_eq!(vmi.text("/status/evacuationNodeName"), "");
        drain.succeeds().await
    });
}

#[test]
fn migrations_are_refused_queued_and_aborted_as_in_kubevirt() {
    run(async {
        let hanging = ["a", "b", "c"].map(|name| Vm::new(name).migration(Migration::HANGS));
        let pool = pool(
            hanging
                .into_iter()
                .chain([Vm::new("fixed").not_migratable()]),
        )
        .await?;
        assert_refused(
            pool.migrate("fixed").await,
            400,
            "Cannot migrate VMI, Reason: ",
        );
        assert_refused(pool.migrate("absent").await, 400, "does not exist");
        let a = reaches(&pool, &pool.migrate("a").await?, "Running").await?;
        assert_refused(pool.migrate("a").await, 400, "in-flight migration detected");
        reaches(&pool, &pool.migrate("b").await?, "Running").await?;

        let c = reaches(&pool, &pool.migrate("c").await?, "Pending").await?;
        stays("the third waits for a slot", secs(1), async || {
            let c = pool
                .infra
                .get(kind::VMIM, &pool.namespace, c.name())
                .await?;
            ensure!(c.phase() == "Pending");
            Ok(())
        })
        .await?;
        pool.infra
            .delete(kind::VMIM, &pool.namespace, a.name())
            .await?;
        pool.infra
            .wait_gone(kind::VMIM, &pool.namespace, a.name())
            .await?;
        let state = &pool.vmi("a").await?["status"]["migrationState"];
        assert!(
            state["abortRequested"] == true && state["failed"] == true,
            "{state}"
        );
        reaches(&pool, &c, "Running").await?;
        pool.change("c", |vm| vm.migration = Migration::FAILS);
        reaches(&pool, &c, "Failed").await.map(drop)
    });
}

#[test]
fn a_deleted_vmi_comes_back_by_its_run_strategy_and_its_node_boots_again() {
    run(async {
        let guest = Guest::lease().await?;
        let manual = Vm::new("manual").run_strategy("Manual");
        let pool = pool([Vm::new("always").of(&guest), manual]).await?;
        let boot = |node: &Value| node.text("/status/nodeInfo/bootID").to_owned();
        let first_boot = boot(&guest.get(kind::NODE, "", "always").await?);
        guest.add_pod("left", "always", json!({})).await?;
        assert_refused(
            pool.subresource(kind::VM, "manual", "start", json!({}))
                .await,
            409,
            "already running",
        );

        for name in ["always", "manual"] {
            pool.infra.delete(kind::VMI, &pool.namespace, name).await?;
        }
        let node = guest
            .wait(kind::NODE, "", "always", |n| {
                n.is("Ready") && boot(n) != first_boot
            })
            .await?;
        let vmi = pool.vmi("always").await?;
        assert_eq!(
            node["status"]["addresses"][0]["address"],
            vmi["status"]["interfaces"][0]["ipAddress"]
        );
        let deletions = pool.journal().deletions;
        let deletion = deletions
            .iter()
            .find(|deletion| deletion.vm == "always")
            .unwrap();
        assert_eq!(
            (&*deletion.by, &deletion.pods),
            (ADMIN, &vec!["left".to_owned()])
        );

        pool.infra
            .wait_gone(kind::VMI, &pool.namespace, "manual")
            .await?;
        assert_refused(
            pool.subresource(kind::VM, "manual", "restart", json!({}))
                .await,
            409,
            "not running",
        );
        pool.subresource(kind::VM, "manual", "start", json!({}))
            .await?;
        let started = pool
            .wait_vmi("manual", |vmi| vmi.phase() == "Running")
            .await?;
        pool.subresource(kind::VM, "manual", "restart", json!({}))
            .await?;
        pool.wait_vmi("manual", |vmi| {
            vmi.phase() == "Running" && vmi.uid() != started.uid()
        })
        .await
        .map(drop)
    });
}

#[test]
fn only_evacuate_cancel_with_the_right_host_clears_a_mark() {
    run(async {
        let pool = pool([Vm::new("a")]).await?;
        pool.evict("a").await?;
        let outsider = pool
            .infra
            .audited_kubeconfig(&pool.namespace, "outsider")
            .await?;
        let patch = r#"{"status": {"evacuationNodeName": null}}"#;
        let args = [
            "--kubeconfig",
            outsider.to_str().unwrap(),
            "-n",
            &pool.namespace,
            "patch",
            "vmi",
            "a",
            "--type=merge",
            "-p",
            patch,
        ];
        eventually("the patch is accepted", async || {
            pool.infra.kubectl(&args).await?.success()
        })
        .await?;
        assert_refused(
            pool.subresource(kind::VMI, "a", "evacuate/cancel", json!({}))
                .await,
            500,
            "rejected",
        );

        let body = json!({"evacuationNodeName": pool.hosts[0]});
        pool.subresource(kind::VMI, "a", "evacuate/cancel", body)
            .await?;
        assert_eq!(pool.vmi("a").await?.text("/status/evacuationNodeName"), "");
        assert!(
            pool.infra
                .requests(&pool.namespace)?
                .iter()
                .any(|r| r.verb == "patch" && r.name == "a")
        );
        Ok(())
    });
}

#[test]
fn a_guest_runs_workloads_under_real_controllers() {
    run(async {
        let guest = Guest::lease().await?;
        assert_eq!(guest.list(kind::NODE, "").await?, [] as [Value; 0]);
        for node in ["a", "b"] {
            guest.add_node(node).await?;
        }
        guest.add_deployment("web", 2).await?;
        guest.add_pdb("web", 1).await?;
        guest
            .add_pod(
                "stuck",
                "a",
                json!({"metadata": {"annotations": {kubelet::EXIT: "never"}}}),
            )
            .await?;
        guest
            .kubectl(&["drain", "a", "--pod-selector=app=web"])
            .await?
            .success()?;
        guest.delete(kind::POD, &guest.namespace, "stuck").await?;
        eventually("both replicas are on the other node", async || {
            ensure!(
                guest
                    .pods_on("b")
                    .await?
                    .iter()
                    .filter(|pod| pod.is("Ready"))
                    .count()
                    == 2
            );
            Ok(())
        })
        .await?;
        assert!(
            guest
                .get(kind::POD, &guest.namespace, "stuck")
                .await?
                .terminating()
        );
        Ok(())
    });
}
