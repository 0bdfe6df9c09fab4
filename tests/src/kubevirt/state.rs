//! What the stand-in's tasks share, and the one task that each VM, VMI and VMIM gets.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{Vm, handler, migration, vm, vmi};
use crate::{
    Cluster, Object,
    cluster::{
        mirror::Mirror,
        object::{now, push},
    },
    kind,
    runner::note,
};

/// KubeVirt's configuration. Each pool has its own, as though it were a cluster.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub migrations_per_cluster: usize,
    pub migrations_per_host: usize,
    /// `false` is KubeVirt before 1.7.
    pub evacuate_cancel: bool,
    /// A migration fails when its target pod has had no host for this long.
    pub unschedulable_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            migrations_per_cluster: 5,
            migrations_per_host: 2,
            evacuate_cancel: true,
            unschedulable_timeout: Duration::from_secs(300),
        }
    }
}

/// What the stand-in has seen, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub migrations: Vec<Submission>,
    pub deletions: Vec<Deletion>,
    /// The most VMIMs that were waiting or copying at once.
    pub most_in_flight: usize,
    /// Each time that a migration held a slot.
    pub slots: Vec<Range<Timestamp>>,
}

/// A VMIM was created.
#[derive(Clone, Debug)]
pub struct Submission {
    pub vm: String,
    pub name: String,
    pub by: String,
    pub at: Timestamp,
    /// When it began to run, if it has.
    pub started: Option<Timestamp>,
}

/// A VMI was deleted.
#[derive(Clone, Debug)]
pub struct Deletion {
    pub vm: String,
    pub uid: String,
    pub host: String,
    /// A user name: [`crate::cluster::ADMIN`] for the test and for the stand-in.
    pub by: String,
    pub at: Timestamp,
    /// Whether its node was cordoned then.
    pub cordoned: bool,
    /// The pods that were still on its node.
    pub pods: Vec<String>,
}

#[derive(Default)]
pub(super) struct Memory {
    pub settings: Settings,
    pub journal: Journal,
    pub vms: HashMap<String, Vm>,
    /// How many VMIs each VM has had.
    pub boots: HashMap<String, usize>,
    /// The source host of each migration that holds a slot.
    pub slots: Vec<String>,
    /// The source host of each of KubeVirt's own evacuations that waits for one, by UID.
    pub critical: HashMap<String, String>,
    /// How many migrations of each VM have run to their end.
    pub attempts: HashMap<String, usize>,
    pub in_flight: HashSet<String>,
    /// Who created a VMIM or deleted a VMI, and when, by UID.
    pub callers: HashMap<String, (String, Timestamp)>,
    /// For `handler`: the UID of each VM's first VMI, and when each VMIM was first seen, by UID.
    pub first_vmis: HashMap<String, String>,
    pub submitted: HashMap<String, Instant>,
}

/// One pool's share of the stand-in.
pub(super) struct State {
    pub cluster: Cluster,
    /// The real virt-controller runs there.
    pub is_upstream: bool,
    pub hosts: Vec<String>,
    pub log: PathBuf,
    pub memory: Mutex<Memory>,
    pub changed: watch::Sender<()>,
    pub stopped: CancellationToken,
}

impl State {
    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap()
    }

    pub fn wake(&self) {
        self.changed.send_replace(());
    }

    /// Reads a VM's knobs. One that a test created by hand has the defaults.
    pub fn knobs<T>(&self, name: &str, read: impl FnOnce(&Vm) -> T) -> T {
        read(
            self.memory()
                .vms
                .entry(name.into())
                .or_insert_with(|| Vm::new(name)),
        )
    }

    pub fn caller(&self, object: &Value) -> (String, Timestamp) {
        let caller = self.memory().callers.remove(object.uid());
        caller.unwrap_or_else(|| (String::new(), Timestamp::now()))
    }

    pub fn note(&self, object: &Value, what: impl std::fmt::Display) {
        note(
            &self.log,
            format!("{} {}: {what}", object.text("/kind"), object.name()),
        );
    }

    /// Waits until `check` gives something. It runs after every change in the pool.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut changed = self.changed.subscribe();
        loop {
            if let Some(value) = check() {
                return value;
            }
            let _ = changed.changed().await;
        }
    }

    /// Waits for a time that a test may change meanwhile. `None` is for ever.
    pub async fn delay(&self, time: impl Fn() -> Option<Duration>) {
        let start = Instant::now();
        let mut changed = self.changed.subscribe();
        loop {
            match time() {
                Some(time) if start.elapsed() >= time => return,
                Some(time) => drop(timeout_at(start + time, changed.changed()).await),
                None => drop(changed.changed().await),
            }
        }
    }

    pub fn spawn(&self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let (stopped, log) = (self.stopped.clone(), self.log.clone());
        tokio::spawn(async move {
            if let Some(Err(error)) = stopped.run_until_cancelled(task).await {
                note(&log, format!("THE STAND-IN FAILED: {error:#}"));
            }
        });
    }
}

