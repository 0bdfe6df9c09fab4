//! The life of one VMIM, write by write in the order that KubeVirt makes them.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Migration, Submission,
    state::{Space, State, set_phase},
    vmi,
};
use crate::{
    Object,
    cluster::{
        kubelet,
        object::{merge, now, push, set_condition},
    },
    kind,
};

pub(super) const FINALIZER: &str = "kubevirt.io/migrationJobFinalize";
pub(super) const VMI_NAME: &str = "kubevirt.io/vmi-name";

/// Returns its place in the journal.
pub(super) fn record_submission(pool: &State, vmim: &Value) -> usize {
    let (by, at) = pool.caller(vmim);
    pool.note(vmim, format!("created by {by}"));
    let memory = &mut *pool.memory();
    memory.in_flight.insert(vmim.uid().into());
    let journal = &mut memory.journal;
    journal.most_in_flight = journal.most_in_flight.max(memory.in_flight.len());
    journal.migrations.push(Submission {
        vm: vmim.text("/spec/vmiName").into(),
        name: vmim.name().into(),
        by,
        at,
        started: None,
    });
    journal.migrations.len() - 1
}

/// Counts a transfer that has ended. If it failed, returns what goes into `migrationState`.
pub(super) fn failure(pool: &State, vm: &str, is_copied: bool) -> Option<Value> {
    let knobs = pool.knobs(vm, |vm| vm.migration);
    let attempt = {
        let attempts = &mut pool.memory().attempts;
        *attempts
            .entry(vm.into())
            .and_modify(|count| *count += 1)
            .or_insert(1)
    };
    let reason = match is_copied {
        false => "Live migration aborted",
        true if knobs.fails || attempt <= knobs.fails_first => "Live migration failed",
        true => return None,
    };
    Some(json!({
        "failed": true, "completed": true, "endTimestamp": now(), "failureReason": reason,
        "abortStatus": (!is_copied).then_some("Succeeded"),
    }))
}

pub(super) async fn run(space: Arc<Space>, vmim: Arc<Value>) -> Result<()> {
    let pool = &space.pool;
    let vm = vmim.text("/spec/vmiName");
    let entry = record_submission(pool, &vmim);
    let vmi = pool
        .cluster
        .find(kind::VMI, &space.namespace, vm)
        .await?
        .unwrap_or_default();
    let mut job = Job {
        space: &space,
        vmim: &vmim,
        vmi,
        entry,
        target: None,
        slot: None,
    };
    let succeeded = job.migrate().await?;
    job.finish(succeeded).await
}

struct Job<'a> {
    space: &'a Space,
    vmim: &'a Value,
    vmi: Value,
    entry: usize,
    target: Option<Value>,
    slot: Option<Slot<'a>>,
}

/// Those who wait race for a freed slot, so as in KubeVirt they are not served in order. Only
/// KubeVirt's own evacuations go first.
struct Slot<'a> {
    pool: &'a State,
    host: String,
    since: Timestamp,
}

impl<'a> Slot<'a> {
    fn take(pool: &'a State, host: &str, vmim: &Value) -> Option<Self> {
        let memory = &mut *pool.memory();
        let has_slot = |host: &str| {
            let from_host = memory.slots.iter().filter(|source| *source == host).count();
            memory.slots.len() < memory.settings.migrations_per_cluster
                && from_host < memory.settings.migrations_per_host
        };
        let critical = vmim["spec"]["priority"] == "system-critical";
        let overtaken = !critical && memory.critical.values().any(|host| has_slot(host));
        if overtaken || !has_slot(host) {
            if critical {
                memory.critical.insert(vmim.uid().into(), host.into());
            }
            return None;
        }
        memory.critical.remove(vmim.uid());
        memory.slots.push(host.into());
        Some(Self {
            pool,
            host: host.into(),
            since: Timestamp::now(),
        })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut memory = self.pool.memory();
        memory.journal.slots.push(self.since..Timestamp::now());
        if let Some(index) = memory.slots.iter().position(|source| *source == self.host) {
            memory.slots.swap_remove(index);
        }
        self.pool.wake();
    }
}

