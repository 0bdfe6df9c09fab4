//! The README's install, and an upgrade to a release.

use std::{fs, net::IpAddr};

use anyhow::{Context, ensure};
use decant_tests::{
    Object, eventually,
    kubevirt::{Migration, Vm},
    nodes::REGISTRY,
    run,
};

use crate::world::{HOSTS, NAMESPACE, World};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn the_readme_installs_pods_that_run_unprivileged_on_either_ip_family() {
    run(async {
        let w = World::get().await?;
        let report: Vec<_> = w
            .installation
            .lines()
            .map(str::split_whitespace)
            .map(Vec::from_iter)
            .collect();
        for check in ["pods", "rights", "certificates", "decider", "agents"] {
            ensure!(report.contains(&vec!["ok", check]), "{}", w.installation);
        }
        w.wait_spread().await?;
        for pod in w.pods().await? {
            let address: IpAddr = pod.text("/status/podIP").parse()?;
            assert_eq!(address.is_ipv6(), pod.text("/spec/nodeName") == HOSTS[1]);
            assert!(pod.text("/spec/containers/0/image").contains("@sha256:"));
            assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
        }

        // The nodes' processes show in our /proc too.
        let statuses = fs::read_dir("/proc")?
            .flatten()
            .map(|it| it.path().join("status"));
        let mut ours: Vec<_> = statuses
            .filter_map(|file| fs::read_to_string(file).ok())
            .collect();
        ours.retain(|it| {
            it.starts_with("Name:\tdecant-dec") || it.starts_with("Name:\tdecant-act")
        });
        assert_eq!(ours.len(), 6);
        for status in ours {
            for line in [
                "Uid:\t65532\t",
                "Gid:\t65532\t",
                "CapEff:\t0000000000000000",
                "Seccomp:\t2",
            ] {
                ensure!(status.contains(line), "no {line:?} in {status}");
            }
        }
        Ok(())
    })
}

#[test]
fn an_upgrade_to_a_release_replaces_every_pod_under_a_migration_and_a_wait() {
    run(async {
        let w = World::get().await?;
        let before = w.pods().await?;
        // The new image must differ, or nothing would be replaced.
        fs::write(w.checkout().join("LICENSE"), "the next release")?;
        w.run(&format!(
            "deploy/release.sh v{VERSION} {REGISTRY}/Owner ../release"
        ))
        .await?;
        let unpacked = w
            .run("cd ../release; sha256sum --check --quiet SHA256SUMS; tar -xzf decant-v*.tar.gz; PATH=$PWD:$PATH kubectl decant --version")
            .await?;
        assert_eq!(unpacked.trim(), format!("decant {VERSION}"));

        let vm = Vm::new("upgraded")
            .labelled("absent")
            .migration(Migration::HANGS);
        w.pool.add_vm(vm).await?;
        w.pool.evict("upgraded").await?;
        let deadline = w.reaches("upgraded", "Migrating").await?["status"]["deadline"].clone();
        let mut wait = w.start_script("wait", &format!("decant wait {} --for idle", HOSTS[0]))?;

        let chart =
            format!("oci://{REGISTRY}/owner/charts/decant --version {VERSION} --plain-http");
        w.run(&format!("helm upgrade decant {chart} -n {NAMESPACE}"))
            .await?;
        let image = eventually("every pod is new", async || {
            let pods = w.pods().await?;
            ensure!(
                pods.iter()
                    .all(|pod| before.iter().all(|old| old.uid() != pod.uid()))
            );
            Ok(pods
                .first()
                .context("no pod")?
                .text("/spec/containers/0/image")
                .to_owned())
        })
        .await?;
        w.wait_spread().await?;
        assert!(
            image.starts_with(&format!("{REGISTRY}/owner/decant@sha256:")),
            "{image}"
        );
        assert!(fs::read_to_string(w.checkout().join("../release/decant.yaml"))?.contains(&image));

        assert_eq!(
            w.reaches("upgraded", "Migrating").await?["status"]["deadline"],
            deadline
        );
        wait.ensure_running()?;
        w.pool
            .change("upgraded", |vm| vm.migration = Migration::QUICK);
        wait.succeeds().await?;
        w.reaches("upgraded", "Migrated").await?;
        w.remove_vm("upgraded").await
    })
}
