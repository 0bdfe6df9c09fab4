//! Beside the real virt-controller: what virt-handler and a host's kubelet would write.
//!
//! It heeds the same knobs, and keeps the same journal, as the stand-in for all of KubeVirt.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Migration, Settings,
    admission::{self, allow, deny, rewrite},
    migration,
    state::{Space, set_phase},
    vmi::{self, CREATED_BY, DOMAIN},
};
use crate::{
    Object,
    cluster::{
        kubelet,
        object::{merge, now, set_condition},
    },
    kind,
};

const STATE: &str = "/status/migrationState";
const UNSCHEDULABLE_TIMEOUT: &str = "kubevirt.io/migrationUnschedulablePodTimeoutSeconds";
const JOB: &str = "kubevirt.io/migrationJobUID";

/// Admits a launcher pod. That is where a VM's first host is chosen, and where a migration is kept
/// from starting: virt-controller leaves it Pending until it has made the target pod.
pub(super) fn admit_pod(space: &Space, pod: &Value) -> Value {
    let (pool, mut pod) = (&space.pool, pod.clone());
    let Some(name) = pod["metadata"]["annotations"][DOMAIN]
        .as_str()
        .map(str::to_owned)
    else {
        return allow();
    };
    let (host, knobs) = pool.knobs(&name, |vm| (vm.host, vm.migration));
    if let Some(job) = pod["metadata"]["labels"][JOB].as_str() {
        let submitted = pool.memory().submitted.get(job).map(|at| at.elapsed());
        if knobs.held_up_by.is_some() {
            return deny(403, "exceeded quota: sandbox");
        }
        if knobs
            .starts_after
            .is_none_or(|after| submitted.unwrap_or_default() < after)
        {
            return deny(503, "the test holds this migration back");
        }
        if knobs.target_never_runs {
            pod["metadata"]["annotations"][kubelet::PHASE] = "Pending".into();
        }
    } else if is_first(space, &name, pod["metadata"]["labels"][CREATED_BY].text("")) {
        pod["spec"]["nodeName"] = json!(pool.hosts.get(host));
    }
    pod["metadata"]["annotations"][kubelet::EXIT] = "never".into();
    pod["metadata"]["annotations"][kubelet::CONTAINERS] = "true".into();
    rewrite(&[("/metadata", &pod["metadata"]), ("/spec", &pod["spec"])])
}

fn is_first(space: &Space, name: &str, uid: &str) -> bool {
    let first = &mut space.pool.memory().first_vmis;
    first.entry(name.into()).or_insert_with(|| uid.into()) == uid
}

/// A launcher ends when it has no guest to run, and never before.
pub(super) async fn run_pod(space: Arc<Space>, pod: Arc<Value>) -> Result<()> {
    let Some(name) = pod["metadata"]["annotations"][DOMAIN].as_str() else {
        return Ok(());
    };
    let has_ended = || {
        let Some(pod) = space.pods.latest(&pod) else {
            return Some(());
        };
        let vmi = space.vmis.get(&space.namespace, name).unwrap_or_default();
        let state = &vmi["status"]["migrationState"];
        let loser = if state["failed"] == true {
            "targetPod"
        } else {
            "sourcePod"
        };
        let has_lost = state["completed"] == true && state[loser] == pod.name();
        let has_guest = vmi.phase() == "Running"
            && vmi.uid() == pod["metadata"]["labels"][CREATED_BY]
            && vmi.text("/status/nodeName") == pod.text("/spec/nodeName");
        let is_over = vmi.uid() == pod["metadata"]["labels"][CREATED_BY] && vmi.finished();
        (has_lost || is_over || (pod.terminating() && !has_guest)).then_some(())
    };
    space.pool.until(has_ended).await;
    let exit = |pod: &mut Value| {
        let annotations = &mut pod["metadata"]["annotations"];
        annotations[kubelet::PHASE] = "Succeeded".into();
        annotations[kubelet::EXIT] = "0".into();
    };
    space.edit(kind::POD, &pod, exit).await
}

