use decant_tests::{
    Object,
    capk::{Owner, SKIP_DRAIN, annotation, install_fence},
    cluster::kubelet,
    kind,
    kubevirt::{Migration, Vm},
    run,
};
use serde_json::json;

use super::*;
use crate::{
    disks::{add_claim, cloned_disk},
    support::{NONE, REFUSAL, admit, refuse},
};

/// `Auto` replaces the three VMs that a restart cannot help, and restarts the fourth.
async fn auto_chooses(s: &Scenario, capk: &Capk<'_>) -> Result<()> {
    let terminal =
        json!({"metadata": {"labels": {"capk.cluster.x-k8s.io/vm-is-terminal": "broken"}}});
    capk.add(ephemeral("wiped")).await?;
    capk.add(Vm::new("terminal").not_migratable().with_vm(terminal))
        .await?;
    capk.add(Vm::new("once").not_migratable().run_strategy("Once"))
        .await?;
    capk.add(Vm::new("sound").not_migratable()).await?;
    s.synced().await?;
    s.guest().add_deployment("web", 3).await?;
    s.mark_host(0).await?;
    capk.beside(async {
        is_replaced(s, "wiped").await?;
        is_replaced(s, "terminal").await?;
        is_replaced(s, "once").await?;
        s.reaches("sound", "Restarted/Recovered").await.map(drop)
    })
    .await
}

#[test]
fn auto_replaces_a_machine_only_where_a_restart_cannot_work() {
    run(async {
        let s = scenario(json!({"maxUnavailable": "100%"})).await?;
        auto_chooses(&s, &fenced(&s, Release::Main).await?).await
    });
}

#[test]
fn auto_and_replace_work_on_v1beta1_and_go_on_after_an_upgrade_to_v1beta2() {
    run(async {
        let infra = Infra::start().await?;
        let serve = async |version: &str| {
            let only = |crd: &mut Value| {
                for entry in crd["spec"]["versions"].as_array_mut().unwrap() {
                    entry["served"] = (entry["name"] == version).into();
                    entry["storage"] = entry["served"].clone();
                }
            };
            for plural in [
                "clusters",
                "machinedeployments",
                "machinesets",
                "kubeadmcontrolplanes.controlplane",
                "machines",
            ] {
                let name = format!("{plural}.cluster.x-k8s.io");
                infra.update(kind::CRD, "", &name, only).await?;
            }
            anyhow::Ok(())
        };
        serve("v1beta1").await?;
        install_fence(&infra).await?;
        let s = scenario_on(&infra, json!({"maxUnavailable": "100%"})).await?;
        let mut capk = fenced(&s, Release::V0_1_10).await?;
        capk.machine_kind = kind::of("cluster.x-k8s.io/v1beta1", "Machine", "machines");
        auto_chooses(&s, &capk).await?;

        s.change_policy(json!({"fallback": "Replace"})).await?;
        for (vm, kind) in [("old", capk.machine_kind), ("new", kind::MACHINE)] {
            serve(kind.api_version.rsplit('/').next().unwrap()).await?;
            capk.machine_kind = kind;
            let owners = [
                Owner::Cluster,
                Owner::Deployment,
                Owner::Set,
                Owner::ControlPlane,
            ];
            for kind in owners
                .map(|owner| capk.owner(owner).0)
                .into_iter()
                .chain([kind])
            {
                eventually("the version is served", async || infra.list(kind, "").await).await?;
            }
            infra.set_cordon(&s.hosts[0], false).await?;
            capk.add(Vm::new(vm).not_migratable()).await?;
            s.mark_host(0).await?;
            capk.beside(is_replaced(&s, vm)).await?;
        }
        Ok(())
    });
}

#[test]
fn replace_keeps_to_the_budget_until_the_new_node_is_ready() {
    run(async {
        let s = scenario(json!({"fallback": "Replace", "maxUnavailable": 1})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        capk.add(Vm::new("b").not_migratable()).await?;
        s.synced().await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        capk.machine("a", Object::terminating).await?;
        s.evict("b").await?;
        s.rests_in("b", "Waiting/Budget").await?;

        capk.beside(async { is_replaced(&s, "a").await.and(is_replaced(&s, "b").await) })
            .await?;
        let successor = s.guest().get(kind::NODE, "", "a-next").await?;
        assert!(successor.time("/metadata/creationTimestamp")? <= s.journal().deletions[1].at);
        Ok(())
    });
}

#[test]
fn a_vmi_that_finishes_for_good_during_its_evacuation_gets_a_new_machine() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::Main).await?;
        let post_copy = Migration {
            post_copy: true,
            ..Migration::FAILS
        };
        capk.add(Vm::new("a").run_strategy("Once").migration(post_copy))
            .await?;
        s.mark_host(0).await?;
        capk.beside(s.reaches("a", "Replaced/Recovered")).await?;
        s.guest().wait_in_service("a-next").await.map(drop)
    });
}

