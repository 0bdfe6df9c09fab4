//! The life of one VMI, its launcher pod and the guest node inside it.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Deletion, WhileDown, evacuation, hotplug,
    state::{Space, owner, set_phase},
};
use crate::{
    Object,
    cluster::refusal,
    cluster::{
        kubelet,
        object::{now, push, set_condition},
    },
    kind, secs,
};

pub(super) const FINALIZER: &str = "kubevirt.io/foregroundDeleteVirtualMachine";
pub(super) const MARK: &str = "/status/evacuationNodeName";
pub(super) const DOMAIN: &str = "kubevirt.io/domain";
pub(super) const CREATED_BY: &str = "kubevirt.io/created-by";

/// A launcher pod that is placed as the VMI asks. It ends when the VMI's task ends it.
pub(super) fn launcher(vmi: &Value) -> Value {
    let spec = &vmi["spec"];
    let mut labels = vmi["metadata"]["labels"].clone();
    labels["kubevirt.io"] = "virt-launcher".into();
    labels[CREATED_BY] = vmi.uid().into();
    let memory = spec["domain"]["memory"]["guest"].as_str().unwrap_or("0");
    json!({
        "metadata": {
            "generateName": format!("virt-launcher-{}-", vmi.name()),
            "labels": labels,
            "annotations": {DOMAIN: vmi.name(), kubelet::EXIT: "never"},
            "ownerReferences": owner(kind::VMI, vmi),
        },
        "spec": {
            "containers": [{"name": "compute", "image": crate::nodes::IMAGE, "resources": {"requests": {"memory": memory}}}],
            // For these, `kubectl drain` needs --delete-emptydir-data.
            "volumes": [{"name": "private", "emptyDir": {}}],
            "nodeSelector": spec["nodeSelector"],
            "affinity": spec["affinity"],
            "tolerations": spec["tolerations"],
            "topologySpreadConstraints": spec["topologySpreadConstraints"],
        },
    })
}

pub(super) fn pods(space: &Space, vmi: &Value) -> Vec<Arc<Value>> {
    let prefix: String = format!("virt-launcher-{}-", vmi.name())
        .chars()
        .take(58)
        .collect();
    let mut pods = space.pods.starting(&space.namespace, &prefix);
    pods.retain(|pod| pod["metadata"]["labels"][CREATED_BY] == vmi.uid());
    pods
}

/// Tries for as long as admission refuses it, and says so on the VMI. `None` if that ends first.
async fn create_pod(
    space: &Space,
    vmi: &Value,
    pod: Value,
    ending: impl Fn() -> bool,
) -> Result<Option<Value>> {
    let cluster = &space.pool.cluster;
    loop {
        let created = cluster
            .create(kind::POD, &space.namespace, pod.clone())
            .await;
        let refused = created.as_ref().err().and_then(refusal);
        let Some(status) = refused.filter(|it| matches!(it.code, 403 | 422)) else {
            return created.map(Some);
        };
        let message = format!("failed to create virtual machine pod: {}", status.message);
        let failed = json!({"status": "False", "reason": "FailedCreate", "message": message});
        let say = |vmi: &mut Value| {
            if vmi.condition("Synchronized").is_none() {
                set_condition(vmi, "Synchronized", Some(failed.clone()));
            }
        };
        space.edit(kind::VMI, vmi, say).await?;
        tokio::time::sleep(crate::secs(1)).await;
        if ending() {
            return Ok(None);
        }
    }
}

