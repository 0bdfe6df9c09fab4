//! Real processes under faults. Whatever happens: no wrong delete, no doubled migration, and no
//! node left cordoned.

use anyhow::{Result, ensure};
use decant_proto::v1::infra_actuator_service_client::InfraActuatorServiceClient;
use decant_tests::{
    Cluster, Guest, Object, eventually,
    harness::{Program, Scenario, Service, Setup},
    kind,
    kubevirt::{Boot, Infra, Migration, Pool},
    process::Signal,
    run, secs, stays,
};
use serde_json::json;

/// A killed decider is replaced after this long.
const SHORT_LEASE: &str = "--lease-duration=4s";

const PHASES: [&str; 6] = [
    "Queued",
    "Submitted",
    "Migrating",
    "Waiting",
    "Draining",
    "Restarting",
];

/// Something that goes wrong in a phase, and is put right after the world has moved on.
trait Fault {
    async fn strike(&mut self, s: &mut Scenario, phase: &str) -> Result<()>;
    async fn mend(&mut self, s: &mut Scenario, phase: &str) -> Result<()>;
}

/// Takes `vm` through every phase, while `mover` only migrates. The test holds each phase open,
/// strikes, lets the phase end unseen, and mends.
async fn journey(setup: Setup, mut fault: impl Fault) -> Result<()> {
    let setup = setup.args(Program::Decider, &["--agent-grace=10m"]);
    let mut s = setup
        .args(Program::InfraActuator, &["--migrations-per-host=1"])
        .start()
        .await?;
    let vm = s
        .vm("vm")
        .migration(Migration::NEVER_STARTS)
        .boot(Boot::NEVER);
    s.add([s.vm("mover").migration(Migration::HANGS), vm])
        .await?;
    s.guest().block_drain("vm").await?;
    s.guest().set_hold("vm", true).await?;
    s.infra.set_cordon(&s.hosts[0], true).await?;
    s.evict("mover").await?;
    s.reaches("mover", "Migrating").await?;
    s.evict("vm").await?;

    for phase in PHASES {
        s.reaches("vm", phase).await?;
        settle(&s, phase).await?;
        fault.strike(&mut s, phase).await?;
        assert_eq!(
            s.deleted().len(),
            usize::from(phase == "Restarting"),
            "in {phase}"
        );
        match phase {
            "Queued" => s.change("mover", |vm| vm.migration = Migration::QUICK),
            "Submitted" => s.change("vm", |vm| vm.migration = Migration::HANGS),
            "Migrating" => s.change("vm", |vm| vm.migration = Migration::FAILS),
            "Waiting" => s.guest().set_hold("vm", false).await?,
            "Draining" => s.guest().unblock_drain("vm").await?,
            _ => s.change("vm", |vm| vm.boot = Boot::QUICK),
        }
        fault.mend(&mut s, phase).await?;
    }

    restarted_once(&s).await?;
    s.reaches("mover", "Migrated").await?;
    let migrated: Vec<_> = s.journal().migrations.into_iter().map(|m| m.vm).collect();
    assert_eq!(migrated, ["mover", "vm"]);
    assert_eq!(s.evacuations().await?.len(), 2);
    assert!(
        s.journal().deletions[0].pods.is_empty(),
        "{:?}",
        s.journal()
    );
    assert!(!s.guest().is_cordoned("mover").await?);
    Ok(())
}

/// Waits until the phase's command has been carried out, so that a fault can make it happen twice.
async fn settle(s: &Scenario, phase: &str) -> Result<()> {
    eventually(&format!("{phase} has taken effect"), async || {
        ensure!(match phase {
            "Submitted" => s.journal().migrations.len() >= 2,
            "Draining" => s.guest().is_cordoned("vm").await?,
            "Restarting" => !s.deleted().is_empty(),
            _ => true,
        });
        Ok(())
    })
    .await
}

/// A VM that cannot migrate, in a drain that is blocked by a PDB.
async fn blocked_drain(setup: Setup) -> Result<Scenario> {
    let s = setup.start().await?;
    s.add([s.vm("vm").not_migratable()]).await?;
    s.guest().block_drain("vm").await?;
    s.mark_host(0).await?;
    settle(&s, "Draining").await?;
    Ok(s)
}

