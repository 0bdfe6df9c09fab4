//! Programs are killed, links are cut, and API servers go away.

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

use super::{SHORT_LEASE, blocked_drain, restarted_once, takes_effect};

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
        takes_effect(&s, phase).await?;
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
    // Two attempts, one after the drain, and one before it if the hold lasted long enough.
    let attempts = migrated.iter().filter(|vm| *vm == "vm").count();
    assert!(
        (3..=4).contains(&attempts) && migrated.len() == attempts + 1,
        "{migrated:?}"
    );
    assert_eq!(s.evacuations().await?.len(), 2);
    assert!(
        s.journal().deletions[0].pods.is_empty(),
        "{:?}",
        s.journal()
    );
    assert!(!s.guest().is_cordoned("mover").await?);
    Ok(())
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
