//! Carries out one command for one node, for as long as it is polled. It holds the node to the
//! command whatever others do to it, and reports each change in how that is going.

use std::{sync::Arc, time::Duration};

use decant_drain::{Job, State, Status, Terms};
use decant_proto::v1::{NodeCommand, NodeIntent, Report};
use decant_runtime::{
    backoff::Backoff,
    k8s,
    link::{Message, Session},
};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};

use crate::{
    cluster::{Cluster, NodeWatch},
    drain::GuestNode,
};

/// A write shows in the watch at once. If it does not, admission has undone it.
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);
/// A cordon and a notice, with a conflict or two. More in a row is a fight with another controller.
const FREE_WRITES: u32 = 6;
/// A pause of this length ends a row of writes.
const QUIET: Duration = Duration::from_secs(15);

pub struct Task {
    pub command: NodeCommand,
    pub cluster: Cluster,
    pub nodes: NodeWatch,
    pub session: Session,
    /// Present for a drain. The lock also waits for the task before this one to be gone.
    pub job: Option<Arc<Mutex<Job>>>,
    /// The latest report. It comes with its key and generation filled in.
    pub report: watch::Sender<Report>,
}

impl Task {
    pub async fn run(self) {
        let status = watch::Sender::new(Status::default());
        tokio::join!(
            self.keep_node(&status),
            self.drain(&status),
            self.report(status.subscribe())
        );
    }

    async fn keep_node(&self, status: &watch::Sender<Status>) {
        let set = |state| status.send_modify(|status| status.node = state);
        let (command, mut nodes) = (&self.command, self.nodes.clone());
        let (mut backoff, mut writes, mut last_write) = (Backoff::default(), 0, Instant::now());
        loop {
            let node = nodes.current();
            let change = node.as_ref().and_then(|node| node.change(command));
            let (Some(node), Some(change)) = (node.clone(), change) else {
                set(match command.intent() {
                    NodeIntent::Drain if node.is_none() => {
                        State::Refused(format!("the guest has no Node {}", command.node))
                    }
                    _ => State::Done,
                });
                nodes.changed().await;
                continue;
            };
            if last_write.elapsed() > QUIET {
                writes = 0;
                backoff.reset();
            }
            if !matches!(status.borrow().node, State::Retrying(_)) {
                set(State::Working);
            }
            writes += 1;
            last_write = Instant::now();
            let what = change.name();
            match self
                .cluster
                .write(node, change, nodes.other_backends())
                .await
            {
                Err(error) if !matches!(k8s::code(&error), Some(404 | 409)) => {
                    let trouble = format!(
                        "cannot write to the Node ({what}): {}",
                        k8s::describe(&error)
                    );
                    if status.borrow().node != State::Retrying(trouble.clone()) {
                        tracing::warn!("{trouble}");
                    }
                    set(State::Retrying(trouble));
                    backoff.wait().await;
                }
                _ => {
                    let _ = timeout(ECHO_TIMEOUT, nodes.changed()).await;
                    if writes > FREE_WRITES {
                        backoff.wait().await;
                    }
                }
            }
        }
    }

    async fn drain(&self, status: &watch::Sender<Status>) {
        let Some(job) = &self.job else {
            return;
        };
        let _counted = self.cluster.metrics.drain();
        let report = |state, progress| {
            status.send_modify(|status| {
                status.drain = state;
                status.progress = Some(progress);
            });
        };
        let mut job = job.lock().await;
        let target = GuestNode {
            cluster: &self.cluster,
            nodes: self.nodes.clone(),
        };
        let terms = Terms {
            window: self.command.window,
            rules: &self.command.drain_rules,
            recorded: self.command.recorded.as_deref(),
        };
        job.run(
            &self.cluster.client,
            target,
            terms,
            self.session.now(),
            report,
        )
        .await;
    }

    async fn report(&self, mut status: watch::Receiver<Status>) {
        loop {
            let mut report = self.report.borrow().clone();
            status
                .borrow_and_update()
                .fill(&mut report, self.job.is_some());
            if self.report.send_replace(report.clone()) != report {
                let _ = self.session.send(Message::Report(report)).await;
            }
            if status.changed().await.is_err() {
                return;
            }
        }
    }
}
