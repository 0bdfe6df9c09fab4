//! Evictions that are refused, and those that must not be made.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use decant_tests::run;
use tokio::sync::watch;

use super::{webhook::allow_once_open, *};

#[test]
fn a_pod_that_its_pdb_blocks_holds_up_no_other_and_goes_when_the_pdb_allows() {
    run(async {
        let rig = Rig::start().await?;
        rig.protected_pod("a-db", json!({})).await?;
        rig.pod("web", json!({})).await?;
        rig.drain();
        let blocker = rig.blocker("a-db", "DisruptionBudget").await?;
        assert!(
            blocker.pdb == "a-db" && blocker.message.contains("needs 1 healthy pods"),
            "{blocker:?}"
        );
        rig.progress(|progress| (progress.pods_done, progress.pods_left) == (1, 1))
            .await?;
        assert!(rig.event("DrainBlocked").await?.contains("a-db"));

        rig.drain();
        assert_eq!(
            rig.blocker("a-db", "DisruptionBudget").await?.since,
            blocker.since
        );
        rig.open_pdb("a-db").await?;
        assert_eq!(rig.done().await?.blockers, []);
        Ok(())
    });
}

#[test]
fn two_pdbs_on_one_pod_are_both_named() {
    run(async {
        let rig = Rig::start().await?;
        rig.pod("db", json!({})).await?;
        rig.add_pdb("db", 0).await?;
        let all = json!({"metadata": {"name": "all"}, "spec": {"minAvailable": 0, "selector": {}}});
        rig.create(kind::PDB, &rig.namespace, all).await?;
        rig.drain();
        assert_eq!(rig.blocker("db", "MultipleBudgets").await?.pdb, "all,db");
        rig.delete(kind::PDB, &rig.namespace, "all").await?;
        rig.done().await.map(drop)
    });
}

#[test]
fn a_webhooks_refusal_is_shown_and_its_retry_after_is_honoured() {
    run(async {
        let rig = Rig::start().await?;
        rig.pod("db", json!({})).await?;
        let (open, is_open) = watch::channel(false);
        let denial =
            json!({"code": 429, "message": "backup running", "details": {"retryAfterSeconds": 3}});
        let verdict = move |_| std::future::ready((!*is_open.borrow()).then(|| denial.clone()));
        rig.webhook("CREATE", "pods/eviction", verdict).await?;
        rig.drain();
        assert!(
            rig.blocker("db", "Webhook")
                .await?
                .message
                .contains("backup running")
        );
        open.send_replace(true);
        rig.done().await?;
        let calls = rig.evictions(2).await?;
        assert!(calls[1].at >= calls[0].at + secs(3), "{calls:#?}");
        Ok(())
    });
}

#[test]
fn throttling_is_told_from_a_pdb_and_its_retry_after_is_honoured() {
    run(async {
        let cluster =
            decant_tests::Cluster::start_with("throttled", &["--enable-priority-and-fairness"]);
        let rig = Rig::with(Guest::own(cluster.await?).await?, |launch| launch).await?;
        let (open, is_open) = watch::channel(false);
        let slow = move |_| allow_once_open(is_open.clone());
        rig.pod("a", json!({})).await?;
        rig.pod("b", json!({})).await?;
        rig.webhook("CREATE", "pods/eviction", slow).await?;
        // A level without shares runs one request at most.
        let flow = |kind, plural| kind::of("flowcontrol.apiserver.k8s.io/v1", kind, plural);
        let limited = json!({
            "nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"},
        });
        let level =
            json!({"metadata": {"name": "tight"}, "spec": {"type": "Limited", "limited": limited}});
        rig.create(
            flow("PriorityLevelConfiguration", "prioritylevelconfigurations"),
            "",
            level,
        )
        .await?;
        let rule = json!({
            "subjects": [{"kind": "Group", "group": {"name": "system:serviceaccounts"}}],
            "resourceRules": [
                {"verbs": ["create"], "apiGroups": [""], "resources": ["pods/eviction"], "namespaces": ["*"]},
            ],
        });
        let spec = json!({"priorityLevelConfiguration": {"name": "tight"}, "matchingPrecedence": 50, "rules": [rule]});
        let schemas = flow("FlowSchema", "flowschemas");
        rig.create(
            schemas,
            "",
            json!({"metadata": {"name": "tight"}, "spec": spec}),
        )
        .await?;
        rig.wait(schemas, "", "tight", |s| {
            s.condition("Dangling")
                .is_some_and(|c| c["status"] == "False")
        })
        .await?;

        rig.drain();
        rig.progress(|progress| progress.blockers.iter().any(|b| b.cause == "Throttled"))
            .await?;
        open.send_replace(true);
        rig.delete(schemas, "", "tight").await?;
        rig.done().await?;
        let calls = rig.evictions(3).await?;
        let first = calls.iter().find(|call| call.code == 429).unwrap();
        let again = calls
            .iter()
            .find(|call| call.name == first.name && call.at > first.at)
            .unwrap();
        assert!(again.at >= first.at + secs(1), "{calls:#?}");
        Ok(())
    });
}