pub(super) async fn run(space: Arc<Space>, vmi: Arc<Value>) -> Result<()> {
    let (pool, cluster) = (&space.pool, &space.pool.cluster);
    let ending = || {
        space
            .vmis
            .latest(&vmi)
            .is_none_or(|vmi| vmi.terminating() || vmi.finished())
    };
    let first = {
        let mut memory = pool.memory();
        let boots = memory.boots.entry(vmi.name().into()).or_default();
        *boots += 1;
        *boots == 1
    };

    let mut pod = launcher(&vmi);
    if first {
        pod["spec"]["nodeName"] = json!(pool.hosts.get(pool.knobs(vmi.name(), |vm| vm.host)));
    }
    let Some(pod) = create_pod(&space, &vmi, pod, ending).await? else {
        return Ok(());
    };
    space
        .edit(kind::VMI, &vmi, |vmi| {
            set_condition(vmi, "Synchronized", None);
            set_phase(vmi, "Scheduling");
            if !vmi.terminating()
                && !vmi
                    .items("/metadata/finalizers")
                    .contains(&FINALIZER.into())
            {
                push(&mut vmi["metadata"]["finalizers"], FINALIZER.into());
            }
        })
        .await?;
    let placed = pool.until(|| match space.pods.latest(&pod) {
        _ if ending() => Some(None),
        pod => pod.filter(|pod| pod.phase() == "Running").map(Some),
    });

    let running = placed.await;
    if let Some(pod) = &running {
        let address = next_address();
        start(&space, &vmi, pod, first, &address).await?;
        let life = async {
            tokio::try_join!(
                boot(&space, &vmi, first, &address),
                mirror_mark(&space, &vmi),
                evacuation::run(&space, &vmi),
                hotplug::unplug_once_drained(&space, &vmi),
            )
        };
        let lost = || {
            pods(&space, &vmi)
                .iter()
                .all(|pod| pod.terminating() || pod.finished())
        };
        tokio::select! {
            failed = life => drop(failed?),
            () = pool.until(|| (ending() || lost()).then_some(())) => {}
        }
    }

    let last = space.vmis.latest(&vmi).unwrap_or_else(|| vmi.clone());
    if last.terminating() {
        record_deletion(&space, &last).await;
    }
    shut_down(&space, &vmi, &pod, running.is_some()).await?;
    pool.until(|| {
        space
            .vmis
            .latest(&vmi)
            .is_none_or(|vmi| vmi.terminating())
            .then_some(())
    })
    .await;
    if !last.terminating() {
        record_deletion(&space, &last).await;
    }
    for vmim in space
        .vmims
        .all()
        .iter()
        .filter(|vmim| vmim.text("/spec/vmiName") == vmi.name())
    {
        cluster.remove(kind::VMIM, vmim).await?;
    }
    space.release(kind::VMI, &vmi).await
}

pub(super) fn next_address() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(Ipv4Addr::new(10, 244, 0, 1).to_bits());
    Ipv4Addr::from_bits(NEXT.fetch_add(1, Ordering::Relaxed)).to_string()
}

/// Its condition `LiveMigratable`.
pub(super) fn migratability(space: &Space, vmi: &Value) -> Value {
    match space.pool.knobs(vmi.name(), |vm| vm.migratable) {
        true => json!({"status": "True"}),
        false => json!({
            "status": "False", "reason": "DisksNotLiveMigratable",
            "message": "cannot migrate VMI: a disk is not shared",
        }),
    }
}

async fn start(space: &Space, vmi: &Value, pod: &Value, first: bool, address: &str) -> Result<()> {
    let host = pod.text("/spec/nodeName");
    let migratable = migratability(space, vmi);
    let plugged = first
        && space
            .pool
            .knobs(vmi.name(), |vm| vm.unplugs_after.is_some());
    space.pool.note(vmi, format!("runs on {host}"));
    space
        .edit(kind::VMI, vmi, |vmi| {
            set_phase(vmi, "Running");
            set_condition(
                vmi,
                "Ready",
                Some(json!({"status": "True", "lastTransitionTime": now()})),
            );
            set_condition(vmi, "LiveMigratable", Some(migratable.clone()));
            if plugged {
                hotplug::plug(vmi);
            }
            vmi["metadata"]["labels"]["kubevirt.io/nodeName"] = host.into();
            vmi["status"]["nodeName"] = host.into();
            vmi["status"]["interfaces"] =
                json!([{"name": "default", "ipAddress": address, "ipAddresses": [address]}]);
        })
        .await
}

pub(super) async fn boot(space: &Space, vmi: &Value, first: bool, address: &str) -> Result<()> {
    let pool = &space.pool;
    if !first {
        pool.delay(|| pool.knobs(vmi.name(), |vm| vm.boot.takes))
            .await;
    }
    if let (Some(guest), node) = pool.knobs(vmi.name(), |vm| (vm.guest.clone(), vm.node.clone())) {
        guest.boot_node(node, address).await?;
        pool.note(vmi, "its node is Ready");
    }
    Ok(())
}