pub(super) async fn run_vmi(space: Arc<Space>, vmi: Arc<Value>) -> Result<()> {
    let pool = &space.pool;
    let is_ending = || {
        space
            .vmis
            .latest(&vmi)
            .is_none_or(|it| it.terminating() || it.finished())
    };
    let is_handed_over = || {
        space
            .vmis
            .latest(&vmi)
            .is_some_and(|it| it.phase() == "Scheduled")
    };
    pool.until(|| (is_ending() || is_handed_over()).then_some(()))
        .await;
    let runs = !is_ending();
    if runs {
        let (first, address) = (is_first(&space, vmi.name(), vmi.uid()), vmi::next_address());
        start(&space, &vmi, &address).await?;
        let life = async {
            tokio::try_join!(
                vmi::boot(&space, &vmi, first, &address),
                migrate_for_ever(&space, &vmi)
            )
        };
        let has_lost_its_pod = || {
            let host = space.vmis.latest(&vmi).unwrap_or_default()["status"]["nodeName"].clone();
            let mut pods = vmi::pods(&space, &vmi);
            pods.retain(|pod| pod["spec"]["nodeName"] == host && !pod.finished());
            !pods.is_empty() && pods.iter().all(|pod| pod.terminating())
        };
        tokio::select! {
            failed = life => drop(failed?),
            () = pool.until(|| (is_ending() || has_lost_its_pod()).then_some(())) => {}
        }
    }
    let last = space.vmis.latest(&vmi).unwrap_or_else(|| vmi.clone());
    if last.terminating() {
        vmi::record_deletion(&space, &last).await;
    }
    if runs {
        vmi::power_off(&space, &vmi).await?;
    }
    let stop = |vmi: &mut Value| {
        if matches!(vmi.phase(), "Scheduled" | "Running") {
            set_phase(vmi, vmi::final_phase(&space, vmi, runs));
        }
    };
    space.edit(kind::VMI, &vmi, stop).await?;
    if !last.terminating() {
        let is_deleted = || space.vmis.latest(&vmi).is_none_or(|it| it.terminating());
        pool.until(|| is_deleted().then_some(())).await;
        vmi::record_deletion(&space, &last).await;
    }
    Ok(())
}

async fn start(space: &Space, vmi: &Value, address: &str) -> Result<()> {
    let mut migratable = vmi::migratability(space, vmi);
    // virt-controller's patches test the conditions against its own encoding, which has these.
    migratable["lastProbeTime"] = Value::Null;
    migratable["lastTransitionTime"] = Value::Null;
    let run = |vmi: &mut Value| {
        set_phase(vmi, "Running");
        set_condition(vmi, "LiveMigratable", Some(migratable.clone()));
        // No target pod is made without one.
        vmi["status"]["selinuxContext"] = "none".into();
        vmi["status"]["interfaces"] =
            json!([{"name": "default", "ipAddress": address, "ipAddresses": [address]}]);
    };
    space.edit(kind::VMI, vmi, run).await
}

/// Carries out each migration that virt-controller hands over.
async fn migrate_for_ever(space: &Space, vmi: &Value) -> Result<()> {
    let mut last = String::new();
    loop {
        let next = || {
            let state = space.vmis.latest(vmi)?.pointer(STATE)?.clone();
            (state["migrationUid"] != last && state["completed"] != true).then_some(state)
        };
        let state = space.pool.until(next).await;
        last = state.text("/migrationUid").to_owned();
        let transfer = Transfer {
            space,
            vmi,
            job: &last,
        };
        // virt-controller ends a migration itself when its target pod goes.
        let is_over = || {
            transfer
                .state()
                .is_none_or(|it| it["completed"] == true && it["failed"] == true)
        };
        tokio::select! {
            done = transfer.run(state.text("/targetNode")) => done?,
            () = space.pool.until(|| is_over().then_some(())) => {}
        }
        let tidy = json!({"metadata": {"labels": {"kubevirt.io/migrationTargetNodeName": null}}});
        transfer.write(tidy).await?;
    }
}

struct Transfer<'a> {
    space: &'a Space,
    vmi: &'a Value,
    /// The VMIM's UID.
    job: &'a str,
}

