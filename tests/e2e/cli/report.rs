//! What is told afterwards: by `report`, the other views, the log, the metrics and kubectl.

use anyhow::ensure;
use decant_tests::{Object, Scenario, cluster::kubelet::EXIT, eventually, kind, run};
use serde_json::json;

use super::{json, shows};
use crate::support::{NONE, event, exports};

#[test]
fn a_forced_pod_stays_on_record_through_the_agents_restart_and_a_cancel() {
    run(async {
        let policy = json!({"timeouts": {"drain": "80s"}});
        let mut s = Scenario::setup().policy(policy).start().await?;
        s.add([s.vm("a").not_migratable()]).await?;
        // With so long a grace period it is deleted halfway through the window.
        let slow = json!({"metadata": {"annotations": {EXIT: "never"}}, "spec": {"terminationGracePeriodSeconds": 600}});
        s.guest().add_pod("db", "a", slow).await?;
        s.guest().add_pdb("db", 1).await?;
        s.mark_host(0).await?;
        s.wait_for("a", |e| e["status"]["drain"]["podsForced"] == 1)
            .await?;
        s.guest_agents[0].kill().await?;
        s.guest_agents[0].restart().await?;
        s.synced().await?;
        s.rests_in("a", "Draining/Evicting").await?;
        shows(
            s.decant(&["status", &s.hosts[0]]).await?,
            0,
            &["1 pod deleted by force"],
        )?;
        shows(s.decant(&["cancel", "a"]).await?, 0, &[])?;
        s.reaches("a", "Cancelled").await?;
        assert_eq!(s.deleted(), NONE);

        let named = "/db (PodDisruptionBudget db)";
        shows(s.decant(&["explain", "a"]).await?, 0, &["Forced:", named])?;
        shows(
            s.decant(&["report", "--guest", &s.guest().name]).await?,
            0,
            &["Cancelled", named],
        )?;
        let message = event(&s.infra, &s.namespace, "a", "EvacuationDisruptedPods").await?;
        assert!(message.ends_with("/db (db)"), "{message}");
        exports(
            &s,
            r#"decant_pods_disrupted_total{infra="infra",how="forced"} 1"#,
        )
        .await
    });
}

#[test]
fn pods_forced_past_their_budget_show_everywhere() {
    run(async {
        let policy = json!({"timeouts": {"drain": "8s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        let guest = s.guest().name.clone();
        s.add([s.vm("a").not_migratable(), s.vm("b")]).await?;
        s.guest().block_drain("a").await?;
        let metric = async |count: u32| {
            let sample =
                format!(r#"decant_pods_disrupted_total{{infra="infra",how="forced"}} {count}"#);
            exports(&s, &sample).await
        };
        metric(0).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Draining").await?;
        shows(
            s.decant(&["status", "--guest", &guest]).await?,
            0,
            &["/a Draining"],
        )?;

        let kubectl = async |line: String| {
            let line = format!("{line} -n {}", s.install.namespace);
            let args: Vec<_> = line.split(' ').collect();
            s.install.management.kubectl(&args).await?.success()
        };
        s.reaches("b", "Migrated").await?;
        kubectl(format!(
            "wait evac -l decant.dev/guest={guest} --for=condition=Finished --timeout=100s"
        ))
        .await?;
        let restarted = s.evacuation("a").await?;
        assert_eq!(restarted.phase(), "Restarted");
        assert_eq!(restarted.text("/status/policies/0"), s.namespace);
        let host = restarted.text("/spec/host");
        let selected = kubectl(format!(
            "get evac -o name --field-selector spec.host={host},status.phase=Restarted"
        ))
        .await?;
        assert_eq!(
            selected.trim(),
            format!("evacuation.decant.dev/{}", restarted.name())
        );

        metric(1).await?;
        let pdb = format!(
            "(PodDisruptionBudget {})",
            restarted.text("/status/drain/forced/0/pdb")
        );
        shows(s.decant(&["explain", "a"]).await?, 0, &["Forced:", &pdb])?;
        shows(
            s.decant(&["timeline", "--guest", &guest]).await?,
            0,
            &["0 pods evicted, 1 deleted by force"],
        )?;
        shows(
            s.decant(&["report", "--guest", &guest]).await?,
            0,
            &[&pdb, "The records reach back to", "31d"],
        )?;
        let report = json(s.decant(&["report", "--since=1h", "-ojson"]).await?, 0)?;
        let summary = &report["guests"][0];
        let counts = [
            &summary["migrated"],
            &summary["restarted"],
            &summary["impact"]["podsForced"],
        ];
        assert_eq!(counts, [1, 1, 1], "{report}");
        assert!(
            summary["impact"]["outOfServiceSeconds"].as_u64() > Some(0),
            "{report}"
        );
        let csv = shows(
            s.decant(&["report", "-ocsv"]).await?,
            0,
            &["NotMigratable", &pdb],
        )?;
        assert_eq!(csv.lines().count(), 3);
        shows(
            s.decant(&["report", "--before=2020-01-01"]).await?,
            0,
            &["0 evacuations"],
        )?;
        shows(
            s.decant(&["report", "--guest", &format!("{guest}x")])
                .await?,
            4,
            &[&guest],
        )?;
        let log = s.decider.log();
        let finished: Vec<_> = log
            .lines()
            .filter(|it| it.contains("evacuation finished"))
            .collect();
        assert!(
            finished.len() == 2 && finished.iter().any(|it| it.contains(r#""pods_forced":1"#)),
            "{log}"
        );

        s.evict("b").await?;
        s.wait_count("b", 2).await?;
        let first = s.evacuations_of("b").await?.remove(0);
        shows(
            s.decant(&["explain", "b"]).await?,
            0,
            &["Earlier evacuations:", first.name()],
        )
        .map(drop)
    });
}

#[test]
fn a_record_that_was_finished_without_the_condition_is_given_it() {
    run(async {
        let mut s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a")]).await?;
        s.evict("a").await?;
        let name = s.reaches("a", "Migrated").await?.name().to_owned();
        s.decider.terminate().await?;
        let (cluster, namespace) = (s.install.management.clone(), s.install.namespace.clone());
        let as_before = json!({"metadata": {"labels": {"decant.dev/guest": null}}, "status": {"conditions": null}});
        cluster
            .patch(kind::EVACUATION, &namespace, &name, as_before)
            .await?;
        s.decider.restart().await?;
        eventually("it has the condition and the label", async || {
            let e = s.evacuation("a").await?;
            ensure!(e.text("/status/conditions/0/status") == "True", "{e}");
            ensure!(
                e["metadata"]["labels"]["decant.dev/guest"] == "absent",
                "{e}"
            );
            Ok(())
        })
        .await
    });
}