async fn restarted_once(s: &Scenario) -> Result<()> {
    s.reaches("vm", "Restarted").await?;
    s.guest().wait_in_service("vm").await?;
    assert_eq!(s.deleted(), ["vm"]);
    assert!(s.journal().deletions[0].cordoned);
    Ok(())
}

/// Waits until a metric is above zero.
async fn counts(service: &Service, series: &str) -> Result<()> {
    eventually(series, async || {
        ensure!(service.metric(series).await? > 0.0);
        Ok(())
    })
    .await
}

struct Kill(fn(&mut Scenario) -> &mut Service);

impl Fault for Kill {
    async fn strike(&mut self, s: &mut Scenario, _: &str) -> Result<()> {
        self.0(s).kill().await
    }

    async fn mend(&mut self, s: &mut Scenario, _: &str) -> Result<()> {
        self.0(s).restart().await?;
        s.synced().await
    }
}

#[test]
fn the_decider_may_be_killed_in_each_phase() {
    let setup = Scenario::setup().args(Program::Decider, &[SHORT_LEASE]);
    run(journey(setup, Kill(|s| &mut s.decider)));
}

#[test]
fn the_infra_actuator_may_be_killed_in_each_phase() {
    run(journey(Scenario::setup(), Kill(|s| &mut s.infra_agent)));
}

#[test]
fn the_guest_actuator_may_be_killed_in_each_phase() {
    run(journey(Scenario::setup(), Kill(|s| &mut s.guest_agents[0])));
}

struct CutLinks;

impl Fault for CutLinks {
    async fn strike(&mut self, s: &mut Scenario, _: &str) -> Result<()> {
        for (link, agent) in [
            (&s.infra_link, &s.infra_agent),
            (&s.guest_links[0], &s.guest_agents[0]),
        ] {
            link.cut();
            assert!(agent.unready().await?.contains("decider: not ready"));
        }
        Ok(())
    }

    async fn mend(&mut self, s: &mut Scenario, _: &str) -> Result<()> {
        s.infra_link.restore();
        s.guest_links[0].restore();
        s.synced().await
    }
}

#[test]
fn both_links_may_be_cut_in_each_phase() {
    run(journey(Scenario::setup(), CutLinks));
}

/// Restarts the API servers, and expires the infra actuator's watch of VMIs behind its back.
struct ApiTrouble {
    lists: usize,
}

fn vmi_lists(s: &Scenario) -> Result<usize> {
    let requests = s.infra.requests(&s.install.namespace)?;
    Ok(requests
        .iter()
        .filter(|r| r.verb == "list" && r.resource == kind::VMI.plural)
        .count())
}

impl Fault for ApiTrouble {
    async fn strike(&mut self, s: &mut Scenario, phase: &str) -> Result<()> {
        match phase {
            "Submitted" => {
                s.infra.stop_api_server().await?;
                for program in [&s.decider, &s.infra_agent] {
                    program.unready().await?;
                }
                s.infra.restart_api_server().await?;
                s.synced().await
            }
            "Migrating" => {
                self.lists = vmi_lists(s)?;
                s.infra_agent.signal(Signal::STOP)?;
                s.infra.expire_watches(kind::VMI).await
            }
            "Draining" => s.guest().restart_api_server().await,
            _ => Ok(()),
        }
    }

    async fn mend(&mut self, s: &mut Scenario, phase: &str) -> Result<()> {
        if phase != "Migrating" {
            return Ok(());
        }
        s.wait_vmi("vm", |vmi| {
            vmi["status"]["migrationState"]["failed"] == true
        })
        .await?;
        s.infra_agent.signal(Signal::CONT)?;
        eventually("the VMIs are listed again", async || {
            ensure!(vmi_lists(s)? > self.lists);
            Ok(())
        })
        .await
    }
}

#[test]
fn api_servers_may_restart_and_a_watch_may_expire() {
    run(async {
        let (infra, guest) = tokio::try_join!(Infra::start(), Cluster::start("guest"))?;
        let setup = Scenario::setup()
            .with_pool(Pool::new(&infra, 2).await?)
            .with_guests(vec![Guest::own(guest).await?]);
        journey(setup, ApiTrouble { lists: 0 }).await
    });
}

