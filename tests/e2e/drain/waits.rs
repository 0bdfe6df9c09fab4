//! What a drain waits for, and when it stops waiting.

use decant_tests::{cluster::kubelet::EXIT, run};

use super::*;

fn never_exits(grace_seconds: u32) -> Value {
    let mut pod = annotated(EXIT, "never");
    pod["spec"]["terminationGracePeriodSeconds"] = grace_seconds.into();
    pod
}

#[test]
fn force_deletes_a_blocked_pod_after_half_the_window_with_the_time_that_is_left() {
    run(async {
        let rig = Rig::start().await?;
        rig.protected_pod("db", never_exits(600)).await?;
        let start = jiff::Timestamp::now();
        rig.drain_within(secs(8), true);
        let pod = rig
            .wait(kind::POD, &rig.namespace, "db", Object::terminating)
            .await?;
        let grace = pod["metadata"]["deletionGracePeriodSeconds"]
            .as_u64()
            .unwrap();
        assert!((1..=4).contains(&grace), "{grace}");
        let deletes = rig.writes(1, |write| write.verb == "delete").await?;
        assert!(
            deletes[0].at >= start + secs(4),
            "{deletes:?} after {start}"
        );
        assert!(rig.event("PodDeleted").await?.contains("/db with"));
        rig.blocker("db", "Terminating").await?;
        rig.remove(kind::POD, &pod).await?;
        rig.done().await.map(drop)
    });
}

#[test]
fn hold_overrides_no_pdb_even_past_the_deadline() {
    run(async {
        let rig = Rig::start().await?;
        rig.protected_pod("db", json!({})).await?;
        rig.drain_within(secs(1), false);
        rig.evictions(2).await?;
        rig.keeps(&["db"]).await?;
        assert!(
            rig.writes(0, |write| write.verb == "delete")
                .await?
                .is_empty()
        );
        rig.reports(Outcome::Working).await.map(drop)
    });
}

#[test]
fn a_pod_that_is_stuck_terminating_is_left_after_the_stated_time() {
    run(async {
        let patience = |launch: Launch| launch.flag("--stuck-pod-timeout", "2s");
        let rig = Rig::with(Guest::lease().await?, patience).await?;
        rig.pod("stuck", never_exits(1)).await?;
        let start = std::time::Instant::now();
        rig.drain();
        rig.done().await?;
        assert!(start.elapsed() >= secs(3));
        assert!(
            rig.event("PodLeft")
                .await?
                .ends_with("/stuck: it is stuck terminating")
        );
        Ok(())
    });
}

impl Rig {
    /// A claim of this name whose CSI volume is attached to the node. Returns the pod's part.
    async fn attached_volume(&self, name: &str) -> Result<Value> {
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        let object = |spec| json!({"metadata": {"name": name}, "spec": spec});
        let csi = json!({"driver": "csi.example", "volumeHandle": name});
        let volume = json!({"capacity": size, "accessModes": modes, "csi": csi});
        let claim =
            json!({"resources": {"requests": size}, "accessModes": modes, "volumeName": name});
        let source = json!({"persistentVolumeName": name});
        let attachment = json!({"attacher": "csi.example", "nodeName": NODE, "source": source});
        self.create(kind::PV, "", object(volume)).await?;
        self.create(kind::PVC, &self.namespace, object(claim))
            .await?;
        self.create(kind::VOLUME_ATTACHMENT, "", object(attachment))
            .await?;
        Ok(
            json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]}}),
        )
    }

    async fn list_volumes_in_status(&self, names: &[&str]) -> Result<()> {
        let volume = |name| json!({"name": format!("kubernetes.io/csi/csi.example^{name}"), "devicePath": ""});
        let status =
            json!({"status": {"volumesAttached": names.iter().map(volume).collect::<Vec<_>>()}});
        self.patch(kind::NODE, "", "node/status", status)
            .await
            .map(drop)
    }
}

#[test]
fn volumes_of_evicted_pods_are_awaited_across_a_restart_and_those_of_pods_that_stay_are_not() {
    run(async {
        let mut rig = Rig::start().await?;
        let mut staying = rig.attached_volume("kept").await?;
        staying["metadata"] = drain_label("skip")["metadata"].take();
        rig.pod("staying", staying).await?;
        for name in ["a", "b"] {
            rig.pod(name, rig.attached_volume(name).await?).await?;
        }
        rig.list_volumes_in_status(&["kept", "b"]).await?;
        rig.drain();
        rig.progress(|progress| (progress.pods_done, progress.volumes_left) == (2, 2))
            .await?;

        rig.agent.restart().await?;
        rig.progress(|progress| (progress.pods_done, progress.volumes_left) == (0, 2))
            .await?;
        for name in ["a", "b"] {
            rig.delete(kind::VOLUME_ATTACHMENT, "", name).await?;
        }
        rig.progress(|progress| progress.volumes_left == 1).await?;
        rig.list_volumes_in_status(&["kept"]).await?;
        rig.done().await.map(drop)
    });
}

#[test]
fn on_an_unreachable_node_neither_pods_nor_volumes_are_awaited() {
    run(async {
        let rig = Rig::start().await?;
        let mut pod = rig.attached_volume("data").await?;
        pod["spec"]["terminationGracePeriodSeconds"] = 3600.into();
        rig.pod("db", pod).await?;
        rig.halt_node(NODE).await?;
        rig.wait(kind::POD, &rig.namespace, "db", |pod| !pod.is("Ready"))
            .await?;
        rig.drain();
        rig.done().await?;
        assert!(
            rig.get(kind::POD, &rig.namespace, "db")
                .await?
                .terminating()
        );
        assert!(
            rig.event("PodLeft")
                .await?
                .ends_with("the node is unreachable")
        );
        Ok(())
    });
}
