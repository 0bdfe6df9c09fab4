//! The infra actuator's commands for hosts, under a decider that the test plays.

use anyhow::{Context, Result, bail, ensure};
use decant_proto::v1::{HostCommand, HostIntent, HostSurvey, Outcome, Report, RoomState, answer};
use decant_tests::{
    Guest, Object, eventually,
    harness::{FakeDecider, INFRA, Proxy, Service},
    kind,
    kubevirt::{Infra, Pool, Vm},
    run, secs, stays,
};
use serde_json::{Value, json};

const MARK: &str = "decant.dev/maintenance-mark";
const LABEL: &str = "decant.dev/maintenance";
const BOOT_ID: &str = "decant.dev/maintenance-boot-id";
const TAINT: &str = "decant.dev/awaiting-maintenance";
const ENABLED: &str = "maintenance.enabled=true";
const NOTHING: [&str; 0] = [];

/// Three hosts, of which the tests command the first.
struct Rig {
    pool: Pool,
    /// The infra cluster, for pods that are no VMs.
    apps: Guest,
    decider: FakeDecider,
    link: Proxy,
    agent: Service,
}

impl Rig {
    async fn start(values: &str) -> Result<Self> {
        let pool = Pool::new(&Infra::shared().await?, 3).await?;
        let decider = FakeDecider::start().await?;
        let link = Proxy::to(decider.addr).await?;
        let launch = FakeDecider::infra_actuator(&pool, values, link.addr).await?;
        let rig = Self {
            apps: Guest::own((*pool.infra).clone()).await?,
            agent: launch.start()?,
            pool,
            decider,
            link,
        };
        rig.decider.until(INFRA, |got| got.synced).await?;
        Ok(rig)
    }

    fn host(&self) -> &str {
        &self.pool.hosts[0]
    }

    fn asking(&self, intent: HostIntent) -> HostCommand {
        HostCommand {
            host: self.host().into(),
            intent: intent.into(),
            maintenance: "kernel".into(),
            steer: true,
            ..HostCommand::default()
        }
    }

    fn give(&self, command: HostCommand) {
        self.decider
            .command_host(&command.host.clone(), Some(command));
    }

    async fn report(&self, check: impl Fn(&Report) -> bool) -> Result<Report> {
        self.decider.report(INFRA, self.host(), check).await
    }

    async fn ends(&self, command: HostCommand, outcome: Outcome) -> Result<Report> {
        self.give(command);
        self.report(|it| it.outcome() == outcome).await
    }

    async fn does(&self, intent: HostIntent) -> Result<Vec<&'static str>> {
        self.ends(self.asking(intent), Outcome::Done).await?;
        self.traces().await
    }

    async fn node(&self) -> Result<Value> {
        self.apps.get(kind::NODE, "", self.host()).await
    }

    async fn signal(&self) -> Result<HostCommand> {
        Ok(HostCommand {
            boot_id: self.node().await?.text("/status/nodeInfo/bootID").into(),
            ..self.asking(HostIntent::Signal)
        })
    }

    /// What the Node has of the things that a maintenance writes.
    async fn traces(&self) -> Result<Vec<&'static str>> {
        let node = self.node().await?;
        let steers = |it: &Value| it["key"] == TAINT && it["effect"] == "PreferNoSchedule";
        let all = [
            ("cordon", node["spec"]["unschedulable"] == true),
            ("taint", node.items("/spec/taints").iter().any(steers)),
            ("label", node["metadata"]["labels"][LABEL] == "empty"),
            ("boot", node["metadata"]["annotations"][BOOT_ID].is_string()),
            ("mark", node["metadata"]["annotations"][MARK].is_string()),
        ];
        Ok(all.into_iter().filter(|it| it.1).map(|it| it.0).collect())
    }

    async fn comes_to(&self, traces: &[&str]) -> Result<()> {
        eventually("the Node is as asked", async || {
            let found = self.traces().await?;
            ensure!(found == traces, "{found:?}");
            Ok(())
        })
        .await
    }

    async fn cordon_as(&self, installation: &str) -> Result<Value> {
        let mark = json!({"installation": installation, "maintenance": "kernel", "cordoned": true});
        let patch = json!({"metadata": {"annotations": {MARK: mark.to_string()}}, "spec": {"unschedulable": true}});
        self.apps.patch(kind::NODE, "", self.host(), patch).await
    }

    /// The actuator's writes of one resource that were not conflicts.
    fn writes(&self, resource: &str) -> Result<usize> {
        let all = self.apps.requests(&self.pool.namespace)?.into_iter();
        Ok(all
            .filter(|it| it.is_write() && it.resource == resource && it.code != 409)
            .count())
    }

    async fn has_pod(&self, name: &str) -> Result<bool> {
        let pod = self
            .apps
            .find(kind::POD, &self.apps.namespace, name)
            .await?;
        Ok(pod.is_some_and(|it| !it.terminating()))
    }

    async fn survey(&self, leaving: &[String]) -> Result<(Vec<(String, RoomState)>, bool)> {
        match self.decider.ask_host(self.host(), leaving).await? {
            answer::Result::Survey(survey) => Ok(summary(survey)),
            other => bail!("{other:?}"),
        }
    }
}

