//! Which pods go, and in what order.

use decant_proto::v1::answer;
use decant_tests::{
    cluster::kubelet::{EXIT, PHASE, READY},
    run,
};

use super::*;

fn critical() -> Value {
    json!({"spec": {"priorityClassName": "system-node-critical"}})
}

/// Fills the node with every kind of pod. Each kind has its own `app` label.
async fn menagerie(rig: &Rig) -> Result<()> {
    // The garbage collector would remove the orphan, but cannot resolve its second owner.
    let owners = json!([
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "gone", "uid": "1", "controller": true},
        {"apiVersion": "unknown.example/v1", "kind": "Keeper", "name": "keeper", "uid": "2"},
    ]);
    let mut foreign = owners[0].clone();
    foreign["apiVersion"] = "unknown.example/v1".into();
    let bare = [
        ("bare", json!({})),
        ("critical", critical()),
        (
            "empty-dir",
            json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}),
        ),
        ("failed", annotated(PHASE, "Failed")),
        (
            "foreign-daemon",
            json!({"metadata": {"ownerReferences": [foreign]}}),
        ),
        ("mirror", annotated("kubernetes.io/config.mirror", "hash")),
        ("orphan", json!({"metadata": {"ownerReferences": owners}})),
        ("own", json!({})),
        ("skip", drain_label("Skip")),
        ("succeeded", annotated(PHASE, "Succeeded")),
        ("unknown-label", drain_label("sometimes")),
        ("unready", annotated(READY, "false")),
    ];
    let bare = futures::future::try_join_all(bare.map(|(name, extra)| rig.pod(name, extra)));
    tokio::try_join!(
        bare,
        rig.add_pod("pending", NODE, annotated(PHASE, "Pending")),
        rig.controller(kind::DAEMON_SET, "daemon", json!({})),
        rig.controller(kind::REPLICA_SET, "replica", json!({})),
        rig.controller(kind::STATEFUL_SET, "stateful", json!({})),
    )?;
    Ok(())
}

#[test]
fn we_remove_what_kubectl_removes_but_for_the_documented_differences() {
    run(async {
        let [ours, theirs] = Guest::lease_many(2).await?.try_into().ok().unwrap();
        let own_pod = format!("{}/own", ours.namespace);
        let ours = Rig::with(ours, |launch| launch.flag("--own-pod", own_pod)).await?;
        let theirs = Rig::with(theirs, |launch| launch).await?;
        tokio::try_join!(menagerie(&ours), menagerie(&theirs))?;
        assert_eq!(
            (ours.apps().await?.len(), ours.apps().await?),
            (16, theirs.apps().await?)
        );

        ours.drain();
        let flags = [
            "drain",
            NODE,
            "--force",
            "--ignore-daemonsets",
            "--delete-emptydir-data",
        ];
        theirs.kubectl(&flags).await?.success()?;
        let progress = ours.done().await?;

        let mut expected = theirs.apps().await?;
        assert!(expected.contains(&"daemon".into()) && expected.contains(&"mirror".into()));
        expected.extend(["failed", "own", "skip", "succeeded"].map(String::from));
        expected.sort();
        assert_eq!(ours.apps().await?, expected);
        assert_eq!((progress.pods_done, progress.pods_left), (10, 0));
        Ok(())
    });
}

#[test]
fn a_question_foretells_the_drain_and_changes_nothing() {
    run(async {
        let rig = Rig::start().await?;
        let empty_dir = json!({"volumes": [{"name": "v", "emptyDir": {}}]});
        tokio::try_join!(
            rig.controller(kind::REPLICA_SET, "cache", empty_dir),
            rig.controller(kind::REPLICA_SET, "web", json!({})),
            rig.controller(kind::DAEMON_SET, "daemon", json!({})),
            rig.protected_pod("db", json!({})),
        )?;
        rig.add_pdb("web", 0).await?;
        rig.wait(kind::PDB, &rig.namespace, "web", |pdb| {
            pdb["status"]["disruptionsAllowed"] == 1
        })
        .await?;

        let unknown = answer::Result::Error("the guest has no Node other".into());
        assert_eq!(rig.decider.ask(GUEST, "other").await?, unknown);
        let answer::Result::Drain(plan) = rig.decider.ask(GUEST, NODE).await? else {
            panic!()
        };
        let causes: Vec<_> = plan.lost.iter().map(|lost| lost.cause.as_str()).collect();
        assert_eq!(
            (plan.pods_left, plan.pods_lost, causes),
            (3, 2, vec!["EmptyDir", "NoController"])
        );
        assert!(rig.writes(0, |_| true).await?.is_empty());

        rig.drain();
        rig.blocker("db", "DisruptionBudget").await?;
        let met = rig
            .progress(|progress| progress.pods_left == 1 && progress.pods_done == 2)
            .await?;
        let named = |progress: &DrainProgress| -> Vec<_> {
            progress
                .blockers
                .iter()
                .map(|b| format!("{} {} {}", b.pod, b.pdb, b.cause))
                .collect()
        };
        assert_eq!(
            named(&plan),
            [format!("{}/db db DisruptionBudget", rig.namespace)]
        );
        assert_eq!(named(&met), named(&plan));
        rig.open_pdb("db").await?;
        assert_eq!(rig.done().await?.lost, plan.lost);
        assert!(rig.event("PodLost").await?.contains("EmptyDir"));
        rig.event("Drained").await.map(drop)
    });
}