/// Keeps the condition `EvictionRequested` one write behind the mark, for ever.
async fn mirror_mark(space: &Space, vmi: &Value) -> Result<()> {
    const CONDITION: &str = "EvictionRequested";
    let behind = |vmi: &Value| vmi.text(MARK).is_empty() == vmi.is(CONDITION);
    let mut seen = None;
    loop {
        let stale = || {
            space
                .vmis
                .latest(vmi)
                .filter(|vmi| behind(vmi) && seen.as_ref() != Some(vmi))
        };
        seen = Some(space.pool.until(stale).await);
        space
            .edit(kind::VMI, vmi, |vmi| {
                let condition = json!({
                    "status": "True", "reason": CONDITION, "message": "VMI is marked for eviction",
                    "lastProbeTime": now(), "lastTransitionTime": now(),
                });
                if behind(vmi) {
                    let marked = !vmi.text(MARK).is_empty();
                    set_condition(vmi, CONDITION, marked.then_some(condition));
                }
            })
            .await?;
    }
}

pub(super) async fn record_deletion(space: &Space, vmi: &Value) {
    let pool = &space.pool;
    let (by, at) = pool.caller(vmi);
    let (guest, node) = pool.knobs(vmi.name(), |vm| {
        (vm.guest.clone(), vm.node.name().to_owned())
    });
    let (mut cordoned, mut pods) = (false, vec![]);
    if let Some(guest) = guest {
        let look = async { tokio::join!(guest.is_cordoned(&node), guest.pods_on(&node)) };
        // The test may have stopped the guest's API server.
        if let Ok((cordon, left)) = tokio::time::timeout(secs(10), look).await {
            cordoned = cordon.unwrap_or_default();
            pods = left
                .iter()
                .flatten()
                .map(|pod| pod.name().to_owned())
                .collect();
        }
    }
    pool.note(
        vmi,
        format!("deleted by {by}; node cordoned: {cordoned}; pods left: {pods:?}"),
    );
    let (vm, uid, host) = (
        vmi.name().into(),
        vmi.uid().into(),
        vmi.text("/status/nodeName").into(),
    );
    pool.memory().journal.deletions.push(Deletion {
        vm,
        uid,
        host,
        by,
        at,
        cordoned,
        pods,
    });
}

/// Waits until the guest has shut down, and takes its node down.
pub(super) async fn power_off(space: &Space, vmi: &Value) -> Result<()> {
    let pool = &space.pool;
    pool.delay(|| pool.knobs(vmi.name(), |vm| vm.shutdown))
        .await;
    let (guest, node, while_down) = pool.knobs(vmi.name(), |vm| {
        (
            vm.guest.clone(),
            vm.node.name().to_owned(),
            vm.boot.while_down,
        )
    });
    match (guest, while_down) {
        (Some(guest), WhileDown::NotReady) => guest.halt_node(&node).await?,
        (Some(guest), WhileDown::Deleted) => guest.delete(kind::NODE, "", &node).await?,
        _ => {}
    }
    Ok(())
}

pub(super) fn final_phase(space: &Space, vmi: &Value, ran: bool) -> &'static str {
    match ran && !space.pool.knobs(vmi.name(), |vm| vm.is_killed) {
        true => "Succeeded",
        false => "Failed",
    }
}

async fn shut_down(space: &Space, vmi: &Value, first_pod: &Value, ran: bool) -> Result<()> {
    let cluster = &space.pool.cluster;
    // The mirror may not hold the first pod yet.
    let all_pods = || {
        let mut all = pods(space, vmi);
        all.retain(|pod| pod.uid() != first_pod.uid());
        all.into_iter().chain([Arc::new(first_pod.clone())])
    };
    for pod in all_pods() {
        cluster
            .delete(kind::POD, &space.namespace, pod.name())
            .await?;
    }
    let not_ready =
        json!({"status": "False", "reason": "PodTerminating", "lastTransitionTime": now()});
    space
        .edit(kind::VMI, vmi, |vmi| {
            set_condition(vmi, "Ready", Some(not_ready.clone()))
        })
        .await?;
    if ran {
        power_off(space, vmi).await?;
    }
    space
        .edit(kind::VMI, vmi, |vmi| {
            if !vmi.finished() {
                set_phase(vmi, final_phase(space, vmi, ran));
            }
        })
        .await?;
    for pod in all_pods() {
        cluster.remove(kind::POD, &pod).await?;
    }
    Ok(())
}
