//! The infra actuator's check for room, held against the real kube-scheduler on random fleets.
//!
//! The actuator gives its verdict on each fleet's marked VM. The VM's pod is then deleted and made
//! again, as in a restart, and the scheduler gives its own.

mod fleet;

use std::{collections::BTreeMap, ops::Range};

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{
    GetInfraStateRequest, Room, RoomState,
    infra_actuator_service_client::InfraActuatorServiceClient,
};
use decant_tests::{
    Cluster, Object, eventually,
    harness::{INFRA, Install},
    kind,
    kubevirt::Infra,
    process::Port,
    run,
};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use self::fleet::{Fleet, Life, NAMESPACES, RUNTIME_CLASS};

/// Starting a cluster is quicker than emptying one.
const FLEETS_PER_CLUSTER: u64 = 200;
const HOME: &str = NAMESPACES[0];

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| {
        text.parse()
            .with_context(|| format!("{name} must be a number"))
    })
}

async fn for_each(fleets: &[Fleet], call: impl AsyncFn(&Fleet) -> Result<()>) -> Result<()> {
    let calls = fleets
        .iter()
        .map(async |fleet| call(fleet).await.with_context(|| fleet.name.clone()));
    stream::iter(calls).buffer_unordered(8).try_collect().await
}

async fn build(cluster: &Cluster, fleet: &Fleet) -> Result<()> {
    let name = &fleet.name;
    for host in &fleet.hosts {
        cluster.create(kind::NODE, "", host.clone()).await?;
    }
    for (pod, life) in &fleet.pods {
        let (namespace, name) = (pod.namespace(), pod.name());
        cluster.create(kind::POD, namespace, pod.clone()).await?;
        match life {
            Life::Running => {}
            // Its host has no kubelet, so it stays.
            Life::Terminating => cluster.delete(kind::POD, namespace, name).await?,
            Life::Finished => {
                let finished = json!({"status": {"phase": "Succeeded"}});
                cluster
                    .patch(kind::POD, namespace, &format!("{name}/status"), finished)
                    .await?;
            }
        }
    }
    if let Some(hosts) = &fleet.volume {
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        let spec = json!({"capacity": size, "accessModes": modes, "local": {"path": "/disk"}, "nodeAffinity": {"required": hosts}});
        cluster
            .create(
                kind::PV,
                "",
                json!({"metadata": {"name": name}, "spec": spec}),
            )
            .await?;
        let claim = json!({
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": name, "accessModes": modes, "resources": {"requests": size}},
        });
        cluster.create(kind::PVC, HOME, claim).await?;
    }

    let mut spec = json!({"evictionStrategy": "External", "domain": {"devices": {}}});
    for field in [
        "nodeSelector",
        "affinity",
        "tolerations",
        "topologySpreadConstraints",
        "volumes",
    ] {
        if let Some(value) = fleet.launcher["spec"].get(field) {
            spec[field] = value.clone();
        }
    }
    let template = json!({"spec": without_nulls(spec)});
    let vm = json!({"metadata": {"name": name}, "spec": {"runStrategy": "Always", "template": template}});
    cluster.create(kind::VM, HOME, vm).await?;
    let host = fleet.hosts[0].name();
    let vmi = json!({
        "metadata": {"name": name, "labels": {"decant.dev/guest": "any"}},
        "spec": template["spec"],
        "status": {"phase": "Running", "nodeName": host, "evacuationNodeName": host},
    });
    let vmi = cluster.create(kind::VMI, HOME, vmi).await?;
    let mut pod = fleet.launcher.clone();
    pod["metadata"]["labels"]["kubevirt.io/created-by"] = vmi.uid().into();
    pod["spec"]["nodeName"] = host.into();
    cluster.create(kind::POD, HOME, pod).await.map(drop)
}

/// KubeVirt's own schemas drop them, and the minimal ones do not.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(all) => all.into_iter().map(without_nulls).collect(),
        Value::Object(all) => (all.into_iter())
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        value => value,
    }
}

/// An actuator that starts now has seen everything when it first speaks. It needs no decider.
async fn actuators_verdicts(cluster: &Cluster, count: usize) -> Result<BTreeMap<String, Room>> {
    let install = Install::new(cluster, "decant").await?;
    let no_decider = Port::reserve()?;
    let actuator = install
        .cluster_wide_actuator(INFRA, cluster, no_decider.addr)
        .await?
        .start()?;
    eventually("the actuator has judged every VM", async || {
        let channel = install
            .actuator_channel("operator/tester", actuator.addr())
            .await?;
        let state = InfraActuatorServiceClient::new(channel)
            .get_infra_state(GetInfraStateRequest::default())
            .await?;
        let vms = state.into_inner().vms.into_iter();
        let verdicts: BTreeMap<_, _> = vms
            .filter_map(|vm| Some((vm.name?.name, vm.way_back?.room?)))
            .collect();
        ensure!(verdicts.len() == count, "it has judged {}", verdicts.len());
        Ok(verdicts)
    })
    .await
}