#[test]
fn critical_pods_wait_until_ordinary_ones_have_exited_or_completed() {
    run(async {
        let rig = Rig::start().await?;
        rig.pod("dns", critical()).await?;
        rig.pod("job", drain_label("wait-completed")).await?;
        let slow = rig.pod("slow", annotated(EXIT, "never")).await?;
        rig.drain();
        rig.blocker("job", "WaitCompleted").await?;
        rig.blocker("slow", "Terminating").await?;
        assert_eq!(rig.apps().await?, ["dns", "job"]);

        rig.patch(
            kind::POD,
            &rig.namespace,
            "job",
            annotated(PHASE, "Succeeded"),
        )
        .await?;
        rig.progress(|progress| progress.pods_done == 1).await?;
        assert_eq!(rig.apps().await?, ["dns", "job"]);
        rig.remove(kind::POD, &slow).await?;
        rig.done().await?;
        assert_eq!(rig.apps().await?, ["job"]);
        Ok(())
    });
}

#[test]
fn a_late_pod_is_evicted_and_a_lifted_cordon_is_set_again() {
    run(async {
        let rig = Rig::start().await?;
        rig.add_node("other").await?;
        rig.add_pod("elsewhere", "other", json!({})).await?;
        rig.drain();
        rig.done().await?;

        rig.set_cordon(NODE, false).await?;
        let late = rig
            .add_pod(
                "late",
                NODE,
                json!({"metadata": {"finalizers": ["decant.dev/test"]}}),
            )
            .await?;
        rig.blocker("late", "Terminating").await?;
        rig.patch(
            kind::POD,
            &rig.namespace,
            late.name(),
            json!({"metadata": {"finalizers": null}}),
        )
        .await?;
        assert_eq!(rig.done().await?.pods_done, 1);
        assert!(rig.is_cordoned(NODE).await?);
        assert!(
            !rig.get(kind::POD, &rig.namespace, "elsewhere")
                .await?
                .terminating()
        );
        Ok(())
    });
}

#[test]
fn a_pod_that_keeps_coming_back_is_evicted_three_times() {
    run(async {
        let rig = Rig::start().await?;
        rig.controller(
            kind::REPLICA_SET,
            "burr",
            json!({"tolerations": [{"operator": "Exists"}]}),
        )
        .await?;
        rig.drain();
        let left = |report: &Report| {
            report.outcome() == Outcome::Done
                && report.drain.as_ref().is_some_and(|d| d.pods_done == 3)
        };
        rig.decider.report(GUEST, NODE, left).await?;
        eventually("the fourth pod is there", async || {
            ensure!(rig.apps().await? == ["burr"]);
            Ok(())
        })
        .await?;
        rig.keeps(&["burr"]).await?;
        assert_eq!(rig.evictions(3).await?.len(), 3);
        Ok(())
    });
}

#[test]
fn progress_is_reported_at_a_bounded_rate() {
    run(async {
        let rig = Rig::start().await?;
        let names: Vec<_> = (0..30).map(|n| format!("p{n}")).collect();
        let pods = names
            .iter()
            .map(|name| rig.pod(name, annotated(EXIT, "never")));
        let pods = futures::future::try_join_all(pods).await?;
        let start = std::time::Instant::now();
        rig.drain();
        assert_eq!(
            rig.progress(|progress| progress.blockers.len() >= 10)
                .await?
                .blockers
                .len(),
            10
        );
        for pod in pods {
            rig.remove(kind::POD, &pod).await?;
        }
        rig.done().await?;
        let (reports, seconds) = (
            rig.decider.received(GUEST).reports.len(),
            start.elapsed().as_secs(),
        );
        assert!(
            reports as u64 <= 2 + seconds / 2,
            "{reports} reports in {seconds} s"
        );
        Ok(())
    });
}

#[test]
fn a_pod_whose_pdb_opens_only_after_a_critical_pod_has_gone_does_not_deadlock() {
    run(async {
        let rig = Rig::start().await?;
        rig.protected_pod("engine", json!({})).await?;
        rig.pod("client", critical()).await?;
        rig.drain();
        rig.wait_gone(kind::POD, &rig.namespace, "client").await?;
        rig.blocker("engine", "DisruptionBudget").await?;
        rig.open_pdb("engine").await?;
        let progress = rig.done().await?;
        assert_eq!((progress.pods_done, progress.pods_forced), (2, 0));
        Ok(())
    });
}
