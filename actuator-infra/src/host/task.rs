//! Carries out one command for one host, for as long as it is polled. It holds the Node to the
//! command whatever others do to it.

use std::{sync::Arc, time::Duration};

use decant_drain::{Job, State, Status, Terms};
use decant_guards::host::{self as guards, Intent};
use decant_proto::v1::{HostCommand, HostIntent};
use decant_runtime::{backoff::Backoff, http::Metrics, link::Session};
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde_json::Value;
use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::drain::HostTarget;
use crate::{api::Api, view::HostView};

/// A write shows in the watch at once. If it does not, admission has undone it.
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);
/// A write with a conflict or two. More in a row is a fight with another controller.
const FREE_WRITES: u32 = 4;
/// A pause of this length ends a row of writes.
const QUIET: Duration = Duration::from_secs(15);
/// It takes an operator to grant a right, and every host of a maintenance is asking.
const FORBIDDEN_RETRY: Duration = Duration::from_secs(30);
/// A maintenance taints all its hosts at once. Cordons and signals do not wait for those writes.
const BULK_WRITES: usize = 8;
const GRANT: &str = "set the chart value maintenance.enabled=true";

/// What all tasks share.
#[derive(Clone)]
pub struct Shared {
    api: Api,
    bulk_writes: Arc<Semaphore>,
    pub client: kube::Client,
    pub evictions: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Shared {
    pub fn new(api: Api, client: kube::Client, metrics: &Metrics) -> Self {
        let help = "Evictions of hosts' pods, by result";
        Self {
            api,
            bulk_writes: Semaphore::new(BULK_WRITES).into(),
            client,
            evictions: metrics.register("infra_evictions", help, Family::default()),
        }
    }
}

pub struct Task {
    pub command: HostCommand,
    pub shared: Shared,
    pub session: Session,
    pub view: watch::Receiver<Option<Arc<HostView>>>,
    /// Present for a drain. The lock also waits for the task before this one to be gone.
    pub job: Option<Arc<Mutex<Job>>>,
    pub status: watch::Sender<Status>,
}

/// What a Node needs next.
enum Need {
    Nothing(State),
    Patch(Value),
}

impl Task {
    pub async fn run(self) {
        tokio::join!(self.keep_node(), self.drain());
    }

    fn need(&self, view: Option<&HostView>) -> Need {
        let command = &self.command;
        let refuse = |why: String| Need::Nothing(State::Refused(why));
        let intent = match command.intent() {
            HostIntent::Unspecified => {
                return refuse("the infra actuator knows no such command; upgrade it".into());
            }
            HostIntent::Await if command.steer => Intent::Steer,
            HostIntent::Await | HostIntent::Release => Intent::Release,
            HostIntent::Signal if !command.boot_id.is_empty() => Intent::Signal {
                boot_id: &command.boot_id,
            },
            HostIntent::Signal => return refuse("the command names no boot".into()),
            HostIntent::Drain | HostIntent::Cordon => Intent::Cordon,
        };
        let Some(HostView {
            host,
            revision,
            has_vms,
            ..
        }) = view
        else {
            return match command.intent() {
                HostIntent::Release => Need::Nothing(State::Done),
                _ => refuse(format!("the infra actuator sees no Node {}", command.host)),
            };
        };
        let installation = self.session.installation();
        let seen = guards::Host {
            state: host.maintenance_state(),
            foreign: host.mark.as_ref().is_some_and(|it| !it.is_of(installation)),
            boot_id: &host.boot_id,
            has_vms: *has_vms,
        };
        let withheld = matches!(intent, Intent::Signal { .. }) && seen.state.signal.is_none();
        match guards::change(intent, &command.maintenance, &seen) {
            Err(foreign) => refuse(foreign.to_string()),
            Ok(Some(desired)) => Need::Patch(host.patch(&desired, installation, &revision.version)),
            Ok(None) if withheld => Need::Nothing(State::Waiting(match has_vms {
                true => "a VM is on it".into(),
                false => "it has booted again".into(),
            })),
            Ok(None) => Need::Nothing(State::Done),
        }
    }

    async fn keep_node(&self) {
        let set = |state| self.status.send_modify(|status| status.node = state);
        let is_bulk = matches!(
            self.command.intent(),
            HostIntent::Await | HostIntent::Release
        );
        let mut view = self.view.clone();
        let (mut backoff, mut writes, mut last_write) = (Backoff::default(), 0, Instant::now());
        let mut turn = None;
        loop {
            let seen = view.borrow_and_update().clone();
            let patch = match self.need(seen.as_deref()) {
                Need::Patch(patch) => patch,
                Need::Nothing(state) => {
                    turn = None;
                    set(state);
                    changed(&mut view).await;
                    continue;
                }
            };
            if is_bulk && turn.is_none() {
                turn = self.shared.bulk_writes.acquire().await.ok();
                // The Node may have changed meanwhile.
                continue;
            }
            if last_write.elapsed() > QUIET {
                writes = 0;
                backoff.reset();
            }
            if !matches!(
                self.status.borrow().node,
                State::Retrying(_) | State::Refused(_)
            ) {
                self.status
                    .send_if_modified(|it| std::mem::take(&mut it.node) != State::Working);
            }
            writes += 1;
            last_write = Instant::now();
            let result = self.shared.api.patch_host(&self.command.host, patch).await;
            turn = None;
            match result {
                Err(failure) if failure.code() == Some(403) => {
                    set(State::Refused(format!("{GRANT}: {}", failure.message())));
                    sleep(FORBIDDEN_RETRY).await;
                }
                Err(failure) if !matches!(failure.code(), Some(404 | 409)) => {
                    set(State::Retrying(failure.message().to_owned()));
                    backoff.wait().await;
                }
                _ => {
                    let version = |view: &Option<Arc<HostView>>| {
                        view.as_ref().map(|it| it.revision.version.clone())
                    };
                    let echo = view.wait_for(|now| version(now) != version(&seen));
                    let echoed = timeout(ECHO_TIMEOUT, echo).await.is_ok();
                    if !echoed || writes > FREE_WRITES {
                        let trouble = "its Node keeps changing, or something undoes our writes";
                        if matches!(self.need(view.borrow().as_deref()), Need::Patch(_)) {
                            set(State::Retrying(trouble.into()));
                        }
                        backoff.wait().await;
                    }
                }
            }
        }
    }

    async fn drain(&self) {
        let Some(job) = &self.job else {
            return;
        };
        let report = |state, progress| {
            self.status.send_modify(|status| {
                status.drain = match state {
                    State::Refused(cause) => State::Refused(format!("{GRANT}: {cause}")),
                    state => state,
                };
                status.progress = Some(progress);
            });
        };
        let target = HostTarget {
            command: &self.command,
            installation: self.session.installation(),
            shared: &self.shared,
            view: self.view.clone(),
        };
        let (client, now) = (&self.shared.client, self.session.now());
        let mut job = job.lock().await;
        job.run(client, target, Terms::default(), now, report).await;
    }
}

/// Never returns once the command has gone, which also ends the task.
pub async fn changed<T>(view: &mut watch::Receiver<T>) {
    if view.changed().await.is_err() {
        std::future::pending().await
    }
}
