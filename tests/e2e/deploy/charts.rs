//! What the charts render, with no cluster.

use anyhow::{Context, ensure};
use decant_tests::{
    Object,
    process::{Output, command},
    run,
    tools::Tool,
};

use super::{CHARTS, chart, copy_of_deploy, of_kind, render};

#[test]
fn each_chart_lints_and_has_narrow_rights_probes_and_requests() {
    run(async {
        for name in CHARTS {
            Output::of(
                Tool::Helm
                    .command()?
                    .args(["lint", "--strict"])
                    .arg(chart(name)),
            )
            .await?
            .success()?;
            let objects = render(&chart(name), "").await?;
            let roles = of_kind(&objects, "Role").chain(of_kind(&objects, "ClusterRole"));
            let rules: Vec<_> = roles.flat_map(|role| role.items("/rules")).collect();
            ensure!(
                !rules.is_empty() && rules.iter().all(|rule| !rule.to_string().contains('*')),
                "{name}"
            );
            let pods: Vec<_> = of_kind(&objects, "Deployment")
                .map(|d| &d["spec"]["template"]["spec"])
                .collect();
            ensure!(
                !pods.is_empty() && pods.len() == of_kind(&objects, "PodDisruptionBudget").count(),
                "{name}"
            );
            for pod in pods {
                for field in [
                    "/containers/0/livenessProbe",
                    "/containers/0/readinessProbe",
                    "/containers/0/resources/requests/memory",
                    "/containers/0/securityContext/runAsGroup",
                ] {
                    ensure!(pod.pointer(field).is_some(), "{name} lacks {field}");
                }
            }
        }
        Ok(())
    })
}

#[test]
fn a_chart_needs_no_link_and_nothing_outside_its_folder() {
    run(async {
        // As Flux takes it from Git.
        let copy = copy_of_deploy().await?;
        let mut find = command("find");
        Output::of(find.arg(copy.path()).args(["-type", "l", "-delete"]))
            .await?
            .success()?;
        for name in CHARTS {
            let alone = copy.path().join(name);
            std::fs::rename(copy.path().join("deploy/charts").join(name), &alone)?;
            ensure!(
                render(&alone, "").await? == render(&chart(name), "").await?,
                "{name}"
            );
        }
        let alone = copy.path().join("decant");
        ensure!(of_kind(&render(&alone, "").await?, "CustomResourceDefinition").count() > 1);
        std::fs::remove_dir_all(alone.join("definitions"))?;
        let refusal = render(&alone, "")
            .await
            .err()
            .context("no CRDs, and no word of it")?;
        ensure!(
            refusal.to_string().contains("lacks definitions/"),
            "{refusal}"
        );
        Ok(())
    })
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    run(async {
        for (name, values, part) in [
            ("decant", "decider.replicaCount=3", "replicaCount"),
            ("decant", "image.digest=latest", "digest"),
            (
                "decant",
                "decider.passthrough.host=a.example,decider.passthrough.kind=TLSRoute",
                "parentRefs",
            ),
            ("decant-infra", "watchNamespaces={*}", "watchNamespaces"),
            ("decant-guest", "guest=no-namespace", "no-namespace"),
        ] {
            let refusal = render(&chart(name), values).await.err().context(values)?;
            ensure!(refusal.to_string().contains(part), "{refusal}");
        }
        Ok(())
    })
}

#[test]
fn an_infra_actuator_for_some_namespaces_gets_nothing_cluster_wide() {
    run(async {
        let objects = render(&chart("decant-infra"), "watchNamespaces={a,b}").await?;
        ensure!(objects.iter().all(|object| !object.namespace().is_empty()));
        let roles: Vec<_> = of_kind(&objects, "RoleBinding")
            .map(Object::namespace)
            .collect();
        ensure!(roles.contains(&"a") && roles.contains(&"b"), "{roles:?}");
        Ok(())
    })
}

#[test]
fn passthrough_routes_a_host_that_the_deciders_certificate_names() {
    run(async {
        for kind in ["Ingress", "Route", "TLSRoute"] {
            let values = [
                "host=decant.example",
                &format!("kind={kind}"),
                "parentRefs[0].name=edge",
            ];
            let values = values
                .map(|value| format!("decider.passthrough.{value}"))
                .join(",");
            let objects = render(&chart("decant"), &values).await?;
            let route = of_kind(&objects, kind).next().context(kind)?["spec"].to_string();
            ensure!(
                route.contains("decant.example") && route.contains("decant-decider"),
                "{route}"
            );
            ensure!(
                of_kind(&objects, "Deployment")
                    .any(|d| d.to_string().contains("--dns-name=decant.example"))
            );
        }
        Ok(())
    })
}

#[test]
fn a_decider_with_certificates_from_elsewhere_has_no_right_to_secrets() {
    run(async {
        let objects = render(&chart("decant"), "tls.builtIn=false,guest.enabled=false").await?;
        let text = serde_json::to_string(&objects)?;
        ensure!(
            text.contains("decant-decider-tls")
                && !text.contains("--issue")
                && !text.contains("\"secrets\"")
        );
        Ok(())
    })
}
