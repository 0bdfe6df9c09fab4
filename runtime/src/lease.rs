//! Leader election on a Lease.
//!
//! Every write is a compare-and-swap. No wall clock is compared: a follower times the holder's
//! silence itself, and a leader steps down by its own monotonic clock before that time is up,
//! whether or not the API server answers. It needs get, list, watch, create and update on Leases.
//!
//! An epoch is at least the resource version of the write that began it. That keeps epochs growing
//! even if the Lease is deleted and every replica restarts.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    Process,
    backoff::Backoff,
    connect::Address,
    k8s::{self, Event, Watch},
    lock,
};

/// The name of the deciders' Lease, which stays when they are gone.
pub const DECIDERS: &str = "decant-decider";
const EPOCH: &str = "decant.dev/epoch";
const ADDRESS: &str = "decant.dev/address";
/// The share of the duration for which a leader trusts a renewal. The rest covers clocks that run
/// at different rates, and calls that are already on their way.
const TRUSTED: f64 = 0.8;
/// Leaves room for two renewals to fail.
const RENEW_EVERY: f64 = 0.25;
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

pub struct Election {
    pub namespace: String,
    pub name: String,
    pub duration: Duration,
    /// Where followers reach this replica while it leads.
    pub advertise: Option<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// Nobody leads, as far as this replica knows.
    Vacant,
    Following(Option<Address>),
    Leading(Term),
}

/// One unbroken stretch of leadership. Once over, it never resumes.
#[derive(Clone, Debug)]
pub struct Term {
    epoch: u64,
    last_renewal: Option<jiff::Timestamp>,
    began: Instant,
    expiry: Arc<Mutex<Instant>>,
    over: CancellationToken,
}

impl PartialEq for Term {
    fn eq(&self, other: &Self) -> bool {
        self.epoch == other.epoch
    }
}

impl Term {
    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// When the Lease was last renewed before this term, by the clock of the replica that did it.
    /// It tells how long nobody has led, and has no part in the election.
    pub fn last_renewal(&self) -> Option<jiff::Timestamp> {
        self.last_renewal
    }

    /// Check this before each write and each command. It reads the clock itself, so it is right
    /// even in a process that has just woken from a freeze.
    pub fn still_leader(&self) -> bool {
        !self.over.is_cancelled() && Instant::now() < self.expiry()
    }

    pub async fn lost(&self) {
        self.over.cancelled().await;
    }

    fn expiry(&self) -> Instant {
        *lock(&self.expiry)
    }
}

/// This replica's view of the election.
#[derive(Clone)]
pub struct Leadership {
    state: watch::Receiver<State>,
    floor: watch::Sender<u64>,
}

