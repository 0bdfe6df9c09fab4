//! Whether a VM would come back: its disks and its placement, in a plan and in the real run.

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{PlanRequest, PlannedAction, PlannedVm};
use decant_tests::{Object, Scenario, eventually, kind, kubevirt::Vm, run};
use serde_json::json;

use crate::{
    disks::{add_claim, claim, cloned_disk, referenced_disk},
    support::{NONE, assert_drained_first},
};

/// Waits until the plan for the first host says this of a VM.
async fn plans(s: &Scenario, vm: &str, action: PlannedAction, words: &str) -> Result<PlannedVm> {
    eventually(
        &format!("the plan for {vm} is {action:?} with {words:?}"),
        async || {
            let request = PlanRequest {
                hosts: vec![s.hosts[0].clone()],
            };
            let mut vms = s
                .api()
                .await?
                .plan(request)
                .await?
                .into_inner()
                .vms
                .into_iter();
            let planned = vms
                .find(|it| it.vm.as_ref().unwrap().name == vm)
                .context("no such VM")?;
            let said = format!(
                "{} {:?} {:?}",
                planned.message, planned.warnings, planned.errors
            );
            ensure!(
                planned.action() == action && said.contains(words),
                "{planned:?}"
            );
            Ok(planned)
        },
    )
    .await
}

async fn add_data_volume(s: &Scenario, name: &str, size: &str, phase: &str) -> Result<()> {
    let volume = json!({"metadata": {"name": name}, "spec": {"source": {"blank": {}}, "storage": claim(size, "fast")}});
    s.infra
        .create(kind::DATA_VOLUME, &s.namespace, volume)
        .await?;
    let status = json!({"status": {"phase": phase}});
    s.infra
        .patch(
            kind::DATA_VOLUME,
            &s.namespace,
            &format!("{name}/status"),
            status,
        )
        .await
        .map(drop)
}

fn clone_of(s: &Scenario, name: &str, image: &str) -> Vm {
    cloned_disk(s.vm(name).not_migratable(), &s.namespace, image)
}

#[test]
fn plan_and_run_agree_on_which_disks_could_be_had_again() {
    run(async {
        let s = Scenario::setup()
            .policy(json!({"maxUnavailable": "100%"}))
            .start()
            .await?;
        add_data_volume(&s, "volume-only", "10Gi", "Succeeded").await?;
        add_data_volume(&s, "broken", "10Gi", "Failed").await?;
        add_claim(&s, "claim-only", "10Gi", "fast").await?;
        add_claim(&s, "large", "20Gi", "fast").await?;
        add_claim(&s, "elsewhere", "10Gi", "slow").await?;
        add_claim(&s, "cloned-root", "10Gi", "fast").await?;
        let sound = [
            ("a", "volume-only"),
            ("b", "claim-only"),
            ("cloned", "absent"),
        ];
        let stuck = [
            ("c", "absent", "neither a DataVolume nor a PVC"),
            ("d", "broken", "has failed"),
            ("e", "large", "less than the 20Gi"),
        ];
        let images = sound
            .into_iter()
            .chain(stuck.map(|(vm, image, _)| (vm, image)))
            .chain([("slow", "elsewhere")]);
        s.add(images.map(|(vm, image)| clone_of(&s, vm, image)))
            .await?;

        for (vm, _) in sound {
            assert_eq!(
                plans(&s, vm, PlannedAction::Restart, "").await?.errors,
                NONE
            );
        }
        for (vm, _, cause) in stuck {
            plans(&s, vm, PlannedAction::Blocked, cause).await?;
        }
        assert_eq!(
            plans(&s, "slow", PlannedAction::Restart, "slow copy")
                .await?
                .errors
                .len(),
            1
        );

        s.mark_host(0).await?;
        for vm in ["a", "b", "cloned", "slow"] {
            s.reaches(vm, "Restarted/Recovered").await?;
        }
        for (vm, _, cause) in stuck {
            let evacuation = s.reaches(vm, "Waiting/DisksMissing").await?;
            assert!(
                evacuation.text("/status/message").contains(cause),
                "{evacuation}"
            );
        }
        assert_eq!(
            (s.deleted().len(), s.guest().cordoned().await?.len()),
            (4, 0)
        );

        add_claim(&s, "absent", "10Gi", "fast").await?;
        s.reaches("c", "Restarted/Recovered").await?;
        assert_drained_first(&s, "c");
        Ok(())
    });
}