fn summary(survey: HostSurvey) -> (Vec<(String, RoomState)>, bool) {
    let vms = survey.vms.into_iter();
    let rooms = vms.map(|vm| {
        (
            vm.name.unwrap().name,
            vm.way_back.unwrap().room.unwrap().state(),
        )
    });
    (rooms.collect(), survey.moves_twice)
}

#[test]
fn each_intent_takes_one_write_and_a_release_leaves_nothing() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        r.pool.set_taint(0, Some("example.com/theirs")).await?;
        let quiet = HostCommand {
            steer: false,
            ..r.asking(HostIntent::Await)
        };
        r.ends(quiet.clone(), Outcome::Done).await?;
        assert_eq!(r.traces().await?, NOTHING);
        assert_eq!(r.does(HostIntent::Await).await?, ["taint", "mark"]);
        // The same command, in a new generation.
        assert_eq!(r.does(HostIntent::Await).await?, ["taint", "mark"]);
        r.ends(quiet, Outcome::Done).await?;
        assert_eq!(r.traces().await?, NOTHING);
        assert_eq!(r.does(HostIntent::Drain).await?, ["cordon", "mark"]);

        let signal = r.signal().await?;
        r.ends(signal.clone(), Outcome::Done).await?;
        assert_eq!(r.traces().await?, ["cordon", "label", "boot", "mark"]);
        assert_eq!(
            r.node().await?["metadata"]["annotations"][BOOT_ID],
            signal.boot_id
        );
        let seen = r.decider.received(INFRA).hosts[r.host()].clone();
        assert!(seen.cordoned && !seen.down && seen.boot_id == signal.boot_id);
        let mark = seen.mark.context("no mark")?;
        assert!(mark.maintenance == "kernel" && mark.cordoned && mark.signalled);

        assert_eq!(r.does(HostIntent::Cordon).await?, ["cordon", "mark"]);
        r.apps.set_cordon(r.host(), false).await?;
        r.comes_to(&["cordon", "mark"]).await?;
        assert_eq!(r.does(HostIntent::Release).await?, NOTHING);
        let taints = json!([{"key": "example.com/theirs", "effect": "NoSchedule"}]);
        assert_eq!(r.node().await?["spec"]["taints"], taints);
        eventually("the audit log has each write", async || {
            ensure!(r.writes("nodes")? == 7, "{}", r.writes("nodes")?);
            Ok(())
        })
        .await
    });
}

#[test]
fn a_drain_marks_every_vm_again_and_again_and_deletes_nothing() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        r.pool.add_vms(["a", "b"].map(Vm::new)).await?;
        r.apps.add_pod("plain", r.host(), json!({})).await?;
        let mirror = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}});
        r.apps.add_pod("mirror", r.host(), mirror).await?;
        r.apps.block_drain(r.host()).await?;

        r.give(r.asking(HostIntent::Drain));
        let is_marked = |vmi: &Value| !vmi.text("/status/evacuationNodeName").is_empty();
        for vm in ["a", "b"] {
            r.pool.wait_vmi(vm, is_marked).await?;
        }
        let progress = |it: &Report| it.drain.clone().unwrap_or_default();
        let blocked = r
            .report(|it| progress(it).pods_left == 3 && progress(it).blockers.len() == 3)
            .await?;
        assert_eq!(blocked.outcome(), Outcome::Working);
        assert!(
            progress(&blocked)
                .blockers
                .iter()
                .any(|it| it.pdb == r.host())
        );
        assert!(!r.has_pod("plain").await?);

        let body = json!({"evacuationNodeName": r.host()});
        r.pool
            .subresource(kind::VMI, "a", "evacuate/cancel", body)
            .await?;
        r.pool.wait_vmi("a", is_marked).await?;
        for vm in ["a", "b"] {
            r.pool.migrate(vm).await?;
        }
        r.report(|it| progress(it).pods_left == 1).await?;
        r.apps.unblock_drain(r.host()).await?;
        r.report(|it| it.outcome() == Outcome::Done).await?;
        assert!(r.has_pod("mirror").await?);
        assert_eq!(r.writes("pods")?, 0);
        Ok(())
    });
}

