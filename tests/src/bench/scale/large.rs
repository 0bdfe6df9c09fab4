//! What one large guest costs the decider, beside one a tenth its size, and whether another guest
//! notices. None of their VMs can migrate.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{AgentState, Cordon, ListAgentsRequest, Node, PlanRequest, PlannedAction};
use decant_runtime::{
    Process,
    link::{self, Event, Link},
};
use futures::StreamExt;
use kube::runtime::watcher;
use tokio::time::{interval, sleep, timeout};

use super::{
    fleet::{ELSEWHERE, Member, for_all},
    guests,
    latency::{self, Latency},
};
use crate::{
    Cluster, Object,
    bench::Row,
    eventually,
    harness::{INFRA, Install, Service},
    kind, patience, repository, secs,
};

const SIZES: [usize; 2] = [50, 500];
const VMS_PER_HOST: usize = 10;
const STRAY_CORDONS: usize = 5000;
/// A guest's drains end this far apart. Any faster, and the API server alone would fill two cores.
const DRAIN: Duration = Duration::from_millis(120);
/// One of the stray nodes changes this often.
const CHANGE: Duration = Duration::from_millis(40);
const SAMPLES: usize = 30;

struct Bench {
    install: Install,
    decider: Service,
}

fn namespace(size: usize) -> String {
    format!("of-{size}")
}

fn members(size: usize) -> Vec<Member> {
    let member = |index| Member {
        namespace: namespace(size),
        guest: "guest".into(),
        name: format!("vm-{index}"),
        host: format!("host-{size}-{}", index / VMS_PER_HOST),
        migratable: false,
    };
    (0..size).map(member).collect()
}

pub async fn run() -> Result<Vec<Row>> {
    let cluster = Cluster::start("large").await?;
    cluster
        .install_crds(&[&repository().join("tests/crds")])
        .await?;
    latency::add_probes(&cluster).await?;
    for size in SIZES {
        cluster.add_namespace(&namespace(size)).await?;
        for_all(members(size), async |vm| vm.add(&cluster).await).await?;
    }
    let install = Install::new(&cluster, "decant-system").await?;
    let decider = install.decider().await?.start()?;
    let actuator = install.cluster_wide_actuator(INFRA, &cluster, decider.addr());
    let mut actuator = actuator.await?.start()?;
    actuator.ready().await?;
    let bench = Bench { install, decider };
    let [small, large] = SIZES;

    let healthy = Process::default();
    let connected = healthy.shutdown.clone().drop_guard();
    for size in SIZES {
        let nodes = members(size).iter().map(guests::node).collect();
        healthy.background(guests::play(bench.link(&healthy, size)?, nodes, || {
            sleep(DRAIN)
        }));
        bench.synced(size).await?;
    }
    eprintln!("planning");
    let planning = [bench.plan(small).await?, bench.plan(large).await?];
    let idle = latency::measure_while(&cluster, |samples| samples < SAMPLES).await?;
    eprintln!("evacuating");
    let (of_small, _) = bench.evacuate(small).await?;
    let (of_large, evacuating) = bench.evacuate(large).await?;
    drop(connected);

    eprintln!("measuring the latency beside stray cordons");
    let broken = Process::default();
    let _connected = broken.shutdown.clone().drop_guard();
    broken.background(stray_cordons(bench.link(&broken, large)?, &members(large)));
    bench.synced(STRAY_CORDONS).await?;
    let beside_cordons = latency::measure_while(&cluster, |samples| samples < SAMPLES).await?;
    let strays = bench.decider.metric("decant_stray_cordons ").await?;
    ensure!(strays > 0.0, "the decider sees no stray cordon");

    Ok(vec![
        growth(
            "`plan` of one guest's 50 and 500 VMs that cannot migrate",
            planning,
            Some(secs(1)),
        ),
        growth("evacuating those", [of_small, of_large], None),
        slowing("another guest's mark to VMIM meanwhile", &evacuating, &idle),
        slowing(
            "the same beside a guest of 5,000 cordoned nodes that are not Ready and keep changing",
            &beside_cordons,
            &idle,
        ),
    ])
}

fn growth(work: &str, [small, large]: [Duration; 2], limit: Option<Duration>) -> Row {
    let ratio = large.div_duration_f64(small);
    let target = limit.map_or("15×".to_owned(), |limit| {
        format!("15×, and under {limit:?}")
    });
    Row::new(
        work,
        format!("{small:.1?} and {large:.1?} of the decider's CPU: {ratio:.1}×"),
        target,
        ratio <= 15.0 && limit.is_none_or(|limit| large < limit),
    )
}

fn slowing(work: &str, loaded: &Latency, idle: &Latency) -> Row {
    let ratio = loaded.decant.0.div_duration_f64(idle.decant.0);
    let bare = loaded.bare.0.div_duration_f64(idle.bare.0);
    let measured = format!(
        "median {:.1?}, {ratio:.2}× of the idle {:.1?} (the bare watcher: {bare:.2}×)",
        loaded.decant.0, idle.decant.0
    );
    Row::new(work, measured, "1.5×", ratio <= 1.5)
}