impl Leadership {
    /// Waits until this replica leads.
    pub async fn acquired(&self) -> Term {
        let mut state = self.state();
        loop {
            if let State::Leading(term) = &*state.borrow_and_update()
                && term.still_leader()
            {
                return term.clone();
            }
            if state.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub fn state(&self) -> watch::Receiver<State> {
        self.state.clone()
    }

    /// Makes later epochs exceed `epoch`. A current term that does not is ended and begun anew.
    pub fn exceed(&self, epoch: u64) {
        self.floor.send_modify(|floor| *floor = epoch.max(*floor));
    }
}

impl Election {
    /// Campaigns until shutdown, then ends its term and frees the Lease for the next replica.
    /// Adds the readiness condition `lease`, which holds for followers too.
    pub fn start(self, client: Client, process: &Process) -> Leadership {
        let (state, floor) = (watch::Sender::new(State::Vacant), watch::Sender::new(0));
        let leadership = Leadership {
            state: state.subscribe(),
            floor: floor.clone(),
        };
        let watch = Watch::of::<Lease>(client.clone(), Some(&self.namespace))
            .named(&self.name)
            .reporting(process.readiness.condition("lease"));
        let mut elector = Elector {
            api: Api::namespaced(client, &self.namespace),
            me: format!("{}_{:016x}", crate::replica_name(), fastrand::u64(..)),
            election: self,
            lease: None,
            free_at: Instant::now(),
            highest: 0,
            term: None,
            state,
            floor,
        };
        let shutdown = process.shutdown.clone();
        process.spawn(async move {
            shutdown.run_until_cancelled(elector.campaign(watch)).await;
            elector.release().await;
        });
        leadership
    }
}

struct Elector {
    election: Election,
    api: Api<Lease>,
    /// Differs between two runs in one pod.
    me: String,
    /// The Lease as last seen.
    lease: Option<Lease>,
    /// When every other replica's term is certain to be over.
    free_at: Instant,
    highest: u64,
    term: Option<Term>,
    state: watch::Sender<State>,
    floor: watch::Sender<u64>,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_deref()
        .filter(|holder| !holder.is_empty())
}

impl Elector {
    async fn campaign(&mut self, watch: Watch) {
        let mut events = watch.stream::<Lease>();
        let mut floor = self.floor.subscribe();
        let mut backoff = RETRY;
        let mut failing = false;
        let mut next_write = Instant::now();
        loop {
            let due = match &self.term {
                Some(term) => next_write.min(term.expiry()),
                None => next_write.max(self.free_at),
            };
            tokio::select! {
                Some(event) = events.next() => {
                    let seen = match event {
                        Event::Applied(_, lease) => Some(lease),
                        Event::Deleted(_) => None,
                        _ => continue,
                    };
                    // An event may be older than our own last write, so a leader checks by writing.
                    match &self.term {
                        None => self.observe(seen),
                        Some(_) if seen.as_ref().and_then(holder) == Some(&self.me) => {}
                        Some(_) => next_write = Instant::now(),
                    }
                    continue;
                }
                _ = floor.changed() => {}
                () = tokio::time::sleep_until(due) => {}
            }
            let floor = *floor.borrow();
            self.highest = self.highest.max(floor);
            if self
                .term
                .as_ref()
                .is_some_and(|term| !term.still_leader() || term.epoch <= floor)
            {
                self.step_down("its term has run out");
            }
            if self.term.is_none() && Instant::now() < self.free_at {
                continue;
            }
            let started = Instant::now();
            next_write = match self.claim().await {
                Ok(true) => {
                    backoff = RETRY;
                    failing = false;
                    started + self.election.duration.mul_f64(RENEW_EVERY)
                }
                Ok(false) => started + RETRY.clone().delay(),
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!(error = k8s::describe(&error), "cannot write the Lease");
                    }
                    Instant::now() + backoff.delay()
                }
            };
        }
    }

