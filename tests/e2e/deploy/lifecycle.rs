//! The charts on an API server, and `decant doctor` beside them. The kubelet's stand-in runs no
//! container, so the programs run beside the cluster, under the charts' ServiceAccounts.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use decant_tests::{
    Cluster, Object, Scenario,
    cluster::kubelet,
    eventually,
    harness::{Launch, Program},
    kind,
    process::Output,
    repository, run,
    tools::Tool,
};
use serde_json::{Value, json};

use super::{CHARTS, chart, copy_of_deploy};
use crate::cli::shows;

const NAMESPACE: &str = "decant-system";
const CRD: &str = "evacuations.decant.dev";

async fn helm(cluster: &Cluster, line: &str, chart: Option<&Path>) -> Result<String> {
    Output::of(
        cluster
            .command(Tool::Helm)?
            .args(line.split(' '))
            .args(chart),
    )
    .await?
    .success()
}

async fn decant(cluster: &Cluster, line: &str) -> Result<Output> {
    let mut command = Program::Cli.command()?;
    Output::of(
        command
            .env("KUBECONFIG", cluster.kubeconfig())
            .args(line.split(' ')),
    )
    .await
}

/// Installs a chart where only pods of the `restricted` level are admitted, and waits for them.
async fn install(cluster: &Cluster, name: &str, namespace: &str, values: &str) -> Result<()> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    cluster
        .create(
            kind::NAMESPACE,
            "",
            json!({"metadata": {"name": namespace, "labels": labels}}),
        )
        .await?;
    helm(
        cluster,
        &format!("install {name} -n {namespace} --set={values}"),
        Some(&chart(name)),
    )
    .await?;
    rolled_out(cluster, namespace).await
}

async fn rolled_out(cluster: &Cluster, namespace: &str) -> Result<()> {
    eventually("the pods run", async || {
        for deployment in cluster.list(kind::DEPLOYMENT, namespace).await? {
            let (status, wanted) = (&deployment["status"], &deployment["spec"]["replicas"]);
            let is_current = status["observedGeneration"] == deployment["metadata"]["generation"];
            ensure!(
                is_current
                    && ["replicas", "updatedReplicas", "readyReplicas"]
                        .iter()
                        .all(|n| status[n] == *wanted),
                "{status}"
            );
        }
        Ok(())
    })
    .await
}

/// The checks of doctor's that found something, as `CHECK SUBJECT: MESSAGE`.
async fn findings(cluster: &Cluster, flags: &str) -> Result<Vec<String>> {
    let answer: Value = serde_json::from_str(
        &decant(cluster, &format!("doctor -ojson {flags}"))
            .await?
            .stdout,
    )?;
    let own = answer.items("/findings").iter().filter(|f| {
        ["cluster", "crds", "pods", "rights", "certificates"].contains(&f.text("/check"))
    });
    Ok(own
        .map(|f| {
            format!(
                "{} {}: {}",
                f.text("/check"),
                f.text("/subject"),
                f.text("/message")
            )
        })
        .collect())
}

async fn doctor_finds(cluster: &Cluster, namespace: &str, expected: &[&str]) -> Result<()> {
    eventually("doctor agrees", async || {
        let found = findings(cluster, &format!("-n{namespace}")).await?;
        ensure!(
            found.len() == expected.len()
                && found.iter().zip(expected).all(|(f, e)| f.starts_with(e)),
            "{found:#?}"
        );
        Ok(())
    })
    .await
}

