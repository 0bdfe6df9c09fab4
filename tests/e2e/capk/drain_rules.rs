//! MachineDrainRules, from the management cluster to the guest's pods.

use decant_proto::v1::PlanRequest;
use decant_tests::{Object, eventually, kind, kubevirt::Vm, run};
use serde_json::json;

use super::*;

const RULE: kind::Kind = kind::of(
    "cluster.x-k8s.io/v1beta2",
    "MachineDrainRule",
    "machinedrainrules",
);
const CLUSTER: kind::Kind = kind::of("cluster.x-k8s.io/v1beta2", "Cluster", "clusters");

#[test]
fn a_drain_and_its_plan_follow_the_rules_and_a_change_applies_at_once() {
    run(async {
        let s = scenario(json!({"onDrainTimeout": "Hold"})).await?;
        let (capk, guest) = (fenced(&s, Release::Main).await?, s.guest());
        capk.add(Vm::new("a").not_migratable()).await?;
        let labels = json!({"labels": {"tier": "gold"}});
        capk.edit_machine("a", labels.clone()).await?;
        s.infra
            .ensure(
                CLUSTER,
                &s.namespace,
                json!({"metadata": {"name": guest.name}}),
            )
            .await?;
        let metadata = json!({"metadata": labels});
        s.infra
            .patch(CLUSTER, &s.namespace, &guest.name, metadata.clone())
            .await?;
        guest
            .patch(kind::NAMESPACE, "", &guest.namespace, metadata)
            .await?;
        s.synced().await?;

        let tier = |tier| json!({"matchLabels": {"tier": tier}});
        let add_rule = async |app: &str, drain: Value, of_cluster| {
            let spec = json!({
                "drain": drain,
                "machines": [{"selector": tier("gold"), "clusterSelector": tier(of_cluster)}],
                "pods": [{"selector": {"matchLabels": {"app": app}}, "namespaceSelector": tier("gold")}],
            });
            s.infra
                .create(
                    RULE,
                    &s.namespace,
                    json!({"metadata": {"name": app}, "spec": spec}),
                )
                .await?;
            guest.add_pod(app, "a", json!({})).await
        };
        add_rule("job", json!({"behavior": "WaitCompleted"}), "gold").await?;
        add_rule("monitor", json!({"behavior": "Skip"}), "gold").await?;
        add_rule(
            "storage",
            json!({"behavior": "Drain", "order": 100}),
            "gold",
        )
        .await?;
        add_rule("web", json!({"behavior": "Skip"}), "silver").await?;
        eventually("the plan follows the rules", async || {
            let request = PlanRequest {
                hosts: vec![s.hosts[0].clone()],
            };
            let plan = s.api().await?.plan(request).await?.into_inner();
            let drain = plan.vms[0].drain.clone().unwrap_or_default();
            anyhow::ensure!(
                (drain.pods_left, drain.blockers.len()) == (3, 1),
                "{drain:?}"
            );
            Ok(())
        })
        .await?;

        s.mark_host(0).await?;
        let waits = |e: &Value| {
            e["status"]["drain"]["podsDone"] == 1
                && e.text("/status/drain/blockers/0/message")
                    .contains("MachineDrainRule job")
        };
        s.wait_for("a", waits).await?;
        let pods = guest.pods_on("a").await?;
        let running: Vec<_> = pods
            .iter()
            .filter(|pod| !pod.terminating())
            .map(Object::name)
            .collect();
        assert_eq!(running, ["job", "monitor", "storage"]);

        s.infra.delete(RULE, &s.namespace, "job").await?;
        capk.beside(s.reaches("a", "Restarted/Recovered")).await?;
        let left = &s.journal().deletions[0].pods;
        assert!(left.len() == 1 && left[0].ends_with("monitor"), "{left:?}");
        Ok(())
    });
}