#[test]
fn someone_elses_cordon_is_neither_claimed_nor_lifted() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        r.apps.set_cordon(r.host(), true).await?;
        r.apps.add_pod("plain", r.host(), json!({})).await?;
        assert_eq!(r.does(HostIntent::Drain).await?, ["cordon", "mark"]);
        assert!(!r.has_pod("plain").await?);
        let mark = r.decider.received(INFRA).hosts[r.host()].mark.clone();
        assert!(mark.is_some_and(|it| !it.cordoned));
        r.ends(r.signal().await?, Outcome::Done).await?;
        assert_eq!(r.does(HostIntent::Release).await?, ["cordon"]);
        Ok(())
    });
}

#[test]
fn another_installations_host_is_refused_until_it_lets_go() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        r.apps.add_pod("plain", r.host(), json!({})).await?;
        r.cordon_as("another").await?;
        let seen = r
            .decider
            .until(INFRA, |got| got.hosts[r.host()].cordoned)
            .await?;
        assert_eq!(seen.hosts[r.host()].mark, None);
        for intent in [HostIntent::Await, HostIntent::Release, HostIntent::Drain] {
            let refusal = r.ends(r.asking(intent), Outcome::Refused).await?;
            assert!(
                refusal.message.contains("another installation"),
                "{refusal:?}"
            );
        }
        stays("nothing is written", secs(2), async || {
            ensure!(r.writes("nodes")? + r.writes("pods/eviction")? == 0);
            Ok(())
        })
        .await?;
        let patch =
            json!({"metadata": {"annotations": {MARK: null}}, "spec": {"unschedulable": null}});
        r.apps.patch(kind::NODE, "", r.host(), patch).await?;
        r.report(|it| it.outcome() == Outcome::Done).await?;
        assert!(!r.has_pod("plain").await?);
        Ok(())
    });
}

#[test]
fn the_label_stands_only_without_vms_and_in_the_boot_that_the_command_names() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        r.pool.add_vm(Vm::new("a")).await?;
        eventually("the actuator sees the VM", async || {
            ensure!(r.survey(&[]).await?.0.len() == 1);
            Ok(())
        })
        .await?;
        r.give(r.signal().await?);
        r.report(|it| it.message == "a VM is on it").await?;
        assert_eq!(r.traces().await?, ["cordon", "mark"]);
        r.pool.migrate("a").await?;
        r.report(|it| it.outcome() == Outcome::Done).await?;
        assert_eq!(r.traces().await?, ["cordon", "label", "boot", "mark"]);

        r.pool.take_down(0).await?;
        r.decider
            .until(INFRA, |got| got.hosts[r.host()].down)
            .await?;
        r.pool.bring_back(0).await?;
        r.report(|it| it.message == "it has booted again").await?;
        assert_eq!(r.traces().await?, ["cordon", "mark"]);
        Ok(())
    });
}

#[test]
fn without_the_rights_it_is_refused_names_the_value_and_still_surveys() {
    run(async {
        let r = Rig::start("").await?;
        r.give(HostCommand {
            survey: true,
            ..r.asking(HostIntent::Await)
        });
        let refusal = r.report(|it| it.survey.is_some()).await?;
        assert_eq!(refusal.outcome(), Outcome::Refused);
        for words in [ENABLED, "cannot patch resource \"nodes\""] {
            assert!(refusal.message.contains(words), "{refusal:?}");
        }
        stays("it does not ask again soon", secs(3), async || {
            ensure!(r.writes("nodes")? <= 1);
            Ok(())
        })
        .await?;

        // As if the value had been turned off in the middle of a drain.
        r.apps.add_pod("plain", r.host(), json!({})).await?;
        r.cordon_as(FakeDecider::INSTALLATION).await?;
        r.decider
            .until(INFRA, |got| got.hosts[r.host()].cordoned)
            .await?;
        let refusal = r
            .ends(r.asking(HostIntent::Drain), Outcome::Refused)
            .await?;
        for words in [ENABLED, "pods/eviction"] {
            assert!(refusal.message.contains(words), "{refusal:?}");
        }
        Ok(())
    });
}