    /// Takes or renews the Lease. Returns false, having read it again, if our copy was stale.
    async fn claim(&mut self) -> kube::Result<bool> {
        let trusted = self.election.duration.mul_f64(TRUSTED);
        let sent = Instant::now();
        let deadline = self.term.as_ref().map_or(sent + trusted, Term::expiry);
        let limit = || {
            deadline
                .saturating_duration_since(Instant::now())
                .min(trusted / 2)
        };
        let epoch = self
            .term
            .as_ref()
            .map_or(self.highest.saturating_add(1), Term::epoch);
        let (lease, params, name) = (
            self.claimed(epoch),
            PostParams::default(),
            &self.election.name,
        );
        let written = match self.lease {
            Some(_) => k8s::call_within(limit(), self.api.replace(name, &params, &lease)).await,
            None => k8s::call_within(limit(), self.api.create(&params, &lease)).await,
        };
        let lease = match written {
            Ok(lease) => lease,
            Err(error) if self.lease.is_none() && k8s::code(&error) == Some(404) => {
                return Err(error);
            }
            Err(error) if matches!(k8s::code(&error), Some(404 | 409)) => {
                let current = k8s::call_within(limit(), self.api.get_opt(name)).await?;
                self.observe(current);
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        match &self.term {
            Some(term) if term.still_leader() => *lock(&term.expiry) = sent + trusted,
            Some(_) => self.step_down("a renewal came too late"),
            None => {
                let version = lease
                    .resource_version()
                    .and_then(|version| version.parse().ok());
                self.highest = epoch.max(version.unwrap_or(0));
                let expiry = Arc::new(Mutex::new(sent + trusted));
                let before = self
                    .lease
                    .as_ref()
                    .and_then(|it| it.spec.as_ref()?.renew_time.as_ref());
                let term = Term {
                    epoch: self.highest,
                    last_renewal: before.map(|time| time.0),
                    began: Instant::now(),
                    expiry,
                    over: CancellationToken::new(),
                };
                tracing::info!(epoch = term.epoch, "leading");
                self.term = Some(term.clone());
                self.publish(State::Leading(term));
            }
        }
        self.lease = Some(lease);
        Ok(true)
    }

    fn claimed(&self, epoch: u64) -> Lease {
        let mut lease = self.lease.clone().unwrap_or_default();
        lease.metadata.name = Some(self.election.name.clone());
        let address = self
            .election
            .advertise
            .as_ref()
            .map(Address::to_string)
            .unwrap_or_default();
        lease
            .annotations_mut()
            .extend([(EPOCH.into(), epoch.to_string()), (ADDRESS.into(), address)]);
        let now = Some(MicroTime(jiff::Timestamp::now()));
        let before = lease.spec.unwrap_or_default();
        let transitions = before.lease_transitions.unwrap_or(0);
        let seconds = self.election.duration.as_millis().div_ceil(1000);
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.me.clone()),
            lease_duration_seconds: Some(seconds.try_into().unwrap_or(i32::MAX)),
            acquire_time: if self.term.is_some() {
                before.acquire_time
            } else {
                now.clone()
            },
            renew_time: now,
            lease_transitions: Some(transitions.saturating_add(self.term.is_none().into())),
            ..LeaseSpec::default()
        });
        lease
    }

    fn observe(&mut self, lease: Option<Lease>) {
        let version = |lease: &Option<Lease>| lease.as_ref().and_then(Lease::resource_version);
        if version(&lease) == version(&self.lease) {
            return;
        }
        if lease.as_ref().and_then(holder) != Some(&self.me) {
            self.step_down("the Lease was taken or deleted");
        }
        // A deleted Lease was not released: its holder may not know yet, so its time still runs.
        if let Some(lease) = &lease {
            let annotation = |key| lease.annotations().get(key).map_or("", String::as_str);
            self.highest = self.highest.max(annotation(EPOCH).parse().unwrap_or(0));
            self.free_at = Instant::now();
            if holder(lease).is_some_and(|holder| holder != self.me) {
                let seconds = lease
                    .spec
                    .as_ref()
                    .and_then(|spec| spec.lease_duration_seconds);
                let stated =
                    seconds.map(|seconds| Duration::from_secs(seconds.unsigned_abs().into()));
                self.free_at += stated.unwrap_or(self.election.duration);
                // Our own address there belongs to a dead predecessor.
                let address = annotation(ADDRESS).parse().ok();
                self.publish(State::Following(
                    address.filter(|a| Some(a) != self.election.advertise.as_ref()),
                ));
            } else if self.term.is_none() {
                self.publish(State::Vacant);
            }
        }
        self.lease = lease;
    }

    fn step_down(&mut self, why: &str) {
        if let Some(term) = self.term.take() {
            term.over.cancel();
            tracing::info!(epoch = term.epoch, why, "no longer leading");
            self.publish(State::Vacant);
        }
    }

    fn publish(&self, state: State) {
        self.state
            .send_if_modified(|current| std::mem::replace(current, state.clone()) != state);
    }

    async fn release(mut self) {
        self.step_down("shutting down");
        let name = &self.election.name;
        // Read afresh, and again after a conflict: a write of ours may still have been on its way.
        let release = async {
            while let Some(mut lease) = self.api.get_opt(name).await?
                && holder(&lease) == Some(&self.me)
            {
                lease.spec.get_or_insert_default().holder_identity = None;
                match self.api.replace(name, &PostParams::default(), &lease).await {
                    Err(error) if k8s::code(&error) == Some(409) => {}
                    result => return result.map(drop),
                }
            }
            Ok(())
        };
        if let Err(error) = k8s::call_within(Duration::from_secs(3), release).await {
            tracing::warn!(error = k8s::describe(&error), "cannot release the Lease");
        }
    }
}

impl Drop for Elector {
    fn drop(&mut self) {
        self.step_down("the elector has stopped");
    }
}
