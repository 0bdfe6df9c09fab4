//! A `HostMaintenance`, from its object or its command to the hosts' Nodes.
//!
//! Every cordoned host of a cluster takes a place of `maxParallel`, so each scenario has its own.

use anyhow::{Result, ensure};
use decant_tests::{
    Object, Scenario, eventually,
    harness::{Install, Program},
    kind,
    kubevirt::{Infra, Migration, Pool, Vm},
    run, secs, stays,
};
use serde_json::{Value, json};

use crate::{
    cli::{json, shows},
    support::{NONE, assert_drained_first},
};

async fn fleet(policy: Value) -> Result<Scenario> {
    let hosts = ["h0", "h1", "h2"].map(String::from).into();
    let pool = Pool::named(&Infra::start().await?, "tenants", hosts).await?;
    let setup = Scenario::setup().with_pool(pool).policy(policy);
    setup
        .args(Program::Decider, &["--lease-duration=8s"])
        .start()
        .await
}

async fn decant(s: &Scenario, line: &str, code: i32, parts: &[&str]) -> Result<String> {
    shows(
        s.decant(&line.split(' ').collect::<Vec<_>>()).await?,
        code,
        parts,
    )
}

/// Waits until a host has this `PHASE/REASON`, and returns its status.
async fn reaches(s: &Scenario, host: &str, state: &str) -> Result<Value> {
    eventually(&format!("{host} is {state}"), async || {
        let maintenance = s.infra.get(kind::MAINTENANCE, "", "m").await?;
        let mut hosts = maintenance["status"]["hosts"]
            .as_array()
            .into_iter()
            .flatten();
        let it = hosts
            .find(|it| it["name"] == host)
            .cloned()
            .unwrap_or_default();
        ensure!(
            format!("{}/{}", it.text("/phase"), it.text("/reason")) == state,
            "{}",
            maintenance["status"]
        );
        Ok(it)
    })
    .await
}

async fn cordoned(s: &Scenario) -> Result<Vec<String>> {
    let nodes = s.infra.list(kind::NODE, "").await?;
    let cordoned = nodes
        .iter()
        .filter(|it| it["spec"]["unschedulable"] == true);
    Ok(cordoned.map(|it| it.name().to_owned()).collect())
}

async fn nothing_is_left(s: &Scenario) -> Result<()> {
    eventually("no Node has anything of ours", async || {
        for node in s.infra.list(kind::NODE, "").await? {
            let ours = json!([
                node["metadata"]["labels"],
                node["metadata"]["annotations"],
                node["spec"]
            ])
            .to_string();
            ensure!(
                !ours.contains("decant.dev/maintenance") && !ours.contains("decant.dev/awaiting"),
                "{ours}"
            );
        }
        Ok(())
    })
    .await
}

#[test]
fn every_host_is_rebooted_once_through_a_killed_decider_and_each_vm_is_restarted_once() {
    run(async {
        let mut s = fleet(json!({})).await?;
        let held = s.vm("c").on(1).migration(Migration::HANGS);
        s.add([
            s.vm("a").not_migratable(),
            s.vm("b"),
            held,
            s.vm("d").on(2),
            s.vm("e").on(2),
        ])
        .await?;
        let pod = json!({"metadata": {"name": "plain"}, "spec": {"nodeName": "h1", "containers": [{"name": "c", "image": "none"}]}});
        s.infra.create(kind::POD, "tenants", pod).await?;
        decant(
            &s,
            "plan --all --within 1m",
            3,
            &[
                "1 now 1 0 h1 (these VMs move twice)",
                "3 hosts in 3 rounds",
                "is over 1m",
            ],
        )
        .await?;

        let spec = json!({"reason": "kernel update", "hostSelector": {"matchLabels": {"kubevirt.io/schedulable": "true"}}});
        s.infra
            .create(
                kind::MAINTENANCE,
                "",
                json!({"metadata": {"name": "m"}, "spec": spec}),
            )
            .await?;
        s.reaches("c", "Migrating").await?;
        let told = |node: &Value| {
            node.to_string()
                .contains("due for maintenance (kernel update)")
        };
        s.guest().wait(kind::NODE, "", "a", told).await?;
        assert!(!told(&s.guest().get(kind::NODE, "", "b").await?));
        decant(
            &s,
            "maintenance status",
            0,
            &["m (kernel update): 0 of 3 hosts done", "h1 Evacuating 1"],
        )
        .await?;
        s.decider.kill().await?;
        s.change("c", |vm| vm.migration = Migration::QUICK);
        s.decider.restart().await?;

        let complete = async {
            s.infra
                .wait(kind::MAINTENANCE, "", "m", |it| it.is("Complete"))
                .await
                .map(drop)
        };
        assert_eq!(s.rebooting(secs(1), complete).await?, ["h1", "h2", "h0"]);
        assert_drained_first(&s, "a");
        assert_eq!(s.deleted(), ["a"]);
        assert_eq!(s.evacuation("a").await?["status"]["maintenance"], "m");
        // Only the first host's VM moves twice.
        assert_eq!(s.journal().migrations.len(), 5);
        assert_eq!(s.infra.find(kind::POD, "tenants", "plain").await?, None);
        assert_eq!(
            (cordoned(&s).await?, s.guest().cordoned().await?),
            (vec![], vec![])
        );
        nothing_is_left(&s).await
    });
}

