//! The sending half of a link, from one Welcome to the next disconnect.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use decant_proto::v1::{GuestUpdate, InfraUpdate, LinkRequest, Partial, Synced};
use jiff::Timestamp;
use prost::Message as _;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Message, fence::Clock};
use crate::text;

/// Larger updates are split. Far below the decider's limit, and small enough to decode in a moment.
const PART_BYTES: usize = 256 * 1024;

/// The session is over. [`Event::Disconnected`](super::Event) follows, so this may be ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the session with the decider is over")]
pub struct Closed;

/// Sends to the decider, waiting while its queue is full. Nothing carries over to a later session.
#[derive(Clone, Debug)]
pub struct Session {
    requests: mpsc::WeakSender<LinkRequest>,
    snapshot_begun: Arc<AtomicBool>,
    closed: CancellationToken,
    clock: Clock,
    installation: Arc<str>,
}

impl Session {
    pub(super) fn new(
        requests: mpsc::Sender<LinkRequest>,
        clock: Clock,
        installation: &str,
    ) -> Self {
        Self {
            // Weak, so that a session which the agent still holds does not keep the stream open.
            requests: requests.downgrade(),
            snapshot_begun: Arc::default(),
            closed: CancellationToken::new(),
            clock,
            installation: installation.into(),
        }
    }

    /// The name of the decider's installation. Empty if the decider is of release 0.1.
    pub fn installation(&self) -> &str {
        &self.installation
    }

    /// Sends Partial, `updates` that hold the whole view, and Synced.
    pub async fn snapshot(&self, updates: impl IntoIterator<Item = Message>) -> Result<(), Closed> {
        self.partial("").await?;
        for update in updates {
            self.send(update).await?;
        }
        self.send(Message::Synced(Synced {})).await
    }

    /// Says that the view has a gap. Send a snapshot once it is whole again.
    pub async fn partial(&self, reason: &str) -> Result<(), Closed> {
        self.send(Message::Partial(Partial {
            reason: text::line(reason),
        }))
        .await
    }

    /// Sends one message, or several for a large update. An update from before the session's first
    /// snapshot is dropped, since the snapshot covers it.
    pub async fn send(&self, message: Message) -> Result<(), Closed> {
        match message {
            Message::Partial(_) => self.snapshot_begun.store(true, Ordering::Relaxed),
            Message::Infra(_) | Message::Guest(_) | Message::Synced(_)
                if !self.snapshot_begun.load(Ordering::Relaxed) =>
            {
                return Ok(());
            }
            _ => {}
        }
        let requests = self.requests.upgrade().ok_or(Closed)?;
        for part in split(message) {
            let send = requests.send(LinkRequest {
                message: Some(part),
            });
            self.closed
                .run_until_cancelled(send)
                .await
                .ok_or(Closed)?
                .map_err(|_| Closed)?;
        }
        Ok(())
    }

    /// Cancelled the moment the session ends. Work done for a command should stop with it.
    pub fn closed(&self) -> CancellationToken {
        self.closed.child_token()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub(super) fn close(&self) {
        self.closed.cancel();
    }

    /// The time on the decider's clock. It lags by the network's delay, and so is never early.
    pub fn now(&self) -> Timestamp {
        self.clock.read(Instant::now())
    }

    /// When the decider's clock will show `time`; now, if it already has.
    pub fn instant(&self, time: Timestamp) -> Instant {
        Instant::now()
            + time
                .duration_since(self.now())
                .try_into()
                .unwrap_or_default()
    }
}

/// Halves an update until its parts are small.
fn split(message: Message) -> Vec<Message> {
    fn half<T>(items: &mut Vec<T>) -> Vec<T> {
        items.split_off(items.len().div_ceil(2))
    }
    let (first, second) = match message {
        Message::Infra(mut update) if update.encoded_len() > PART_BYTES => {
            let rest = InfraUpdate {
                cluster: None,
                hosts: half(&mut update.hosts),
                removed_hosts: half(&mut update.removed_hosts),
                vms: half(&mut update.vms),
                removed_vms: half(&mut update.removed_vms),
            };
            (
                Message::Infra(update),
                (rest.encoded_len() > 0).then_some(Message::Infra(rest)),
            )
        }
        Message::Guest(mut update) if update.encoded_len() > PART_BYTES => {
            let rest = GuestUpdate {
                nodes: half(&mut update.nodes),
                removed_nodes: half(&mut update.removed_nodes),
            };
            (
                Message::Guest(update),
                (rest.encoded_len() > 0).then_some(Message::Guest(rest)),
            )
        }
        small => (small, None),
    };
    match second {
        Some(second) => [first, second].into_iter().flat_map(split).collect(),
        None => vec![first],
    }
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::Node;

    use super::*;

    #[tokio::test]
    async fn the_snapshot_comes_first_and_a_large_one_comes_in_parts() {
        let (requests, mut sent) = mpsc::channel(100);
        let session = Session::new(requests.clone(), Clock::default(), "");
        let node = |n| Node {
            name: format!("{n:0>200}"),
            ..Node::default()
        };
        let nodes: Vec<_> = (0..5000).map(node).collect();
        let update = Message::Guest(GuestUpdate {
            nodes: nodes.clone(),
            removed_nodes: vec![],
        });
        session.send(update.clone()).await.unwrap();
        session.snapshot([update.clone()]).await.unwrap();
        session.close();
        assert_eq!(session.send(update).await, Err(Closed));

        let mut next = || sent.try_recv().ok().and_then(|request| request.message);
        assert!(matches!(next(), Some(Message::Partial(_))));
        let mut received = Vec::new();
        while let Some(Message::Guest(part)) = next() {
            assert!(part.encoded_len() <= PART_BYTES);
            received.extend(part.nodes);
        }
        assert_eq!(received, nodes);
        assert_eq!(next(), None);
    }
}