#[test]
fn the_charts_install_upgrade_let_a_host_drain_and_uninstall() {
    run(async {
        let cluster = &Cluster::start("charts").await?;
        cluster.add_node("host-1").await?;
        doctor_finds(
            cluster,
            NAMESPACE,
            &[
                "crds evacuations",
                "crds evacuationpolicies",
                "pods",
                "rights",
            ],
        )
        .await?;
        install(cluster, "decant", NAMESPACE, "").await?;
        ensure!(
            !cluster.list(kind::ADMISSION_POLICY, "").await?.is_empty(),
            "no fence"
        );
        let missing = [
            "certificates decant-actuator-guest-tls",
            "certificates decant-actuator-infra-tls",
        ];
        doctor_finds(cluster, NAMESPACE, &missing).await?;

        let deployment = cluster
            .get(kind::DEPLOYMENT, NAMESPACE, "decant-decider")
            .await?;
        let args = deployment
            .items("/spec/template/spec/containers/0/args")
            .iter();
        let args: Vec<_> = args
            .map(|arg| arg.text("").to_owned())
            .filter(|arg| !arg.starts_with("--advertise"))
            .collect();
        let kubeconfig = cluster.kubeconfig_for(NAMESPACE, "decant-decider").await?;
        let mut decider = Launch::new(Program::Decider, &args)?
            .flag("--kubeconfig", kubeconfig)
            .start()?;
        decider.ready().await?;
        doctor_finds(cluster, NAMESPACE, &[]).await?;
        drop(decider);

        for (name, identity, values) in [
            ("decant-infra", "infra/east", "infra=east"),
            ("decant-guest", "guest/a/b", "guest=a/b"),
        ] {
            install(cluster, name, name, values).await?;
            doctor_finds(cluster, name, &["certificates decant-tls"]).await?;
            let secret = decant(cluster, &format!("enrol {identity} --secret decant-tls"))
                .await?
                .success()?;
            cluster
                .create(kind::SECRET, name, serde_saphyr::from_str(&secret)?)
                .await?;
            doctor_finds(cluster, name, &[]).await?;
            helm(
                cluster,
                &format!("upgrade {name} -n {name} --reuse-values --set=replicas=1"),
                Some(&chart(name)),
            )
            .await?;
        }

        let binding = "decant-system:decant-actuator-guest";
        cluster
            .delete(kind::CLUSTER_ROLE_BINDING, "", binding)
            .await?;
        doctor_finds(
            cluster,
            NAMESPACE,
            &["rights decant-actuator-guest: may not get secrets"],
        )
        .await?;
        let next = copy_of_deploy().await?;
        for file in fs::read_dir(next.path().join("deploy/charts/decant/definitions"))? {
            let path = file?.path();
            let mut crd: Value = serde_saphyr::from_str(&fs::read_to_string(&path)?)?;
            crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] =
                "the next release".into();
            fs::write(path, crd.to_string())?;
        }
        let upgrade = "upgrade decant -n decant-system --set=image.tag=next,decider.service.type=LoadBalancer,decider.passthrough.host=decant.example";
        helm(
            cluster,
            upgrade,
            Some(&next.path().join("deploy/charts/decant")),
        )
        .await?;
        rolled_out(cluster, NAMESPACE).await?;
        ensure!(
            cluster
                .get(kind::CRD, "", CRD)
                .await?
                .to_string()
                .contains("the next release")
        );
        doctor_finds(cluster, NAMESPACE, &[]).await?;

        // Every replica is on this host, and two of the Deployments have only one.
        cluster.add_node("host-2").await?;
        cluster
            .patch(
                kind::NODE,
                "",
                "host-1",
                json!({"spec": {"taints": [{"key": "gone", "effect": "NoSchedule"}]}}),
            )
            .await?;
        cluster.kubectl(&["drain", "host-1"]).await?.success()?;

        for (name, namespace) in CHARTS.into_iter().zip([NAMESPACE, CHARTS[1], CHARTS[2]]) {
            helm(cluster, &format!("uninstall {name} -n {namespace}"), None).await?;
        }
        for kind in [
            kind::ADMISSION_POLICY,
            kind::ADMISSION_POLICY_BINDING,
            kind::DEPLOYMENT,
            kind::PDB,
        ] {
            ensure!(
                cluster.list(kind, "").await?.is_empty(),
                "a {} is left",
                kind.kind
            );
        }
        ensure!(!cluster.get(kind::CRD, "", CRD).await?.terminating());
        // The records were kept, and a new release takes them over.
        helm(
            cluster,
            "install decant -n decant-system --set=fence.enabled=false,clusterApi.enabled=false,guest.enabled=false",
            Some(&chart("decant")),
        )
        .await?;
        // The rights on Machines are missed only where there are Machines.
        doctor_finds(cluster, NAMESPACE, &[]).await?;
        cluster
            .install_crds(&[&repository().join("tests/crds")])
            .await?;
        doctor_finds(
            cluster,
            NAMESPACE,
            &["rights decant-decider: may not list machines"],
        )
        .await?;
        helm(cluster, "uninstall decant -n decant-system", None).await?;
        for name in CHARTS {
            let manifest = repository().join(format!("deploy/manifests/{name}.yaml"));
            cluster
                .kubectl(&[
                    "apply",
                    "--dry-run=server",
                    "-f",
                    &manifest.to_string_lossy(),
                ])
                .await?
                .success()?;
        }
        Ok(())
    })
}

