//! A copy of what the leader knows, for work that only reads it.
//!
//! Its maps are persistent, so the leader's task pays next to nothing for it, however large the
//! fleet. The reading is done on another thread, and delays no decision (invariant 9).

use std::sync::Arc;

use decant_core::Core;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::{Leader, roster::Roster};
use crate::clock::Clock;

pub struct Snapshot {
    pub core: Core,
    pub roster: Roster,
    pub clock: Clock,
}

impl Leader {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            core: self.core.clone(),
            roster: self.agents.roster.clone(),
            clock: self.clock,
        }
    }
}

/// Bounds the threads, and so the snapshots, that one kind of work holds at once.
#[derive(Clone)]
pub struct Workers(Arc<Semaphore>);

/// One of the [`Workers`]. Get it before the snapshot, so that those who wait hold none.
pub struct Worker(OwnedSemaphorePermit);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Semaphore::new(count).into())
    }

    pub async fn acquire(&self) -> Result<Worker, Status> {
        let permit = self.0.clone().acquire_owned().await;
        permit.map(Worker).map_err(internal)
    }
}

impl Worker {
    /// The worker stays taken until `work` has ended, even if the caller leaves before that.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let work = move || {
            let _taken = self.0;
            work()
        };
        tokio::task::spawn_blocking(work).await.map_err(internal)?
    }
}

fn internal(error: impl std::error::Error) -> Status {
    Status::internal(error.to_string())
}