/// For each fleet, the actuator's verdict and the scheduler's complaint, if it has one.
async fn compare(seeds: Range<u64>) -> Result<Vec<(String, Room, Option<String>)>> {
    let cluster = Infra::start().await?;
    for name in NAMESPACES {
        let namespace = json!({"metadata": {"name": name, "labels": {"team": name}}});
        cluster.create(kind::NAMESPACE, "", namespace).await?;
    }
    let overhead = json!({"podFixed": {"cpu": "700m", "memory": "1Gi"}});
    let class =
        json!({"metadata": {"name": RUNTIME_CLASS}, "handler": "any", "overhead": overhead});
    cluster
        .create(
            kind::of("node.k8s.io/v1", "RuntimeClass", "runtimeclasses"),
            "",
            class,
        )
        .await?;
    let fleets: Vec<_> = seeds.map(Fleet::new).collect();
    for_each(&fleets, async |fleet| build(&cluster, fleet).await).await?;

    let mut verdicts = actuators_verdicts(&cluster, fleets.len()).await?;
    for_each(&fleets, async |fleet| {
        cluster
            .remove(kind::POD, &cluster.get(kind::POD, HOME, &fleet.name).await?)
            .await?;
        let mut pod = fleet.launcher.clone();
        pod["metadata"]["labels"]["restarted"] = "true".into();
        cluster.create(kind::POD, HOME, pod).await.map(drop)
    })
    .await?;
    let pods = eventually("the scheduler has judged every pod", async || {
        let pods = cluster
            .select(kind::POD, HOME, "labelSelector=restarted")
            .await?;
        let judged = |pod: &Value| {
            pod.condition("PodScheduled")
                .is_some_and(|it| it["status"] == "True" || it["reason"] == "Unschedulable")
        };
        ensure!(pods.len() == fleets.len() && pods.iter().all(judged));
        Ok(pods)
    })
    .await?;
    let both = |pod: &Value| {
        let room = verdicts.remove(pod.name()).context("no verdict")?;
        let refusal = pod
            .condition("PodScheduled")
            .filter(|it| it["status"] == "False");
        Ok((
            pod.name().to_owned(),
            room,
            refusal.map(|it| it.text("/message").to_owned()),
        ))
    };
    pods.iter().map(both).collect()
}

#[test]
fn the_check_for_room_agrees_with_the_scheduler() {
    run(async {
        let first = setting("DECANT_FIRST_FLEET", 0)?;
        let count = setting("DECANT_FLEETS", FLEETS_PER_CLUSTER)?;
        let mut all = Vec::new();
        for start in (first..first + count).step_by(FLEETS_PER_CLUSTER as usize) {
            all.extend(compare(start..(start + FLEETS_PER_CLUSTER).min(first + count)).await?);
        }
        let (placed, refused): (Vec<_>, Vec<_>) =
            all.iter().partition(|(_, _, refusal)| refusal.is_none());
        let rash: Vec<_> = refused
            .iter()
            .filter(|(_, room, _)| room.state() != RoomState::None)
            .collect();
        let timid: Vec<_> = placed
            .iter()
            .filter(|(_, room, _)| room.state() != RoomState::Fits)
            .collect();
        eprintln!(
            "the scheduler placed {} and refused {}; the check wrongly passed {} and wrongly held {}",
            placed.len(),
            refused.len(),
            rash.len(),
            timid.len()
        );
        assert!(rash.is_empty(), "{rash:#?}");
        assert!(timid.len() * 100 < all.len(), "{timid:#?}");

        // Agreement means little unless both answers are common and every rule has had its say.
        assert!(placed.len().min(refused.len()) * 4 > all.len());
        let rules = [
            "of cpu",
            "of memory",
            "of hugepages-2Mi",
            "of example.com/gpu",
            "limit of pods",
            "node selector",
            "volumes",
            "cordoned",
            "taint",
            "its pod affinity",
            "its pod anti-affinity",
            "another pod's",
            "spread",
        ];
        for rule in rules {
            assert!(
                refused
                    .iter()
                    .any(|(_, room, _)| room.message.contains(rule)),
                "{rule}"
            );
        }
        Ok(())
    });
}