#[test]
fn a_pod_in_a_terminating_namespace_is_left_to_the_namespace_controller() {
    run(async {
        let rig = Rig::start().await?;
        let doomed = format!("{}-doomed", rig.namespace);
        rig.add_namespace(&doomed).await?;
        let mut pod = pod_template("web");
        (pod["metadata"]["name"], pod["spec"]["nodeName"]) = ("web".into(), NODE.into());
        rig.create(kind::POD, &doomed, pod).await?;
        rig.webhook("DELETE", "pods", async |_| {
            Some(json!({"message": "not yet"}))
        })
        .await?;
        rig.delete(kind::NAMESPACE, "", &doomed).await?;
        eventually(
            "admission knows that the namespace is terminating",
            async || {
                let probe = rig.create(
                    kind::SECRET,
                    &doomed,
                    json!({"metadata": {"generateName": "probe"}}),
                );
                ensure!(probe.await.is_err());
                Ok(())
            },
        )
        .await?;
        rig.drain();
        rig.blocker("web", "NamespaceTerminating").await?;
        rig.delete(kind::VALIDATING_WEBHOOK, "", "tenant").await?;
        assert_eq!(rig.done().await?.pods_done, 1);
        Ok(())
    });
}

#[test]
fn a_missing_right_is_named_and_the_drain_goes_on_once_it_is_given() {
    run(async {
        let guest = Guest::lease().await?;
        let roles = kind::CLUSTER_ROLE;
        let name = guest.namespace.clone();
        let rules = |resources| json!({"rules": [{"apiGroups": [""], "resources": resources, "verbs": ["*"]}]});
        let mut role = rules(json!(["nodes"]));
        role["metadata"]["name"] = name.as_str().into();
        guest.create(roles, "", role).await?;
        let binding = json!({
            "metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": name, "name": "weak"}],
        });
        guest
            .create(kind::CLUSTER_ROLE_BINDING, "", binding)
            .await?;
        let kubeconfig = guest.kubeconfig_for(&name, "weak").await?;
        let rig = Rig::with(guest, |launch| launch.flag("--kubeconfig", kubeconfig)).await?;
        rig.pod("web", json!({})).await?;

        rig.give(NodeCommand {
            notice: "cannot be written".into(),
            ..command(NodeIntent::Drain)
        });
        rig.decider
            .report(GUEST, NODE, |report| {
                report.message.contains("nodes/status")
            })
            .await?;
        rig.drain();
        rig.decider
            .report(GUEST, NODE, |report| {
                report.message.contains("cannot watch pods")
            })
            .await?;
        rig.patch(roles, "", &name, rules(json!(["nodes", "pods"])))
            .await?;
        assert!(
            rig.blocker("web", "Forbidden")
                .await?
                .message
                .contains("pods/eviction")
        );
        rig.patch(
            roles,
            "",
            &name,
            rules(json!(["nodes", "pods", "pods/eviction"])),
        )
        .await?;
        rig.give(NodeCommand {
            notice: "cannot be written".into(),
            ..command(NodeIntent::Drain)
        });
        rig.done().await.map(drop)
    });
}

#[test]
fn a_successor_of_the_same_name_is_not_evicted() {
    run(async {
        let rig = Rig::start().await?;
        rig.add_node("other").await?;
        let first = rig.pod("db-0", json!({})).await?;
        let (step, mut steps) = watch::channel("waiting");
        let hold = {
            let step = step.clone();
            move |_| {
                step.send_replace("held");
                let mut steps = step.subscribe();
                async move {
                    steps
                        .wait_for(|step| *step == "replaced")
                        .await
                        .map(|_| None)
                        .unwrap()
                }
            }
        };
        rig.webhook("CREATE", "pods/eviction", hold).await?;
        rig.drain();
        tokio::time::timeout(
            decant_tests::patience(),
            steps.wait_for(|step| *step == "held"),
        )
        .await??;
        rig.remove(kind::POD, &first).await?;
        rig.add_pod("db-0", "other", json!({})).await?;
        rig.wait(kind::POD, &rig.namespace, "db-0", |pod| pod.is("Ready"))
            .await?;
        step.send_replace("replaced");
        assert_eq!(rig.evictions(1).await?[0].code, 409);
        rig.done().await?;
        assert!(
            !rig.get(kind::POD, &rig.namespace, "db-0")
                .await?
                .terminating()
        );
        Ok(())
    });
}

#[test]
fn evictions_run_sixteen_at_a_time_and_a_withdrawal_starts_no_more() {
    run(async {
        let rig = Rig::start().await?;
        let names: Vec<_> = (0..20).map(|n| format!("p{n}")).collect();
        futures::future::try_join_all(names.iter().map(|name| rig.pod(name, json!({})))).await?;
        let (calls, (open, is_open)) = (Arc::new(AtomicUsize::new(0)), watch::channel(false));
        let counter = calls.clone();
        let hold = move |_| {
            counter.fetch_add(1, Relaxed);
            allow_once_open(is_open.clone())
        };
        rig.webhook("CREATE", "pods/eviction", hold).await?;
        rig.drain();
        let sixteen = async || {
            ensure!(calls.load(Relaxed) == 16, "{calls:?} calls");
            Ok(())
        };
        eventually("sixteen evictions are under way", sixteen).await?;
        rig.decider.command(GUEST, NODE, None);
        rig.decider.ask(GUEST, NODE).await?;
        open.send_replace(true);
        stays("no more start", secs(2), sixteen).await
    });
}

#[test]
fn a_lost_link_evicts_nothing_until_the_command_comes_again() {
    run(async {
        let rig = Rig::start().await?;
        rig.protected_pod("db", json!({})).await?;
        rig.drain();
        rig.blocker("db", "DisruptionBudget").await?;
        rig.link.cut();
        assert!(rig.agent.unready().await?.contains("decider: not ready"));
        rig.open_pdb("db").await?;
        rig.wait(kind::PDB, &rig.namespace, "db", |pdb| {
            pdb["status"]["disruptionsAllowed"] == 1
        })
        .await?;
        rig.keeps(&["db"]).await?;
        rig.link.restore();
        rig.done().await.map(drop)
    });
}