#[test]
fn nothing_is_done_after_a_withdrawal_or_without_the_decider() {
    run(async {
        let r = Rig::start(ENABLED).await?;
        let is_left_alone = async |pod| {
            r.apps.add_pod(pod, r.host(), json!({})).await?;
            stays("a pod that arrives is not evicted", secs(2), async || {
                ensure!(r.has_pod(pod).await?);
                Ok(())
            })
            .await
        };
        r.does(HostIntent::Drain).await?;
        r.decider.command_host(r.host(), None);
        r.survey(&[]).await?;
        is_left_alone("first").await?;

        r.does(HostIntent::Drain).await?;
        r.link.cut();
        r.decider.until(INFRA, |got| got.open == 0).await?;
        is_left_alone("second").await?;
        r.link.restore();
        r.apps
            .wait_gone(kind::POD, &r.apps.namespace, "second")
            .await
    });
}

#[test]
fn a_command_waits_while_the_view_is_partial() {
    run(async {
        let mut r = Rig::start(ENABLED).await?;
        let role = format!("{}:decant-actuator-infra", r.pool.namespace);
        let rules = r.apps.get(kind::CLUSTER_ROLE, "", &role).await?["rules"].take();
        let mut blind = rules.items("").to_vec();
        blind.retain(|rule| rule["resources"] != json!(["virtualmachineinstances"]));
        r.apps
            .patch(kind::CLUSTER_ROLE, "", &role, json!({"rules": blind}))
            .await?;
        r.agent.terminate().await?;
        r.agent.restart().await?;
        r.decider
            .until(INFRA, |got| got.partial.contains("grant list and watch"))
            .await?;

        r.give(r.signal().await?);
        let answer = r.decider.ask_host(r.host(), &[]).await?;
        assert!(matches!(answer, answer::Result::Error(_)), "{answer:?}");
        stays("the host is left alone", secs(2), async || {
            ensure!(r.traces().await? == NOTHING);
            Ok(())
        })
        .await?;
        r.apps
            .patch(kind::CLUSTER_ROLE, "", &role, json!({"rules": rules}))
            .await?;
        r.comes_to(&["cordon", "label", "boot", "mark"]).await
    });
}

#[test]
fn a_survey_covers_anyones_vms_and_counts_the_hosts_beside_it_and_those_that_await_their_turn() {
    run(async {
        use RoomState::{Fits, None as NoRoom};
        let r = Rig::start(ENABLED).await?;
        let (beside, spare) = (&r.pool.hosts[1..2], &r.pool.hosts[2]);
        r.pool.set_memory(1, "5Gi").await?;
        r.pool.set_memory(2, "10Gi").await?;
        let vms = [
            Vm::new("ours").labelled("shop"),
            Vm::new("theirs").evacuated_by_kubevirt(),
            Vm::new("beside").on(1),
        ];
        r.pool.add_vms(vms.map(|vm| vm.memory("4Gi"))).await?;
        let with = |ours, twice| (vec![("theirs".into(), Fits), ("ours".into(), ours)], twice);
        eventually("both fit on the spare host", async || {
            let (alone, together) = (r.survey(&[]).await?, r.survey(beside).await?);
            ensure!(alone == with(Fits, false), "{alone:?}");
            ensure!(together == with(NoRoom, true), "{together:?}");
            Ok(())
        })
        .await?;

        r.give(HostCommand {
            host: spare.clone(),
            ..r.asking(HostIntent::Await)
        });
        r.decider
            .report(INFRA, spare, |it| it.outcome() == Outcome::Done)
            .await?;
        for (intent, beside, expected) in [
            (HostIntent::Await, &[][..], with(Fits, true)),
            (HostIntent::Await, &[], with(Fits, true)),
            (HostIntent::Cordon, beside, with(NoRoom, true)),
        ] {
            r.give(HostCommand {
                survey: true,
                beside: beside.to_vec(),
                ..r.asking(intent)
            });
            let report = r.report(|it| it.survey.is_some()).await?;
            assert_eq!(report.outcome(), Outcome::Done);
            assert_eq!(report.survey.map(summary), Some(expected));
        }
        let reports = r.decider.received(INFRA).reports;
        assert_eq!(reports.iter().filter(|it| it.survey.is_some()).count(), 3);
        Ok(())
    });
}