#[test]
fn an_operator_pauses_releases_skips_and_cancels_and_only_our_own_cordons_go() {
    run(async {
        let s = fleet(json!({})).await?;
        s.add([
            s.vm("a").on(1).migration(Migration::HANGS),
            s.vm("b").on(1).migration(Migration::HANGS),
        ])
        .await?;
        decant(
            &s,
            "maintenance start m h0 h7 --reason x",
            4,
            &["no host \"h7\"", "nearest"],
        )
        .await?;
        decant(
            &s,
            "maintenance start m -l rack=z --reason x",
            1,
            &["fits no host"],
        )
        .await?;
        decant(
            &s,
            "maintenance start m h0 --reason x --within 15",
            2,
            &["within"],
        )
        .await?;
        let start = "maintenance start m h0 h1 --reason firmware --until released --paused";
        for _ in 0..2 {
            decant(&s, start, 0, &["Maintenance m has 2 hosts"]).await?;
        }
        decant(&s, "maintenance start m h2 --reason other", 1, &["already"]).await?;
        reaches(&s, "h0", "Pending/Paused").await?;
        decant(&s, "maintenance done h0", 1, &["has not been emptied"]).await?;
        assert_eq!(cordoned(&s).await?, NONE);

        s.infra.set_cordon("h2", true).await?;
        decant(&s, "maintenance resume", 0, &["resumed"]).await?;
        let host = reaches(&s, "h0", "Pending/MaxParallel").await?;
        assert!(
            host["alert"] == true && host.text("/message").contains("h2 is down, cordoned"),
            "{host}"
        );
        s.infra.set_cordon("h2", false).await?;
        reaches(&s, "h0", "Empty/AwaitingRelease").await?;
        decant(&s, "wait h0 --for empty --timeout 0", 0, &[]).await?;
        decant(
            &s,
            "maintenance done h0 --reason flashed",
            0,
            &["released h0"],
        )
        .await?;

        s.reaches("a", "Migrating").await?;
        s.infra.set_cordon("h2", true).await?;
        let shown = json(s.decant(&["maintenance", "cancel", "-o", "json"]).await?, 0)?;
        assert_eq!(shown["maintenance"]["hosts"][0]["phase"], "HOST_PHASE_DONE");
        s.reaches("a", "Cancelled").await?;
        nothing_is_left(&s).await?;
        assert_eq!(
            (cordoned(&s).await?, s.deleted()),
            (vec!["h2".to_owned()], vec![])
        );

        decant(
            &s,
            "maintenance start m h1 --reason x --not-before 1d",
            0,
            &[],
        )
        .await?;
        reaches(&s, "h1", "Pending/NotBefore").await?;
        decant(&s, "maintenance done h1 --skip", 0, &["left out h1"]).await?;
        decant(
            &s,
            "maintenance status m --watch",
            0,
            &["complete", "1 left out"],
        )
        .await
        .map(drop)
    });
}

#[test]
fn a_freeze_keeps_a_host_uncordoned_until_an_emergency_goes_past_it_and_past_hold() {
    run(async {
        let freeze = json!({"from": "2020-01-01", "to": "2099-12-31", "reason": "sale"});
        let s = fleet(json!({"freezes": [freeze], "onDrainTimeout": "Hold"})).await?;
        s.add([s.vm("a").not_migratable(), s.vm("b")]).await?;
        s.guest().block_drain("a").await?;
        let gate = "a freeze (sale) allows no drain before 2100-01-01";
        decant(
            &s,
            "plan --all",
            0,
            &["tenants/a on h0", gate, "no time limit"],
        )
        .await?;
        decant(&s, "plan h0", 3, &[gate, "earliest start: "]).await?;
        decant(&s, "maintenance start m h0 --reason fan", 0, &[]).await?;
        assert_eq!(
            reaches(&s, "h0", "Pending/Schedule").await?["earliestStart"],
            "2100-01-01T00:00:00Z"
        );
        stays("nothing is cordoned", secs(2), async || {
            ensure!(cordoned(&s).await?.is_empty());
            Ok(())
        })
        .await?;

        s.infra
            .patch(
                kind::MAINTENANCE,
                "",
                "m",
                json!({"spec": {"within": "20s"}}),
            )
            .await?;
        s.guest()
            .wait(kind::NODE, "", "a", |it| {
                it.to_string().contains("The cause is an emergency: fan")
            })
            .await?;
        reaches(&s, "h0", "Empty/AwaitingReboot").await?;
        let record = s.reaches("a", "Restarted").await?;
        assert_eq!(
            record["status"]["emergency"]["overridden"],
            json!(["Freeze", "Windows", "OnDrainTimeout"])
        );
        s.reaches("b", "Migrated").await.map(drop)
    });
}