impl Transfer<'_> {
    fn knobs(&self) -> Migration {
        self.space.pool.knobs(self.vmi.name(), |vm| vm.migration)
    }

    fn state(&self) -> Option<Value> {
        let state = self.space.vmis.latest(self.vmi)?.pointer(STATE)?.clone();
        (state["migrationUid"] == self.job).then_some(state)
    }

    /// Merges into the VMI, unless another migration has begun.
    async fn write(&self, patch: Value) -> Result<()> {
        let write = |vmi: &mut Value| {
            if vmi["status"]["migrationState"]["migrationUid"] == self.job {
                merge(vmi, &patch);
            }
        };
        self.space.edit(kind::VMI, self.vmi, write).await
    }

    async fn report(&self, state: Value) -> Result<()> {
        self.write(json!({"status": {"migrationState": state}}))
            .await
    }

    async fn run(&self, target: &str) -> Result<()> {
        let pool = &self.space.pool;
        pool.until(|| (!self.knobs().stuck_preparing).then_some(()))
            .await;
        self.report(json!({"targetNodeAddress": "127.0.0.1"}))
            .await?;
        let mode = if self.knobs().post_copy {
            "PostCopy"
        } else {
            "PreCopy"
        };
        self.report(json!({"startTimestamp": now(), "mode": mode}))
            .await?;
        let vmims = self.space.vmims.all();
        let vmim = vmims.iter().find(|it| it.uid() == self.job);
        for entry in &mut pool.memory().journal.migrations {
            if vmim.is_some_and(|it| it.name() == entry.name) {
                entry.started.get_or_insert_with(Timestamp::now);
            }
        }

        let is_aborted = || {
            let is_asked = self.state()?["abortRequested"] == true;
            (is_asked && !self.knobs().ignores_abort && !self.knobs().post_copy).then_some(())
        };
        let is_copied = tokio::select! {
            () = pool.delay(|| self.knobs().takes) => true,
            () = pool.until(is_aborted) => false,
        };
        pool.memory().in_flight.remove(self.job);
        if let Some(failure) = migration::failure(pool, self.vmi.name(), is_copied) {
            let mut patch = json!({"status": {"migrationState": failure}});
            if self.knobs().post_copy {
                patch["status"]["phase"] = "Failed".into();
            }
            return self.write(patch).await;
        }
        self.write(json!({
            "metadata": {
                "labels": {"kubevirt.io/nodeName": target},
                "annotations": {admission::EVICTION_SOURCE: null},
            },
            "status": {
                "nodeName": target, "evacuationNodeName": null,
                "migrationState": {"endTimestamp": now(), "targetNodeDomainDetected": true, "targetNodeDomainReadyTimestamp": now()},
            },
        }))
        .await?;
        self.report(json!({"completed": true})).await
    }
}

/// Keeps the journal, and wakes virt-controller when the test lets a held migration go.
pub(super) async fn run_vmim(space: Arc<Space>, vmim: Arc<Value>) -> Result<()> {
    let pool = &space.pool;
    migration::record_submission(pool, &vmim);
    pool.memory()
        .submitted
        .insert(vmim.uid().into(), tokio::time::Instant::now());
    let timeout = pool.memory().settings.unschedulable_timeout;
    if timeout != Settings::default().unschedulable_timeout {
        let seconds = timeout.as_secs().to_string();
        let set = |vmim: &mut Value| {
            vmim["metadata"]["annotations"][UNSCHEDULABLE_TIMEOUT] = seconds.as_str().into();
        };
        space.edit(kind::VMIM, &vmim, set).await?;
    }
    let knobs = || pool.knobs(vmim.text("/spec/vmiName"), |vm| vm.migration);
    let release = async {
        if knobs().held_up_by.is_some() || knobs().starts_after.is_none_or(|it| !it.is_zero()) {
            pool.until(|| knobs().held_up_by.is_none().then_some(()))
                .await;
            pool.delay(|| knobs().starts_after).await;
            let wake = |vmim: &mut Value| {
                vmim["metadata"]["annotations"]["sandbox.decant.dev/released"] = "".into()
            };
            space.edit(kind::VMIM, &vmim, wake).await?;
        }
        std::future::pending::<Result<()>>().await
    };
    let has_ended = || {
        space
            .vmims
            .latest(&vmim)
            .is_none_or(|it| it.finished())
            .then_some(())
    };
    tokio::select! {
        failed = release => failed?,
        () = pool.until(has_ended) => {}
    }
    pool.memory().in_flight.remove(vmim.uid());
    Ok(())
}
