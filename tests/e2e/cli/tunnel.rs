//! Finding the decider through a kubeconfig. The port-forward itself needs a kubelet: see `nodes/`.

use std::fs;

use decant_tests::{
    Scenario,
    harness::Program,
    kind,
    process::{Output, Port, scratch},
    run,
};
use serde_json::{Value, json};

use super::shows;

#[test]
fn the_cluster_of_the_enrolment_is_remembered_and_a_missing_decider_is_explained() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let (home, closed) = (scratch()?, Port::reserve()?);
        let namespace = &s.install.namespace;
        let file = home.path().join("kubeconfig");
        let mut config: Value = serde_json::from_slice(&fs::read(s.infra.kubeconfig())?)?;
        let management = config["current-context"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        fs::write(&file, config.to_string())?;
        let decant = async |line: &str| {
            let mut decant = Program::Cli.command()?;
            decant.env("HOME", home.path()).current_dir(&home);
            Output::of(decant.args(line.split(' '))).await
        };
        let enrol = format!("enrol operator/ann --kubeconfig kubeconfig -n {namespace}");
        shows(decant(&enrol).await?, 0, &["of the context", &management])?;

        // The operator turns to another cluster, to drain its hosts.
        let elsewhere =
            json!({"name": "elsewhere", "cluster": {"server": format!("http://{closed}")}});
        config["clusters"] = json!([config["clusters"][0], elsewhere]);
        let context =
            json!({"name": "elsewhere", "context": {"cluster": "elsewhere", "user": management}});
        config["contexts"] = json!([config["contexts"][0], context]);
        config["current-context"] = "elsewhere".into();
        fs::write(&file, config.to_string())?;
        shows(
            decant("status").await?,
            5,
            &[namespace, "has no pod of the decider"],
        )?;
        shows(
            decant("status --kubeconfig kubeconfig").await?,
            5,
            &["cannot list", "refused"],
        )?;
        shows(
            decant("status --context elsewhere").await?,
            5,
            &["cannot list", "refused"],
        )?;
        shows(decant("status --context nowhere").await?, 5, &["nowhere"])?;

        let labels =
            json!({"app.kubernetes.io/name": "decant", "app.kubernetes.io/component": "decider"});
        let spec =
            json!({"nodeSelector": {"no": "host"}, "containers": [{"name": "a", "image": "none"}]});
        let pod = json!({"metadata": {"name": "decider-1", "labels": labels}, "spec": spec});
        s.infra.create(kind::POD, namespace, pod).await?;
        shows(decant("status").await?, 5, &["decider-1 (Unschedulable"])?;

        let direct = format!("status --decider {}", s.decider.addr());
        shows(decant(&direct).await?, 0, &[&s.hosts[0]]).map(drop)
    })
}