#[test]
fn hosts_that_could_not_be_emptied_are_named_and_never_cordoned() {
    run(async {
        let s = fleet(json!({})).await?;
        let killed = json!({"spec": {"evictionStrategy": "None"}});
        s.pool
            .add_vms([
                Vm::new("stray"),
                s.vm("killed").on(1).with_vmi(killed),
                s.vm("large").on(2).memory("8Gi"),
            ])
            .await?;
        for host in [0, 1] {
            s.set_memory(host, "4Gi").await?;
        }
        let causes = [
            "stray on h0",
            "drain hangs",
            "killed on h1",
            "stops it undrained",
            "large on h2",
            "short of memory",
        ];
        eventually("the plan names them", async || {
            decant(&s, "plan --all", 3, &causes).await
        })
        .await?;
        decant(
            &s,
            "plan h0",
            3,
            &["tenants/stray: its eviction strategy is External"],
        )
        .await?;
        decant(&s, "wait h0 --timeout 0", 0, &[]).await?;
        decant(&s, "wait h0 --for empty --timeout 0", 3, &[]).await?;
        let doctor = s
            .decant(&[
                "doctor",
                "--kubeconfig",
                &s.infra.kubeconfig().to_string_lossy(),
                "-n",
                &s.install.namespace,
            ])
            .await?;
        shows(doctor, 3, &["drain hangs", "stops it undrained"])?;

        decant(
            &s,
            "maintenance start m --all --reason x --max-parallel 100%",
            0,
            &[],
        )
        .await?;
        for (host, reason) in [("h0", "Unhandled"), ("h1", "Unhandled"), ("h2", "NoRoom")] {
            assert_eq!(
                reaches(&s, host, &format!("Pending/{reason}")).await?["alert"],
                true
            );
        }
        assert_eq!(cordoned(&s).await?, NONE);
        s.set_memory(0, "64Gi").await?;
        reaches(&s, "h2", "Empty/AwaitingReboot").await.map(drop)
    });
}

#[test]
fn the_api_server_refuses_a_maintenance_that_would_not_mean_what_it_says() {
    run(async {
        let infra = Infra::shared().await?;
        Install::new(&infra, "typed-maintenances").await?;
        let annotations = json!({"decant.dev/installation": "none"});
        let object =
            |spec| json!({"metadata": {"name": "typed", "annotations": annotations}, "spec": spec});
        for (spec, words) in [
            (json!({"reason": "x"}), "either hosts or hostSelector"),
            (
                json!({"reason": "x", "hosts": null}),
                "either hosts or hostSelector",
            ),
            (json!({"reason": "x", "hosts": []}), "at least 1"),
            (json!({"hosts": ["a"]}), "reason"),
            (
                json!({"reason": "x", "hosts": ["a"], "within": 15}),
                "with its unit",
            ),
            (
                json!({"reason": "x", "hosts": ["a"], "maxParallel": 0}),
                "count of 1 or more",
            ),
            (
                json!({"reason": "x", "hosts": ["a"], "until": "reboot"}),
                "write Reboot or Released",
            ),
            (
                json!({"reason": "x", "hosts": ["a"], "notBefore": "tonight"}),
                "notBefore",
            ),
        ] {
            let refusal = infra
                .create(kind::MAINTENANCE, "", object(spec))
                .await
                .unwrap_err();
            assert!(format!("{refusal:#}").contains(words), "{refusal:#}");
        }
        infra
            .create(
                kind::MAINTENANCE,
                "",
                object(json!({"reason": "x", "hosts": ["a"]})),
            )
            .await?;
        let refusal = infra
            .patch(
                kind::MAINTENANCE,
                "",
                "typed",
                json!({"spec": {"hosts": ["b"]}}),
            )
            .await
            .unwrap_err();
        assert!(format!("{refusal:#}").contains("are fixed"), "{refusal:#}");
        infra.delete(kind::MAINTENANCE, "", "typed").await
    });
}