#[test]
fn the_last_healthy_replica_is_evicted_while_the_other_is_unready_or_has_no_host() {
    run(async {
        let cluster = &Cluster::start("budgets").await?;
        cluster.add_node("host-1").await?;
        install(cluster, "decant", NAMESPACE, "").await?;
        let selector = "labelSelector=app.kubernetes.io/component=decider";
        let pods = cluster.select(kind::POD, NAMESPACE, selector).await?;
        let (broken, healthy) = (pods[0].name(), pods[1].name());
        let unready = json!({"metadata": {"annotations": {kubelet::READY: "false"}}});
        cluster.patch(kind::POD, NAMESPACE, broken, unready).await?;
        cluster
            .wait(kind::PDB, NAMESPACE, "decant-decider", |pdb| {
                pdb["status"]["currentHealthy"] == 1
            })
            .await?;

        // On a cordoned host no replacement can run, so none of these makes room for the next.
        cluster.set_cordon("host-1", true).await?;
        for name in [healthy, broken] {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            let path = kind::POD.path(NAMESPACE, &format!("{name}/eviction"));
            cluster.call("POST", &path, &eviction).await?;
        }
        cluster.kubectl(&["drain", "host-1"]).await?.success()?;
        Ok(())
    })
}

#[test]
fn a_rollout_parts_replicas_that_share_a_host() {
    run(async {
        let cluster = &Cluster::start("rollouts").await?;
        cluster.add_node("host-1").await?;
        install(cluster, "decant", NAMESPACE, "").await?;
        // Old pods take a while to go, and count against their host meanwhile.
        let slow = json!({"metadata": {"annotations": {kubelet::EXIT: "never"}}});
        for pod in cluster.list(kind::POD, NAMESPACE).await? {
            cluster
                .patch(kind::POD, NAMESPACE, pod.name(), slow.clone())
                .await?;
        }
        cluster.add_node("host-2").await?;
        let upgrade = "upgrade decant -n decant-system --set=image.tag=next";
        helm(cluster, upgrade, Some(&chart("decant"))).await?;
        rolled_out(cluster, NAMESPACE).await?;
        for host in ["host-1", "host-2"] {
            let mut pods = cluster.pods_on(host).await?;
            pods.retain(|pod| !pod.terminating());
            let mut programs: Vec<_> = pods
                .iter()
                .map(|pod| pod.text("/spec/containers/0/name"))
                .collect();
            programs.sort_unstable();
            assert_eq!(
                programs,
                ["actuator-guest", "actuator-infra", "decider"],
                "{host}"
            );
        }
        Ok(())
    })
}

#[test]
fn doctor_misses_the_rights_for_maintenances_and_fails_once_there_is_one() {
    run(async {
        let cluster = &Cluster::start("maintenance-rights").await?;
        cluster.add_node("host-1").await?;
        install(cluster, "decant", NAMESPACE, "guest.enabled=false").await?;
        let says = async |errors: &[bool]| {
            eventually("doctor agrees", async || {
                let answer: Value =
                    serde_json::from_str(&decant(cluster, "doctor -ojson").await?.stdout)?;
                let found = answer
                    .items("/findings")
                    .iter()
                    .filter(|it| it["check"] == "maintenance");
                ensure!(
                    found
                        .clone()
                        .all(|it| it.text("/fix").contains("maintenance.enabled=true"))
                );
                ensure!(
                    found
                        .map(|it| it["error"] == true)
                        .eq(errors.iter().copied()),
                    "{answer}"
                );
                Ok(())
            })
            .await
        };
        says(&[false]).await?;
        let example = repository().join("deploy/examples/patch-and-reboot.yaml");
        cluster.apply(&fs::read_to_string(example)?).await?;
        says(&[true]).await?;

        let upgrade =
            "upgrade decant -n decant-system --reuse-values --set=maintenance.enabled=true";
        let narrowed = format!("{upgrade},infra.watchNamespaces={{a}}");
        let refusal = helm(cluster, &narrowed, Some(&chart("decant")))
            .await
            .unwrap_err();
        ensure!(
            format!("{refusal:#}").contains("leave watchNamespaces empty"),
            "{refusal:#}"
        );
        helm(cluster, upgrade, Some(&chart("decant"))).await?;
        says(&[]).await
    });
}

#[test]
fn doctor_passes_on_the_deciders_findings_with_their_fixes() {
    run(async {
        let mut s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("web")]).await?;
        eventually("doctor misses the guest's agent", async || {
            let answer: Value =
                serde_json::from_str(&s.decant(&["doctor", "-ojson"]).await?.stdout)?;
            let is_it = |f: &Value| {
                f["check"] == "agents"
                    && f.text("/subject").contains("absent")
                    && !f.text("/fix").is_empty()
            };
            ensure!(answer.items("/findings").iter().any(is_it), "{answer}");
            Ok(())
        })
        .await?;
        s.infra_agent.kill().await?;
        eventually("doctor fails without the infra actuator", async || {
            let output = Output::of(s.install.cli(s.decider.addr())?.arg("doctor")).await?;
            shows(output, 3, &["ok decider", "error agents", "fix:"]).map(drop)
        })
        .await
    })
}