#[test]
fn a_delete_that_was_sent_into_a_black_hole_does_not_outlive_its_reason() {
    run(async {
        let mut s = blocked_drain(Scenario::setup()).await?;
        s.infra_link.black_hole();
        s.guest().unblock_drain("vm").await?;
        s.infra_agent.unready().await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        // So that the uncordon is in the snapshot with which it comes back.
        let channel = s
            .install
            .actuator_channel("viewer/v", s.infra_agent.addr())
            .await?;
        let mut actuator = InfraActuatorServiceClient::new(channel);
        eventually("the actuator has seen the uncordon", async || {
            let state = actuator
                .get_infra_state(tonic::Request::new(<_>::default()))
                .await?
                .into_inner();
            ensure!(
                state
                    .hosts
                    .iter()
                    .any(|host| host.name == s.hosts[0] && !host.cordoned)
            );
            Ok(())
        })
        .await?;
        s.infra_link.restore();
        s.infra_agent.ready().await?;

        s.reaches("vm", "Cancelled").await?;
        s.guest().wait_in_service("vm").await?;
        assert_eq!(s.deleted(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_black_holed_guest_agent_finishes_its_drain_when_the_link_is_back() {
    run(async {
        let s = blocked_drain(Scenario::setup()).await?;
        s.guest_links[0].black_hole();
        s.guest_agents[0].unready().await?;
        s.guest().unblock_drain("vm").await?;
        stays(
            "an agent without a link evicts nothing",
            secs(1),
            async || {
                ensure!(
                    !s.guest()
                        .get(kind::POD, &s.guest().namespace, "vm")
                        .await?
                        .terminating()
                );
                Ok(())
            },
        )
        .await?;
        s.guest_links[0].restore();
        restarted_once(&s).await
    });
}

/// Starts another decider and sends the agents' next connections to it, as a Service would.
async fn add_replica(s: &Scenario, lease: &str) -> Result<Service> {
    let account = s
        .install
        .management
        .audited_kubeconfig(&s.install.namespace, "replica")
        .await?;
    let mut replica = s
        .install
        .decider()
        .await?
        .flag("--kubeconfig", account)
        .args([lease])
        .start()?;
    replica.ready().await?;
    for link in [&s.infra_link, &s.guest_links[0]] {
        link.retarget(replica.addr());
    }
    Ok(replica)
}

#[test]
fn a_leader_that_wakes_after_its_lease_neither_stores_nor_commands() {
    run(async {
        // The frozen leader holds this drain's deadline, and wakes to find it expired.
        let policy = json!({"timeouts": {"drain": "12s"}});
        let mut s = blocked_drain(
            Scenario::setup()
                .policy(policy)
                .args(Program::Decider, &[SHORT_LEASE]),
        )
        .await?;
        s.decider.signal(Signal::STOP)?;
        let expired = tokio::time::sleep(secs(12));
        let mut replica = add_replica(&s, "--lease-duration=2m").await?;
        restarted_once(&s).await?;
        let finished = s.evacuation("vm").await?;

        expired.await;
        let woken = jiff::Timestamp::now();
        s.decider.signal(Signal::CONT)?;
        // It answers only by passing the connection on, so by then it knows that it follows.
        s.synced().await?;
        stays("the old leader writes nothing", secs(2), async || {
            let mut writes = s.install.management.requests(&s.install.namespace)?;
            writes.retain(|r| r.is_write() && r.user.ends_with("decider"));
            ensure!(
                !writes.is_empty(),
                "its writes before the freeze are not in the audit log"
            );
            writes.retain(|r| r.at > woken);
            writes.retain(|r| r.resource != "leases" || r.code < 300);
            ensure!(writes.is_empty(), "{writes:?}");
            Ok(())
        })
        .await?;
        assert_eq!(s.decider.metric("decant_leader ").await?, 0.0);
        assert_eq!(s.evacuation("vm").await?, finished);
        restarted_once(&s).await?;
        replica.ensure_running()?;
        s.decider.ready().await
    });
}

#[test]
fn a_rolling_update_completes_behind_one_address_without_waiting_for_the_lease() {
    run(async {
        let lease = "--lease-duration=2m";
        let mut s = blocked_drain(Scenario::setup().args(Program::Decider, &[lease])).await?;
        let deadline = s.evacuation("vm").await?["status"]["deadline"].clone();
        for _ in 0..2 {
            let mut replica = add_replica(&s, lease).await?;
            std::mem::swap(&mut s.decider, &mut replica);
            for link in [&s.infra_link, &s.guest_links[0]] {
                link.cut();
                link.restore();
            }
            s.synced().await?;
            assert_eq!(s.decider.metric("decant_leader ").await?, 0.0);

            assert!(replica.terminate().await?.success());
            let held = s
                .install
                .management
                .list(kind::LEASE, &s.install.namespace)
                .await?;
            assert!(
                !held[0]
                    .text("/spec/holderIdentity")
                    .contains(&format!("-{}_", replica.addr().port()))
            );
            s.synced().await?;
            counts(&s.decider, "decant_leader ").await?;
        }
        assert_eq!(s.evacuation("vm").await?["status"]["deadline"], deadline);
        s.guest().unblock_drain("vm").await?;
        restarted_once(&s).await
    });
}

#[test]
fn a_standby_agent_takes_over_a_drain() {
    run(async {
        let mut s = blocked_drain(Scenario::setup()).await?;
        let launch = s
            .install
            .guest_actuator(&s.namespace, s.guest(), s.decider.addr())
            .await?;
        let mut standby = launch.start()?;
        standby.ready().await?;
        let standing_by = r#"decant_agents{kind="guest",state="standby"}"#;
        counts(&s.decider, standing_by).await?;
        s.guest_agents[0].kill().await?;
        s.guest().unblock_drain("vm").await?;
        restarted_once(&s).await
    });
}

#[test]
fn nothing_new_is_commanded_while_the_store_cannot_be_written() {
    run(async {
        let s = blocked_drain(Scenario::setup()).await?;
        let (management, name) = (&s.install.management, &s.install.namespace);
        let policy = kind::of(
            "admissionregistration.k8s.io/v1",
            "ValidatingAdmissionPolicy",
            "validatingadmissionpolicies",
        );
        let writes = json!({"apiGroups": ["decant.dev"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["evacuations"]});
        let ours = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
        let deny = json!({
            "matchConstraints": {"resourceRules": [writes], "namespaceSelector": ours},
            "validations": [{"expression": "false"}],
        });
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        for (kind, spec) in [(policy, deny), (kind::ADMISSION_POLICY_BINDING, binding)] {
            management
                .create(kind, "", json!({"metadata": {"name": name}, "spec": spec}))
                .await?;
        }
        let trial = format!("{}?dryRun=All", s.evacuation("vm").await?.name());
        eventually("writes are refused", async || {
            let label = json!({"metadata": {"labels": {"trial": "yes"}}});
            ensure!(
                management
                    .patch(kind::EVACUATION, name, &trial, label)
                    .await
                    .is_err()
            );
            Ok(())
        })
        .await?;

        s.add([s.vm("mover")]).await?;
        s.evict("mover").await?;
        s.guest().unblock_drain("vm").await?;
        s.guest()
            .wait_gone(kind::POD, &s.guest().namespace, "vm")
            .await?;
        counts(&s.decider, r#"decant_store_writes_total{result="error"}"#).await?;
        stays("nothing is migrated or deleted", secs(2), async || {
            ensure!(
                s.deleted().is_empty() && s.journal().migrations.is_empty(),
                "{:?}",
                s.journal()
            );
            Ok(())
        })
        .await?;

        management
            .delete(kind::ADMISSION_POLICY_BINDING, "", name)
            .await?;
        s.reaches("mover", "Migrated").await?;
        restarted_once(&s).await
    });
}

#[test]
fn a_record_that_is_deleted_while_no_decider_runs_leaves_no_node_cordoned() {
    run(async {
        let mut s = blocked_drain(Scenario::setup()).await?;
        s.change("vm", |vm| vm.boot = Boot::NEVER);
        s.guest().unblock_drain("vm").await?;
        settle(&s, "Restarting").await?;
        s.decider.terminate().await?;
        s.install
            .management
            .purge(kind::EVACUATION, &s.install.namespace)
            .await?;
        s.decider.restart().await?;
        s.synced().await?;
        assert!(s.guest().is_cordoned("vm").await?);

        s.change("vm", |vm| vm.boot = Boot::QUICK);
        s.guest().wait_in_service("vm").await?;
        assert_eq!(s.deleted(), ["vm"]);
        Ok(())
    });
}