#[test]
fn a_machine_that_nothing_would_replace_is_restarted_instead() {
    run(async {
        let s = scenario(json!({"maxUnavailable": "100%", "fallback": "Replace"})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(ephemeral("unowned")).await?;
        capk.add(Vm::new("paused").not_migratable()).await?;
        for (vm, edit) in [
            ("unowned", json!({"ownerReferences": null})),
            (
                "paused",
                json!({"annotations": {"cluster.x-k8s.io/paused": ""}}),
            ),
        ] {
            capk.edit_machine(vm, edit).await?;
        }
        s.mark_host(0).await?;
        for vm in ["unowned", "paused"] {
            s.reaches(vm, "Restarted").await?;
            assert!(!capk.machine(vm, |_| true).await?.terminating());
        }
        Ok(())
    });
}

#[test]
fn a_machine_is_not_replaced_while_its_golden_image_is_missing() {
    run(async {
        let s = scenario(json!({"fallback": "Replace"})).await?;
        let capk = fenced(&s, Release::Main).await?;
        add_claim(&s, "a-root", "10Gi", "fast").await?;
        capk.add(cloned_disk(
            Vm::new("a").not_migratable(),
            &s.namespace,
            "golden",
        ))
        .await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Waiting/DisksMissing").await?;
        assert_eq!(s.guest().cordoned().await?, NONE);

        add_claim(&s, "golden", "10Gi", "fast").await?;
        capk.beside(is_replaced(&s, "a")).await
    });
}

#[test]
fn a_refused_delete_of_a_machine_is_shown_and_retried() {
    run(async {
        let s = scenario(json!({"fallback": "Replace"})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        let ours = format!("request.namespace == '{}'", s.namespace);
        refuse(&s.infra, &s.namespace, ("DELETE", "machines"), &ours).await?;
        s.mark_host(0).await?;
        let evacuation = s.reaches("a", "Restarting/DeleteRefused").await?;
        assert!(
            evacuation.text("/status/message").contains(REFUSAL),
            "{evacuation}"
        );
        assert_eq!(
            annotation(&capk.machine("a", |_| true).await?, SKIP_DRAIN),
            None
        );
        admit(&s.infra, &s.namespace).await?;
        capk.beside(is_replaced(&s, "a")).await
    });
}

/// A worker that is to be replaced, whose node has a pod that never ends and a volume that stays.
async fn held_by_its_node(s: &Scenario) -> Result<Capk<'_>> {
    let capk = fenced(s, Release::Main).await?;
    capk.add(ephemeral("a")).await?;
    let stuck = json!({"metadata": {"annotations": {kubelet::EXIT: "never"}}});
    s.guest().add_pod("stuck", "a", stuck).await?;
    let attached = json!({"status": {"volumesAttached": [{"name": "data", "devicePath": ""}]}});
    s.guest()
        .patch(kind::NODE, "", "a/status", attached)
        .await?;
    s.mark_host(0).await.map(|()| capk)
}

#[test]
fn cluster_apis_own_drain_does_not_outlast_the_drain_window() {
    run(async {
        let s = scenario(json!({"timeouts": {"drain": "5s"}})).await?;
        let capk = held_by_its_node(&s).await?;
        capk.beside(s.reaches("a", "Replaced/Recovered")).await?;
        assert_eq!(s.journal().deletions[0].pods, ["stuck"]);
        Ok(())
    });
}

#[test]
fn a_force_gets_the_vm_off_the_host_whoever_deleted_its_machine() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = held_by_its_node(&s).await?;
        s.reaches("a", "Draining").await?;
        capk.delete_machine("a").await?;
        capk.beside(async {
            s.rests_in("a", "Draining").await?;
            assert_eq!(s.deleted(), NONE);
            let force = [
                "force",
                "a",
                "--skip-drain",
                "--reason=the host is failing",
                "--yes",
            ];
            s.decant(&force).await?.success()?;
            s.wait_empty(0).await?;
            s.guest().wait_in_service("a-next").await.map(drop)
        })
        .await
    });
}

#[test]
fn someone_elses_hook_on_a_deleted_machine_is_named_and_left() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::Main).await?;
        let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/backup";
        capk.add(ephemeral("a")).await?;
        capk.edit_machine("a", json!({"annotations": {hook: ""}}))
            .await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.wait_for("a", |it| it.text("/status/message").contains(hook))
                .await?;
            s.rests_in("a", "Restarting").await?;
            capk.edit_machine("a", json!({"annotations": {hook: null}}))
                .await?;
            is_replaced(&s, "a").await
        })
        .await
    });
}