impl Bench {
    fn link(&self, process: &Process, size: usize) -> Result<Link> {
        let flags = link::Flags {
            decider: self
                .decider
                .addr()
                .to_string()
                .parse()
                .into_iter()
                .collect(),
            tls_secret: None,
        };
        guests::link(
            &self.install,
            &flags,
            process,
            format!("{}/guest", namespace(size)),
        )
    }

    /// Waits for the infra actuator, and for a guest with so many nodes.
    async fn synced(&self, nodes: usize) -> Result<()> {
        let mut api = self.install.api(self.decider.addr()).await?;
        eventually("the guest is synced", async || {
            let mut agents = api
                .list_agents(ListAgentsRequest {})
                .await?
                .into_inner()
                .agents;
            agents.retain(|it| {
                it.state() == AgentState::Synced
                    && (it.name == INFRA || it.objects as usize == nodes)
            });
            ensure!(agents.len() == 2, "{agents:?}");
            Ok(())
        })
        .await
    }

    /// The decider's CPU time for one plan. That is counted in ticks, so plans go on for a second of it.
    async fn plan(&self, size: usize) -> Result<Duration> {
        let mut api = self.install.api(self.decider.addr()).await?;
        let hosts = members(size).into_iter().step_by(VMS_PER_HOST);
        let request = PlanRequest {
            hosts: hosts.map(|vm| vm.host).collect(),
        };
        let (before, mut plans) = (self.decider.cpu_time()?, 0);
        loop {
            let plan = api.plan(request.clone()).await?.into_inner();
            let restarts = plan
                .vms
                .iter()
                .filter(|vm| vm.action() == PlannedAction::Restart);
            ensure!(restarts.count() == size, "{:?}", plan.vms.last());
            plans += 1;
            let used = self.decider.cpu_time()? - before;
            if used >= secs(1) {
                return Ok(used / plans);
            }
        }
    }

    /// Restarts all of a guest's VMs within the default budget, while another guest's migrate.
    /// Returns the decider's CPU time, and that other guest's latency.
    async fn evacuate(&self, size: usize) -> Result<(Duration, Latency)> {
        let cluster = &self.install.management;
        let (vms, done) = (members(size), Cell::new(false));
        let mut records =
            latency::watching(cluster, kind::EVACUATION, &self.install.namespace).await;
        let mut vmis = latency::watching(cluster, kind::VMI, &namespace(size)).await;
        let before = self.decider.cpu_time()?;
        let start_again = async {
            for _ in 0..size {
                let vmi = loop {
                    let event = timeout(patience(), vmis.next()).await;
                    if let Some(watcher::Event::Delete(vmi)) =
                        event.context("no VMI was deleted")?
                    {
                        break vmi;
                    }
                };
                let vm = vms
                    .iter()
                    .find(|vm| vm.name == vmi.name())
                    .context("a strange VMI")?;
                vm.start(
                    cluster,
                    vmi.text("/metadata/ownerReferences/0/uid"),
                    ELSEWHERE,
                )
                .await?;
            }
            Ok(())
        };
        let all_end = async {
            let mut restarted = std::collections::BTreeSet::new();
            while restarted.len() < size {
                let event = timeout(patience(), records.next()).await;
                if let Some(watcher::Event::Apply(it)) = event.context("no evacuation ended")?
                    && it.text("/spec/vmi/namespace") == namespace(size)
                    && it.phase() == "Restarted"
                {
                    restarted.insert(it.name().to_owned());
                }
            }
            done.set(true);
            self.decider.cpu_time()
        };
        let (_, (), after, latency) = tokio::try_join!(
            for_all(&vms, async |vm| vm.mark(cluster).await),
            start_again,
            all_end,
            latency::measure_while(cluster, |_| !done.get()),
        )?;
        Ok((after - before, latency))
    }
}

/// A guest whose nodes, those of `vms` among them, are all down under a cordon that no record explains.
fn stray_cordons(mut link: Link, vms: &[Member]) -> impl Future<Output = ()> + use<> {
    let node = |index| {
        let mut vm = vms[0].clone();
        vm.name = format!("vm-{index}");
        let node = guests::node(&vm);
        let cordon = Cordon {
            evacuation: format!("lost-{index}"),
            vmi_uid: format!("{index:036}"),
            boot_id: node.boot_id.clone(),
        };
        Node {
            ready: false,
            cordoned: true,
            cordon: Some(cordon),
            ..node
        }
    };
    let mut nodes: Vec<_> = (0..STRAY_CORDONS).map(node).collect();
    async move {
        let (mut session, mut ticks) = (None, interval(CHANGE));
        for index in (0..STRAY_CORDONS).cycle() {
            tokio::select! {
                event = link.next() => if let Event::Connected(new) = event {
                    let _ = session.insert(new).snapshot([guests::update(&nodes)]).await;
                },
                _ = ticks.tick() => if let Some(session) = &session {
                    nodes[index].held ^= true;
                    let _ = session.send(guests::update(&nodes[index..=index])).await;
                },
            }
        }
    }
}
