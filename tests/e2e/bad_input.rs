//! Mistakes get one line with the cause and the fix, and never stop the rest.

use anyhow::{Result, ensure};
use decant_tests::{
    Guest, Scenario,
    cluster::refusal,
    eventually,
    harness::{Install, Launch, Program, Proxy, Service},
    kind,
    kubevirt::{Infra, Pool},
    process::{Output, Port, scratch},
    run,
};
use serde_json::json;

#[track_caller]
fn assert_one_line(output: &Output, words: &[&str]) {
    assert!(matches!(output.code, Some(1 | 2)), "{output:?}");
    assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    for word in words {
        assert!(output.stderr.contains(word), "{word} is not in {output:?}");
    }
}

/// A service with all that it needs but a kubeconfig.
fn launch(program: Program, decider: &Port) -> Result<Launch> {
    let launch = Launch::new(program, &["--plaintext".into()])?;
    let decider = format!("--decider={decider}");
    Ok(match program {
        Program::InfraActuator => launch.args([&decider, "--infra=infra"]),
        Program::GuestActuator => launch.args([&decider, "--guest=tenant/shop"]),
        _ => launch,
    })
}

#[test]
fn a_wrong_flag_is_one_line_with_the_right_one() {
    run(async {
        for program in Program::SERVICES {
            let output = launch(program, &Port::reserve()?)?
                .args(["--kubeconfg=x"])
                .output()
                .await?;
            assert_one_line(&output, &["--kubeconfg", "--kubeconfig"]);
        }
        Ok(())
    });
}

#[test]
fn an_unreadable_kubeconfig_is_one_line_that_names_it() {
    run(async {
        let folder = scratch()?;
        std::fs::write(folder.path().join("garbled"), "clusters: [\n  {{\n")?;
        for program in Program::SERVICES {
            for file in ["absent", "garbled"] {
                let launch = launch(program, &Port::reserve()?)?
                    .flag("--kubeconfig", folder.path().join(file));
                assert_one_line(&launch.output().await?, &[file, "--kubeconfig"]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_missing_crd_is_one_line_that_says_how_to_install_it() {
    run(async {
        let bare = Guest::lease().await?;
        let launch =
            launch(Program::Decider, &Port::reserve()?)?.flag("--namespace", &bare.namespace);
        let output = launch
            .flag("--kubeconfig", bare.kubeconfig())
            .output()
            .await?;
        assert_one_line(&output, &["decant.dev", "deploy/crds"]);
        Ok(())
    });
}

#[test]
fn an_invalid_policy_is_refused_by_its_crd() {
    run(async {
        let infra = Infra::shared().await?;
        Install::new(&infra, "invalid-policies").await?;
        let path = format!("{}?dryRun=All", kind::POLICY.path("", ""));
        let submit = async |spec| {
            let (version, name) = (kind::POLICY.api_version, json!({"name": "tried"}));
            let policy = json!({"apiVersion": version, "kind": kind::POLICY.kind, "metadata": name, "spec": spec});
            infra.call("POST", &path, &policy).await
        };
        submit(json!({"timeouts": {"drain": "1h30m", "stall": "2d"}, "maxUnavailable": "10%"}))
            .await?;
        for (spec, hint) in [
            (json!({"timeouts": {"drain": 600}}), "unit"),
            (json!({"timeouts": {"drain": "600"}}), "unit"),
            (json!({"timeouts": {"migration": "-5m"}}), "unit"),
            (json!({"onDrainTimeout": "Wait"}), "Hold"),
            (json!({"mode": "observe"}), "Observe"),
            (json!({"maxUnavailable": 0}), "1 or more"),
            (json!({"maxUnavailable": "120%"}), "100%"),
            (json!({"guests": ["shop"]}), "guests"),
            (
                json!({"restartSchedules": [{"start": "25:00", "end": "04:00"}]}),
                "start",
            ),
        ] {
            let error = submit(spec).await.unwrap_err();
            assert!(
                refusal(&error).is_some_and(|s| s.code == 422 && s.message.contains(hint)),
                "{error:#}"
            );
        }
        Ok(())
    });
}

async fn reports(service: &Service, name: &str) -> Result<()> {
    eventually(&format!("{name} is reported"), async || {
        ensure!(
            service
                .log()
                .lines()
                .any(|line| line.contains(name) && line.contains("WARN"))
        );
        Ok(())
    })
    .await
}

#[test]
fn a_malformed_object_is_reported_and_skipped() {
    run(async {
        let infra = Infra::start_without_schemas().await?;
        let mut s = Scenario::setup()
            .guests(0)
            .with_pool(Pool::new(&infra, 2).await?)
            .start()
            .await?;
        infra
            .update(kind::CRD, "", "evacuations.decant.dev", |crd| {
                crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
                    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
                crd["spec"]["versions"][0]["selectableFields"] = json!([]);
            })
            .await?;
        let record = json!({"metadata": {"name": "broken-record"}, "spec": {"vmi": 7}});
        eventually("the schema is gone", async || {
            infra
                .create(kind::EVACUATION, &s.install.namespace, record.clone())
                .await
        })
        .await?;
        let vmi =
            json!({"metadata": {"name": "broken-vmi"}, "spec": {"evictionStrategy": ["External"]}});
        infra.create(kind::VMI, &s.namespace, vmi).await?;
        reports(&s.decider, "broken-record").await?;
        reports(&s.infra_agent, "broken-vmi").await?;

        // The first VM comes through the watches that met them, and the second through new lists.
        for vm in ["a", "b"] {
            s.add([s.vm(vm)]).await?;
            s.evict(vm).await?;
            s.reaches(vm, "Migrated").await?;
            for service in [&mut s.infra_agent, &mut s.decider] {
                service.terminate().await?;
                service.restart().await?;
            }
        }
        Ok(())
    });
}

#[test]
fn an_unreachable_decider_is_retried_while_readyz_says_so() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        for (agent, link) in [
            (&mut s.infra_agent, &s.infra_link),
            (&mut s.guest_agents[0], &s.guest_links[0]),
        ] {
            link.cut();
            let why = agent.unready().await?;
            assert!(why.contains("decider"), "{why}");
            assert_eq!(agent.get("/healthz").await?.0, 200);
            link.restore();
            agent.ready().await?;
        }
        s.synced().await
    });
}

#[test]
fn an_unreachable_api_server_is_retried_while_readyz_says_so() {
    run(async {
        let infra = Infra::shared().await?;
        let pool = Pool::new(&infra, 1).await?;
        let install = Install::new(&infra, &format!("{}-decant", pool.namespace)).await?;
        let link = Proxy::to(infra.addr()).await?;
        link.cut();
        let through = async |program| {
            link.kubeconfig(
                &install
                    .kubeconfig(program, &infra, &install.namespace)
                    .await?,
            )
        };
        let decider = install
            .decider()
            .await?
            .flag("--kubeconfig", through(Program::Decider).await?)
            .start()?;
        let actuator = install
            .infra_actuator("infra", &pool, decider.addr())
            .await?;
        let mut services = [
            decider,
            actuator
                .flag("--kubeconfig", through(Program::InfraActuator).await?)
                .start()?,
        ];
        for service in &services {
            service.unready().await?;
        }
        link.restore();
        for service in &mut services {
            service.ready().await?;
        }
        Ok(())
    });
}