impl<'a> Job<'a> {
    fn pool(&self) -> &'a State {
        &self.space.pool
    }

    fn knobs(&self) -> Migration {
        self.pool()
            .knobs(self.vmim.text("/spec/vmiName"), |vm| vm.migration)
    }

    fn withdrawn(&self) -> bool {
        self.space
            .vmims
            .latest(self.vmim)
            .is_none_or(|vmim| vmim.terminating())
    }

    fn vmi_ended(&self) -> bool {
        self.space
            .vmis
            .latest(&self.vmi)
            .is_none_or(|vmi| vmi.finished())
    }

    /// Gives up on `wait` if the VMI ends, or if `abortable` and the VMIM is deleted.
    async fn unless_stopped<T>(&self, abortable: bool, wait: impl Future<Output = T>) -> Option<T> {
        let stopped = || (self.vmi_ended() || (abortable && self.withdrawn())).then_some(());
        tokio::select! {
            biased;
            () = self.pool().until(stopped) => None,
            value = wait => Some(value),
        }
    }

    async fn status(&self, change: impl Fn(&mut Value)) -> Result<()> {
        self.space
            .edit_part(kind::VMIM, self.vmim, "/status", change)
            .await
    }

    async fn enter(&self, phase: &str) -> Result<()> {
        self.pool().note(self.vmim, phase);
        self.status(|vmim| set_phase(vmim, phase)).await
    }

    /// Merges into the VMI's `migrationState`.
    async fn report(&self, state: Value) -> Result<()> {
        let report = |vmi: &mut Value| merge(&mut vmi["status"]["migrationState"], &state);
        self.space.edit(kind::VMI, &self.vmi, report).await
    }

    async fn note_abort(&self) -> Result<()> {
        let condition = json!({"status": "True", "lastProbeTime": now()});
        self.status(|vmim| set_condition(vmim, "migrationAbortRequested", Some(condition.clone())))
            .await
    }

    async fn migrate(&mut self) -> Result<bool> {
        let (space, pool) = (self.space, self.pool());
        self.enter("Pending").await?;
        if let Some(condition) = self.knobs().held_up_by {
            self.status(|vmim| set_condition(vmim, condition, Some(json!({"status": "True"}))))
                .await?;
            let freed = pool.until(|| self.knobs().held_up_by.is_none().then_some(()));
            if self.unless_stopped(true, freed).await.is_none() {
                return Ok(false);
            }
            self.status(|vmim| set_condition(vmim, condition, None))
                .await?;
        }
        let turn = async {
            pool.delay(|| self.knobs().starts_after).await;
            pool.until(|| {
                let vmi = space.vmis.latest(&self.vmi)?;
                let host = vmi.text("/status/nodeName");
                let active: Vec<_> = vmi::pods(space, &vmi)
                    .into_iter()
                    .filter(|p| !p.finished())
                    .collect();
                let [source] = &active[..] else { return None };
                let ready = vmi.phase() == "Running"
                    && !vmi.terminating()
                    && source.text("/spec/nodeName") == host;
                Some((
                    ready.then(|| Slot::take(pool, host, self.vmim))??,
                    source.clone(),
                ))
            })
            .await
        };
        let Some((slot, source)) = self.unless_stopped(true, turn).await else {
            return Ok(false);
        };
        self.slot = Some(slot);

        let target = pool
            .cluster
            .create(kind::POD, &space.namespace, self.target_pod())
            .await?;
        self.target = Some(target.clone());
        self.enter("Scheduling").await?;
        let placed = pool.until(|| {
            space
                .pods
                .latest(&target)
                .filter(|pod| pod.phase() == "Running")
        });
        // KubeVirt gives no reason on the VMIM: only the pod had one.
        let limit = pool.memory().settings.unschedulable_timeout;
        let placed = tokio::time::timeout(limit, placed);
        let Some(Ok(target)) = self.unless_stopped(true, placed).await else {
            return Ok(false);
        };
        self.enter("Scheduled").await?;

        let state = json!({
            "migrationUid": self.vmim.uid(),
            "sourceNode": source["spec"]["nodeName"], "sourcePod": source.name(),
            "targetNode": target["spec"]["nodeName"], "targetPod": target.name(),
        });
        let hand_off = |vmi: &mut Value| vmi["status"]["migrationState"] = state.clone();
        space.edit(kind::VMI, &self.vmi, hand_off).await?;
        self.enter("PreparingTarget").await?;
        let prepared = pool.until(|| (!self.knobs().stuck_preparing).then_some(()));
        if self.unless_stopped(false, prepared).await.is_none() {
            return Ok(false);
        }
        self.enter("TargetReady").await?;
        self.transfer(&source, &target).await
    }

    fn target_pod(&self) -> Value {
        let mut pod = vmi::launcher(&self.vmi);
        let apart = json!({
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {vmi::CREATED_BY: self.vmi.uid()}},
        });
        let terms = &mut pod["spec"]["affinity"]["podAntiAffinity"];
        push(
            &mut terms["requiredDuringSchedulingIgnoredDuringExecution"],
            apart,
        );
        pod["metadata"]["labels"]["kubevirt.io/migrationJobUID"] = self.vmim.uid().into();
        if self.knobs().target_never_runs {
            pod["metadata"]["annotations"][kubelet::PHASE] = "Pending".into();
        }
        pod
    }

    async fn transfer(&self, source: &Value, target: &Value) -> Result<bool> {
        let pool = self.pool();
        let mode = if self.knobs().post_copy {
            "PostCopy"
        } else {
            "PreCopy"
        };
        self.report(
            json!({"targetNodeAddress": "127.0.0.1", "startTimestamp": now(), "mode": mode}),
        )
        .await?;
        pool.memory().journal.migrations[self.entry].started = Some(Timestamp::now());
        self.enter("Running").await?;

        let mut copy = std::pin::pin!(pool.delay(|| self.knobs().takes));
        let mut copied = self.unless_stopped(true, &mut copy).await;
        let aborting = copied.is_none() && self.withdrawn();
        if aborting {
            self.note_abort().await?;
            self.report(json!({"abortRequested": true})).await?;
            if self.knobs().ignores_abort || self.knobs().post_copy {
                copied = self.unless_stopped(false, &mut copy).await;
            }
        }
        pool.memory().in_flight.remove(self.vmim.uid());
        if self.vmi_ended() {
            return Ok(false);
        }
        if let Some(state) = failure(pool, self.vmi.name(), copied.is_some()) {
            self.report(state).await?;
            if self.knobs().post_copy {
                self.space
                    .edit(kind::VMI, &self.vmi, |vmi| set_phase(vmi, "Failed"))
                    .await?;
            }
            return Ok(false);
        }

        let host = &target["spec"]["nodeName"];
        let arrived = json!({
            "metadata": {
                "labels": {"kubevirt.io/nodeName": host},
                "annotations": {super::admission::EVICTION_SOURCE: null},
            },
            "status": {"nodeName": host, "evacuationNodeName": null, "migrationState": {"endTimestamp": now()}},
        });
        self.space
            .edit(kind::VMI, &self.vmi, |vmi| merge(vmi, &arrived))
            .await?;
        self.report(json!({"completed": true})).await?;
        // A real kubelet would report the source as running again, for as long as its container does.
        let expire = |pod: &mut Value| pod["spec"]["activeDeadlineSeconds"] = 1.into();
        self.space.edit(kind::POD, source, expire).await?;
        let complete = |pod: &mut Value| pod["status"] = json!({"phase": "Succeeded"});
        self.space
            .edit_part(kind::POD, source, "/status", complete)
            .await?;
        Ok(true)
    }

    async fn finish(mut self, succeeded: bool) -> Result<()> {
        let cluster = &self.pool().cluster;
        if let Some(target) = self.target.as_ref().filter(|_| !succeeded) {
            cluster.remove(kind::POD, target).await?;
        }
        if self.withdrawn() {
            self.note_abort().await?;
        }
        self.pool().memory().in_flight.remove(self.vmim.uid());
        self.enter(if succeeded { "Succeeded" } else { "Failed" })
            .await?;
        self.slot = None;
        self.pool().memory().critical.remove(self.vmim.uid());
        self.pool().wake();
        let vmi = cluster
            .find(
                kind::VMI,
                &self.space.namespace,
                self.vmim.text("/spec/vmiName"),
            )
            .await?;
        let state = &vmi.unwrap_or_default()["status"]["migrationState"];
        if state["migrationUid"] == self.vmim.uid() {
            self.status(|vmim| vmim["status"]["migrationState"] = state.clone())
                .await?;
        }
        self.space.release(kind::VMIM, self.vmim).await
    }
}