/// One namespace of a pool.
pub(super) struct Space {
    pub pool: Arc<State>,
    pub namespace: String,
    pub vms: Mirror,
    pub vmis: Mirror,
    pub vmims: Mirror,
    pub pods: Mirror,
}

impl Space {
    pub fn start(pool: Arc<State>, namespace: &str) -> Arc<Self> {
        let space = Arc::new(Self {
            pool,
            namespace: namespace.into(),
            vms: Mirror::default(),
            vmis: Mirror::default(),
            vmims: Mirror::default(),
            pods: Mirror::default(),
        });
        let this = space.clone();
        space.pool.spawn(async move {
            let nothing = |_, _| async { Ok(()) };
            if this.pool.is_upstream {
                tokio::join!(
                    this.follow(&this.vms, kind::VM, nothing),
                    this.follow(&this.vmis, kind::VMI, handler::run_vmi),
                    this.follow(&this.vmims, kind::VMIM, handler::run_vmim),
                    this.follow(&this.pods, kind::POD, handler::run_pod),
                );
            } else {
                tokio::join!(
                    this.follow(&this.vms, kind::VM, vm::run),
                    this.follow(&this.vmis, kind::VMI, vmi::run),
                    this.follow(&this.vmims, kind::VMIM, migration::run),
                    this.follow(&this.pods, kind::POD, nothing),
                );
            }
            Ok(())
        });
        space
    }

    async fn follow<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        mirror: &Mirror,
        kind: kind::Kind,
        task: impl Fn(Arc<Self>, Arc<Value>) -> F,
    ) {
        let changed = |old: Option<&Value>, new: Option<&Arc<Value>>| {
            if let Some(new) = new.filter(|new| old.is_none_or(|old| old.uid() != new.uid())) {
                let mut new = Value::clone(new);
                new["kind"] = kind.kind.into();
                self.pool.spawn(task(self.clone(), new.into()));
            }
            self.pool.wake();
        };
        mirror
            .follow(&self.pool.cluster, kind, &self.namespace, changed)
            .await;
    }

    /// Changes this very object, unless it has gone or been replaced.
    pub async fn edit(
        &self,
        kind: kind::Kind,
        object: &Value,
        change: impl Fn(&mut Value),
    ) -> Result<()> {
        self.edit_part(kind, object, "", change).await
    }

    pub async fn edit_part(
        &self,
        kind: kind::Kind,
        object: &Value,
        subresource: &str,
        change: impl Fn(&mut Value),
    ) -> Result<()> {
        let name = format!("{}{subresource}", object.name());
        let change = |live: &mut Value| {
            if live.uid() == object.uid() {
                change(live);
            }
        };
        self.pool
            .cluster
            .update(kind, &self.namespace, &name, change)
            .await
    }

    /// Takes KubeVirt's finalizers off an object.
    pub async fn release(&self, kind: kind::Kind, object: &Value) -> Result<()> {
        self.edit(kind, object, |live| {
            if let Some(Value::Array(all)) = live.pointer_mut("/metadata/finalizers") {
                all.retain(|finalizer| !finalizer.text("").starts_with("kubevirt.io/"));
            }
        })
        .await
    }
}

/// Moves a VMI or a VMIM to a phase.
pub(super) fn set_phase(object: &mut Value, phase: &str) {
    let status = &mut object["status"];
    status["phase"] = phase.into();
    let transition = serde_json::json!({"phase": phase, "phaseTransitionTimestamp": now()});
    push(&mut status["phaseTransitionTimestamps"], transition);
}

pub(super) fn owner(kind: kind::Kind, object: &Value) -> Value {
    serde_json::json!([{
        "apiVersion": kind.api_version, "kind": kind.kind, "name": object.name(), "uid": object.uid(),
        "controller": true, "blockOwnerDeletion": true,
    }])
}