#[test]
fn a_golden_image_is_followed_through_its_data_source() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([referenced_disk(s.vm("a").not_migratable(), "os")])
            .await?;
        plans(&s, "a", PlannedAction::Blocked, "/os is missing").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Waiting/DisksMissing").await?;

        let source = json!({"pvc": {"namespace": s.namespace, "name": "golden"}});
        let os = json!({"metadata": {"name": "os"}, "spec": {"source": source}});
        s.infra.create(kind::DATA_SOURCE, &s.namespace, os).await?;
        eventually("the evacuation names the image", async || {
            let evacuation = s.reaches("a", "Waiting/DisksMissing").await?;
            ensure!(
                evacuation
                    .text("/status/message")
                    .contains("/golden has neither"),
                "{evacuation}"
            );
            Ok(())
        })
        .await?;
        assert_eq!(s.deleted(), NONE);

        add_claim(&s, "golden", "10Gi", "fast").await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_golden_image_outside_the_watched_namespaces_is_still_checked_before_the_delete() {
    run(async {
        let s = Scenario::setup().start().await?;
        let public = format!("{}-public", s.namespace);
        s.infra.add_namespace(&public).await?;
        s.add([cloned_disk(s.vm("a").not_migratable(), &public, "golden")])
            .await?;
        plans(&s, "a", PlannedAction::Blocked, "golden").await?;
        s.mark_host(0).await?;
        let evacuation = s.rests_in("a", "Restarting/DeleteRefused").await?;
        assert!(
            evacuation.text("/status/message").contains("golden"),
            "{evacuation}"
        );
        assert_eq!(s.deleted(), NONE);

        let golden = json!({"metadata": {"name": "golden"}, "spec": claim("10Gi", "fast")});
        s.infra.create(kind::PVC, &public, golden).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_taint_on_the_only_other_host_holds_back_the_vm_that_does_not_tolerate_it() {
    run(async {
        let s = Scenario::setup().start().await?;
        let tolerant =
            json!({"spec": {"tolerations": [{"key": "reserved", "operator": "Exists"}]}});
        s.add([s.vm("a").not_migratable(), s.vm("b").with_vmi(tolerant)])
            .await?;
        s.set_taint(1, Some("reserved")).await?;
        plans(&s, "a", PlannedAction::Blocked, "a taint").await?;
        assert_eq!(
            plans(&s, "b", PlannedAction::Migrate, "").await?.warnings,
            NONE
        );

        s.mark_host(0).await?;
        s.reaches("b", "Migrated").await?;
        s.rests_in("a", "Waiting/NoRoom").await?;
        s.set_taint(1, None).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn a_local_volume_pins_a_vm_to_its_host() {
    run(async {
        let s = Scenario::setup().start().await?;
        let here =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [s.hosts[0]]});
        let volume = json!({
            "capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/disk"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        });
        s.infra
            .create(
                kind::PV,
                "",
                json!({"metadata": {"name": s.namespace}, "spec": volume}),
            )
            .await?;
        add_claim(&s, "a-root", "10Gi", "fast").await?;
        s.infra
            .patch(
                kind::PVC,
                &s.namespace,
                "a-root",
                json!({"spec": {"volumeName": s.namespace}}),
            )
            .await?;
        s.add([clone_of(&s, "a", "golden")]).await?;
        plans(
            &s,
            "a",
            PlannedAction::Restart,
            "the volume of its disk a-root",
        )
        .await?;

        // The stand-in's pods mount nothing, so only a cordon keeps the VM off the other host.
        s.infra.set_cordon(&s.hosts[1], true).await?;
        s.mark_host(0).await?;
        let evacuation = s.reaches("a", "Restarting/AwaitingHost").await?;
        assert_eq!(evacuation.text("/status/deadline"), "");
        s.infra.set_cordon(&s.hosts[0], false).await?;
        s.reaches("a", "Restarted/Recovered").await.map(drop)
    });
}
