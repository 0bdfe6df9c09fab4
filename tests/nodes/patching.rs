//! The example that patches and reboots hosts, on the hosts that Decant itself runs on.
//!
//! Its two commands only leave a line in the host's `/var/log`. The test plays the firmware: it
//! boots a host again that has asked for that.

use std::fs;

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Object, eventually, kind,
    kubevirt::Vm,
    nodes::{IMAGE, Node},
    run,
};
use serde_json::{Value, json};

use crate::world::{HOSTS, NAMESPACE, World, script};

const EXAMPLE: &str = "deploy/examples/patch-and-reboot.yaml";
const ONCE: &str = "PATCH\nREBOOT\n";

fn make_harmless(w: &World) -> Result<()> {
    let path = w.checkout().join(EXAMPLE);
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(&path)?)?;
    let container = objects
        .iter_mut()
        .find_map(|it| it.pointer_mut("/spec/template/spec/containers/0"))
        .context("no DaemonSet")?;
    container["image"] = IMAGE.into();
    for name in ["PATCH", "REBOOT"] {
        let mut env = container["env"].as_array_mut().into_iter().flatten();
        let variable = env.find(|it| it["name"] == name).context(name)?;
        variable["value"] = format!("echo {name} >>/var/log/commands").into();
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    Ok(fs::write(path, list.to_string())?)
}

fn commands(host: &Node) -> String {
    fs::read_to_string(host.var_log().join("commands")).unwrap_or_default()
}

/// What the example's pods have printed on a host.
fn output(host: &Node) -> Result<String> {
    let pods = fs::read_dir(host.var_log().join("pods"))?.flatten();
    let files = pods.filter_map(|pod| fs::read_dir(pod.path().join("patch")).ok());
    let logs = files
        .flatten()
        .flatten()
        .map(|file| fs::read_to_string(file.path()));
    Ok(logs.flatten().collect())
}

#[test]
fn the_example_reboots_each_host_once_and_leaves_nothing_behind() {
    run(async {
        let mut w = World::get().await?;
        w.wait_spread().await?;
        w.pool.add_vm(Vm::new("rolled").labelled("absent")).await?;
        make_harmless(&w)?;
        let lines = script("docs/patching.md", "## With a DaemonSet")?;
        let mut roll = w.start_script("patching", &lines)?;

        let mut pending = vec![0, 1];
        let mut old_boot = String::new();
        while !pending.is_empty() {
            let host = eventually("a host asks for its reboot", async || {
                roll.ensure_running()?;
                let asks = pending
                    .iter()
                    .find(|host| commands(&w.hosts[**host]) == ONCE);
                let all = w
                    .run("kubectl get hostmaintenances -o jsonpath={..status.hosts}")
                    .await?;
                asks.copied()
                    .with_context(|| format!("{all} {:?}", w.hosts.each_ref().map(output)))
            })
            .await?;
            pending.retain(|it| *it != host);
            let pods = w.cluster().pods_on(HOSTS[host]).await?;
            let left = pods.iter().filter(|pod| !pod.finished());
            assert_eq!(
                Vec::from_iter(left.map(Object::namespace)),
                ["decant-patching"]
            );
            assert!(!w.cluster().is_cordoned(HOSTS[1 - host]).await?);
            if host == 0 {
                let node = w.cluster().get(kind::NODE, "", HOSTS[0]).await?;
                old_boot = node.text("/status/nodeInfo/bootID").to_owned();
            }
            w.hosts[host].pull_plug().await?;
            w.hosts[host].boot().await?;
        }
        roll.succeeds().await?;
        assert!(
            w.pool
                .journal()
                .deletions
                .iter()
                .all(|it| it.vm != "rolled")
        );
        for host in HOSTS {
            let mut node = w.cluster().get(kind::NODE, "", host).await?;
            node["metadata"]["managedFields"].take();
            let own = json!([node["metadata"], node["spec"]]).to_string();
            let own = own.replace("sandbox.decant.dev/", "");
            ensure!(
                !own.contains("decant.dev/") && !own.contains("unschedulable"),
                "{own}"
            );
        }

        // As if Decant were down, and so had not removed the label after the reboot.
        let no_pods = async || {
            eventually("the example has no pod", async || {
                ensure!(
                    w.cluster()
                        .list(kind::POD, "decant-patching")
                        .await?
                        .is_empty()
                );
                Ok(())
            })
            .await
        };
        no_pods().await?;
        let refusals = || anyhow::Ok(output(&w.hosts[0])?.matches("is not due").count());
        let before = refusals()?;
        let signal = async |label: Option<&str>, boot: Option<&str>| {
            let patch = json!({"metadata": {
                "labels": {"decant.dev/maintenance": label},
                "annotations": {"decant.dev/maintenance-boot-id": boot},
            }});
            w.cluster().patch(kind::NODE, "", HOSTS[0], patch).await
        };
        signal(Some("empty"), Some(&old_boot)).await?;
        eventually("the pod finds that its boot is not due", async || {
            ensure!(refusals()? > before);
            Ok(())
        })
        .await?;
        assert_eq!(w.hosts.each_ref().map(commands), [ONCE; 2]);
        signal(None, None).await?;

        w.remove_vm("rolled").await?;
        w.run(&format!(
            "kubectl delete --wait=false -f {EXAMPLE}; kubectl -n {NAMESPACE} rollout restart deployment"
        ))
        .await?;
        w.wait_spread().await
    })
}
