use decant_proto::v1::DiagnoseRequest;
use decant_tests::{
    Guest, Object,
    capk::{DEADLINE, annotation, install_fence},
    eventually, kind,
    kubevirt::Vm,
    run,
};
use serde_json::json;

use super::*;
use crate::support::{NONE, assert_drained_first};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(words.iter().all(|words| error.contains(words)), "{error}");
}

#[test]
fn the_fence_refuses_each_write_of_capks_eviction_and_nothing_else() {
    run(async {
        let (pool, guest) = (
            Pool::new(&fenced_infra().await?, 2).await?,
            Guest::lease().await?,
        );
        // HyperShift runs one CAPK for each cluster, in that cluster's namespace.
        let mut capk = Capk::with_account(&pool, &guest, Release::Main, "capi-provider").await?;
        let (api, namespace) = (capk.account.clone(), &pool.namespace);
        capk.add(Vm::new("fixed").not_migratable()).await?;
        capk.add(Vm::new("mobile")).await?;
        capk.annotate("mobile", DEADLINE, "from before the fence".into())
            .await?;
        capk.fence_off().await?;

        capk.annotate("mobile", "another", "annotation".into())
            .await?;
        assert_refused(
            capk.annotate("mobile", DEADLINE, "later".into()).await,
            &["start an eviction"],
        );
        capk.reconcile("mobile").await?;
        let machine = capk
            .kubevirt_machine("mobile", |machine| machine["status"]["ready"] == true)
            .await?;
        assert_eq!(annotation(&machine, DEADLINE), None);
        let failure = json!({"status": {"failureMessage": "the VMI has failed"}});
        api.patch(kind::KUBEVIRT_MACHINE, namespace, "mobile/status", failure)
            .await?;

        pool.mark_host(0).await?;
        assert_refused(
            capk.reconcile("fixed").await,
            &["start an eviction", "no failure of the machine"],
        );
        assert_refused(
            api.delete(kind::VMI, namespace, "fixed").await,
            &["delete a VMI"],
        );
        capk.release = Release::Backport;
        assert_refused(capk.reconcile("mobile").await, &["may not migrate"]);
        assert_refused(capk.reconcile("fixed").await, &["start an eviction"]);
        assert_eq!(guest.cordoned().await?, NONE);

        // Others are not fenced off, and CAPK can still remove a machine.
        pool.migrate("mobile").await?;
        pool.infra
            .delete(kind::KUBEVIRT_MACHINE, namespace, "fixed")
            .await?;
        capk.beside(
            pool.infra
                .wait_gone(kind::KUBEVIRT_MACHINE, namespace, "fixed"),
        )
        .await
    });
}

#[test]
fn behind_the_fence_decant_empties_the_host_and_capk_touches_nothing() {
    run(async {
        let s = scenario(json!({})).await?;
        let mut capk = fenced(&s, Release::Backport).await?;
        capk.health_check = true;
        capk.add(Vm::new("fixed").not_migratable()).await?;
        capk.add(Vm::new("mobile")).await?;
        s.synced().await?;
        s.guest().add_deployment("web", 2).await?;
        capk.beside(async {
            s.drain(0)?.succeeds().await?;
            s.reaches("mobile", "Migrated/Migrated").await?;
            s.reaches("fixed", "Restarted/Recovered").await
        })
        .await?;

        assert_drained_first(&s, "fixed");
        let migrations = s.journal().migrations;
        assert!(
            matches!(&migrations[..], [only] if only.by.contains("infra")),
            "{migrations:?}"
        );
        assert_eq!(capk.remediated(), NONE);
        Ok(())
    });
}

#[test]
fn without_the_fence_decant_only_observes_and_capk_deletes_the_vm_undrained() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = Capk::new(&s, s.guest(), Release::V0_1_10).await?;
        capk.add(Vm::new("a")).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        s.mark_host(0).await?;
        let evacuation = s.rests_in("a", "Waiting/Unfenced").await?;
        assert!(
            evacuation.text("/status/message").contains("CAPK"),
            "{evacuation}"
        );
        let findings = s
            .api()
            .await?
            .diagnose(DiagnoseRequest {})
            .await?
            .into_inner()
            .findings;
        let label = format!(
            "kubectl label namespace {} decant.dev/managed=true",
            s.namespace
        );
        assert!(format!("{findings:?}").contains(&label), "{findings:?}");

        capk.reconcile("a").await?;
        s.reaches("a", "Gone").await?;
        assert_eq!(deleters(&s), ["capk-manager"]);
        assert_eq!(s.journal().deletions[0].pods, ["web"]);
        assert!(s.journal().migrations.is_empty());
        Ok(())
    });
}

#[test]
fn a_policy_may_accept_the_race_with_an_unfenced_capk() {
    run(async {
        let s = scenario(json!({"unfenced": "Act"})).await?;
        Capk::new(&s, s.guest(), Release::Main)
            .await?
            .add(Vm::new("a"))
            .await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrated").await.map(drop)
    });
}

#[test]
fn a_fenced_namespace_that_is_only_observed_is_a_finding() {
    run(async {
        let s = scenario(json!({"mode": "Observe"})).await?;
        fenced(&s, Release::Main).await?.add(Vm::new("a")).await?;
        eventually("doctor says that nobody evacuates the guest", async || {
            let report = s
                .api()
                .await?
                .diagnose(DiagnoseRequest {})
                .await?
                .into_inner();
            anyhow::ensure!(
                format!("{report:?}").contains("nobody evacuates"),
                "{report:?}"
            );
            Ok(())
        })
        .await
    });
}

#[test]
fn the_fence_counts_only_while_it_really_refuses() {
    run(async {
        let infra = Infra::start().await?;
        let s = scenario_on(&infra, json!({"notice": "1h"})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        capk.set_managed(true).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Waiting/Unfenced").await?;
        install_fence(&infra).await?;
        s.reaches("a", "Waiting/Notice").await?;

        let (kind, binding) = (kind::ADMISSION_POLICY_BINDING, "decant-fence.decant-system");
        for (action, state) in [("Warn", "Waiting/Unfenced"), ("Deny", "Waiting/Notice")] {
            infra
                .patch(
                    kind,
                    "",
                    binding,
                    json!({"spec": {"validationActions": [action]}}),
                )
                .await?;
            s.reaches("a", state).await?;
        }
        for (managed, state) in [(false, "Waiting/Unfenced"), (true, "Waiting/Notice")] {
            capk.set_managed(managed).await?;
            s.reaches("a", state).await?;
        }
        infra.delete(kind, "", binding).await?;
        s.reaches("a", "Waiting/Unfenced").await?;
        let machine = capk.kubevirt_machine("a", |_| true).await?;
        assert_eq!(annotation(&machine, "decant.dev/fence-probe"), None);
        Ok(())
    });
}

#[test]
fn a_vm_that_only_shares_cluster_apis_labels_is_left_alone() {
    run(async {
        let s = Scenario::setup()
            .guests(0)
            .policy(json!({"unfenced": "Act"}))
            .start()
            .await?;
        let labels =
            json!({"cluster.x-k8s.io/cluster-name": "kkp", "cluster.x-k8s.io/role": "worker"});
        s.add([
            Vm::new("a").with_vmi(json!({"metadata": {"labels": labels}})),
            s.vm("b"),
        ])
        .await?;
        s.evict("a").await?;
        s.mark_host(0).await?;
        s.reaches("b", "Migrated").await?;
        assert_eq!(s.evacuations_of("a").await?, [] as [Value; 0]);
        Ok(())
    });
}
