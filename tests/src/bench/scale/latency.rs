//! From sending the patch that marks a VMI to seeing its VMIM in a watch.
//!
//! The baseline is a watcher that creates the VMIM itself and stores nothing. The two take turns,
//! so whatever else the machine does falls on both.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream::BoxStream};
use kube::runtime::watcher::Event;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::fleet::{Member, for_all};
use crate::{Cluster, Object, bench::percentile, kind, patience};

const NAMESPACE: &str = "latency";
const HOSTS: [&str; 2] = ["probe-0", "probe-1"];
const PROBES: usize = 50;
const SAMPLES: usize = 300;
/// Long enough for what a migration's end sets off, the decider's Events included, to be over.
const PAUSE: Duration = Duration::from_millis(300);

/// The median and the 99th percentile.
#[derive(Clone, Copy)]
pub struct Spread(pub Duration, pub Duration);

pub struct Latency {
    pub decant: Spread,
    pub bare: Spread,
}

fn probe(index: usize, guest: &str) -> Member {
    let name = format!("{}-{index}", if guest.is_empty() { "bare" } else { guest });
    Member {
        namespace: NAMESPACE.into(),
        guest: guest.into(),
        name,
        host: HOSTS[0].into(),
        migratable: true,
    }
}

pub async fn add_probes(cluster: &Cluster) -> Result<()> {
    cluster.add_namespace(NAMESPACE).await?;
    let probes = (0..PROBES).flat_map(|index| [probe(index, ""), probe(index, "probe")]);
    for_all(probes, async |probe| probe.add(cluster).await).await
}

pub async fn watching(
    cluster: &Cluster,
    kind: kind::Kind,
    namespace: &str,
) -> BoxStream<'static, Event<Value>> {
    let mut events = cluster.watch(kind, namespace);
    while !matches!(events.next().await, Some(Event::InitDone)) {}
    events
}

async fn bare_watcher(
    cluster: &Cluster,
    mut vmis: BoxStream<'static, Event<Value>>,
) -> Result<Latency> {
    loop {
        if let Event::Apply(vmi) = vmis.next().await.context("the watch ended")?
            && vmi.name().starts_with("bare")
            && !vmi.text("/status/evacuationNodeName").is_empty()
        {
            let migration =
                json!({"metadata": {"generateName": "bare-"}, "spec": {"vmiName": vmi.name()}});
            cluster.create(kind::VMIM, NAMESPACE, migration).await?;
        }
    }
}

pub async fn measure(cluster: &Cluster) -> Result<Latency> {
    measure_while(cluster, |samples| samples < SAMPLES).await
}

/// Takes samples while `more`, which is told how many there are, asks for them.
pub async fn measure_while(cluster: &Cluster, more: impl Fn(usize) -> bool) -> Result<Latency> {
    // Like Decant's calls, the baseline's are authenticated by token, authorised and audited.
    let account = cluster
        .using(&cluster.audited_kubeconfig(NAMESPACE, "bare").await?)
        .await?;
    let bare = bare_watcher(&account, watching(&account, kind::VMI, NAMESPACE).await);
    let mut migrations = watching(cluster, kind::VMIM, NAMESPACE).await;
    let samples = async {
        let mut samples = [vec![], vec![]];
        for index in (0..)
            .take_while(|taken| more(*taken))
            .map(|taken| taken % PROBES)
        {
            let mut moved = vec![];
            // Neither is always the one that finds the machine asleep.
            for side in [index % 2, 1 - index % 2] {
                let mut vm = probe(index, ["probe", ""][side]);
                let vmi = cluster.get(kind::VMI, NAMESPACE, &vm.name).await?;
                vm.host = vmi.text("/status/nodeName").into();
                let created = async {
                    loop {
                        match migrations.next().await {
                            Some(Event::Apply(it)) if it.text("/spec/vmiName") == vm.name => {
                                return (Instant::now(), it);
                            }
                            _ => {}
                        }
                    }
                };
                let start = Instant::now();
                let (marked, created) =
                    tokio::join!(vm.mark(cluster), timeout(patience(), created));
                let (end, migration) = marked.and(created.context("no VMIM came"))?;
                samples[side].push(end - start);
                moved.push((vm, migration));
                sleep(Duration::from_millis(10)).await;
            }
            for (vm, migration) in moved {
                let other = HOSTS[usize::from(vm.host == HOSTS[0])];
                vm.arrive(cluster, &migration, other).await?;
            }
            sleep(PAUSE).await;
        }
        let [decant, bare] =
            samples.map(|samples| Spread(percentile(&samples, 0.5), percentile(&samples, 0.99)));
        Ok(Latency { decant, bare })
    };
    tokio::select! {
        failed = bare => failed,
        latency = samples => latency,
    }
}
