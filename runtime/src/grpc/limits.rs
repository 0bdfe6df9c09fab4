//! What one identity may use, over all its connections. Each has an account of its own, so one
//! that goes over its limits costs the others nothing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};
use tonic::Status;

use super::{Peer, entries::Entries};
use crate::{
    identity::{Identity, Role},
    lock,
};

/// Four times the size into which agents split their updates.
pub const MESSAGE_BYTES: usize = 1024 * 1024;
/// A message counts once more for each this many bytes, so that the rate bounds bytes too.
const BYTES_PER_MESSAGE: usize = 4096;
/// A sender may use this many seconds' worth of its rate at once, as for a snapshot.
const BURST_SECONDS: u32 = 20;
/// Room for the 5,000 nodes that a guest may have, with their addresses. Decoded, that is a few MiB.
const ENTRIES: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: u32,
    /// Calls and streams that are open at once.
    pub calls: u32,
    /// Messages a second. Opening a call or a connection counts as one.
    pub rate: u32,
    /// Entries of lists in one message, as [`Entries`] counts them.
    pub entries: usize,
}

impl Limits {
    pub const GUEST: Self = Self {
        connections: 16,
        calls: 16,
        rate: 500,
        entries: ENTRIES,
    };
    pub const INFRA: Self = Self {
        connections: 16,
        calls: 16,
        rate: 20_000,
        entries: 100_000,
    };
    pub const PERSON: Self = Self {
        connections: 256,
        calls: 256,
        rate: 500,
        entries: ENTRIES,
    };
    /// Each of its streams has a guest's rate to itself; this rate is for opening them.
    pub const GUESTS: Self = Self {
        connections: 4096,
        calls: 20_000,
        rate: 5000,
        entries: ENTRIES,
    };
    /// Without TLS, all callers share one account.
    const PLAINTEXT: Self = Self {
        entries: Self::INFRA.entries,
        ..Self::GUESTS
    };
}

#[derive(Default)]
pub(super) struct Accounts(Mutex<HashMap<Option<Identity>, Arc<Account>>>);

impl Accounts {
    /// An account is kept until it is as good as new, so that reconnecting refills nothing.
    pub fn of(&self, peer: &Peer) -> Arc<Account> {
        let (limits, rate_per_call) = match peer.identity().map(Identity::role) {
            Some(Role::Guest) => (Limits::GUEST, None),
            Some(Role::Infra) => (Limits::INFRA, None),
            Some(Role::Guests) => (Limits::GUESTS, Some(Limits::GUEST.rate)),
            Some(Role::Decider | Role::Operator | Role::Viewer) => (Limits::PERSON, None),
            None => (Limits::PLAINTEXT, Some(Limits::INFRA.rate)),
        };
        let open = || Account {
            name: peer.to_string(),
            limits,
            rate_per_call,
            connections: Arc::new(Semaphore::new(limits.connections as usize)),
            calls: Arc::new(Semaphore::new(limits.calls as usize)),
            bucket: Bucket::full(limits.rate),
        };
        let mut accounts = lock(&self.0);
        // Only when the map would have to grow, which makes it a constant cost for each account.
        if accounts.len() == accounts.capacity() {
            let now = Instant::now();
            accounts.retain(|_, it| Arc::strong_count(it) > 1 || !it.bucket.is_full(now));
        }
        accounts
            .entry(peer.identity().cloned())
            .or_insert_with(|| open().into())
            .clone()
    }
}

pub(super) struct Account {
    name: String,
    pub limits: Limits,
    rate_per_call: Option<u32>,
    connections: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    bucket: Bucket,
}

impl Account {
    pub fn connection(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.take(&self.connections, self.limits.connections, "connections")
    }

    pub fn call(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.take(&self.calls, self.limits.calls, "calls")
    }

    fn take(
        &self,
        from: &Arc<Semaphore>,
        limit: u32,
        what: &str,
    ) -> Result<OwnedSemaphorePermit, Status> {
        self.bucket.spend(1, Instant::now())?;
        from.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "{} is at its limit of {limit} open {what}",
                self.name
            ))
        })
    }

    pub fn meter(&self, method: &str) -> Meter {
        Meter::new(
            self.rate_per_call
                .map_or_else(|| self.bucket.clone(), Bucket::full),
            method,
            self.limits.entries,
        )
    }
}

#[derive(Clone)]
struct Bucket {
    rate: u32,
    /// How many messages were left, and when.
    left: Arc<Mutex<(f64, Instant)>>,
}

impl Bucket {
    fn full(rate: u32) -> Self {
        Self {
            rate,
            left: Arc::new(Mutex::new((
                f64::from(rate * BURST_SECONDS),
                Instant::now(),
            ))),
        }
    }

    fn is_full(&self, now: Instant) -> bool {
        let (_, spent_at) = *lock(&self.left);
        (now - spent_at).as_secs() >= BURST_SECONDS.into()
    }

    fn spend(&self, messages: usize, now: Instant) -> Result<(), Status> {
        let (left, at) = &mut *lock(&self.left);
        let earned = (now - *at).as_secs_f64() * f64::from(self.rate);
        (*left, *at) = (
            (*left + earned).min(f64::from(self.rate * BURST_SECONDS)),
            now.max(*at),
        );
        if *left < messages as f64 {
            let rate = self.rate;
            return Err(Status::resource_exhausted(format!(
                "over the limit of {rate} messages a second"
            )));
        }
        *left -= messages as f64;
        Ok(())
    }
}

/// Follows the framing of a request's body, and charges for each message before it is buffered.
pub(super) struct Meter {
    bucket: Bucket,
    /// What has come of the next message's flag byte and length.
    header: Vec<u8>,
    /// What is still to come of the current message.
    remaining: usize,
    method: String,
    entry_limit: usize,
    /// Counts in the current message, if that is large enough to be over the limit.
    entries: Option<Entries>,
}

impl Meter {
    fn new(bucket: Bucket, method: &str, entry_limit: usize) -> Self {
        Self {
            bucket,
            header: Vec::new(),
            remaining: 0,
            method: method.to_owned(),
            entry_limit,
            entries: None,
        }
    }

    pub fn read(&mut self, mut bytes: &[u8], now: Instant) -> Result<(), Status> {
        loop {
            let skipped = self.remaining.min(bytes.len());
            self.remaining -= skipped;
            if let Some(entries) = &mut self.entries {
                entries.read(&bytes[..skipped])?;
            }
            let Some((byte, rest)) = bytes[skipped..].split_first() else {
                return Ok(());
            };
            bytes = rest;
            self.header.push(*byte);
            if let [_, a, b, c, d] = *self.header {
                self.header.clear();
                let size = u32::from_be_bytes([a, b, c, d]) as usize;
                if size > MESSAGE_BYTES {
                    return Err(Status::resource_exhausted(format!(
                        "a message of {size} bytes is over the limit of {MESSAGE_BYTES}"
                    )));
                }
                self.bucket.spend(1 + size / BYTES_PER_MESSAGE, now)?;
                self.remaining = size;
                self.entries = Entries::of(&self.method, size, self.entry_limit);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_burst_is_allowed_once_and_earned_back_at_the_rate() {
        let bucket = Bucket::full(10);
        let start = Instant::now();
        assert!(bucket.spend(200, start).is_ok());
        assert!(bucket.spend(1, start).is_err());
        assert!(bucket.spend(11, start + Duration::from_secs(1)).is_err());
        assert!(bucket.spend(10, start + Duration::from_secs(1)).is_ok());
        assert!(
            bucket
                .spend(201, start + Duration::from_secs(3600))
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_cost_the_same_however_they_are_cut(
            sizes in prop::collection::vec(prop_oneof![0..4usize, 0..20_000usize], 0..8),
            cut in prop_oneof![1..8usize, 1..30_000usize],
        ) {
            let frame = |size: &usize| [&[0][..], &(*size as u32).to_be_bytes(), &vec![0xff; *size]].concat();
            let body: Vec<u8> = sizes.iter().flat_map(frame).collect();
            let mut meter = Meter::new(Bucket::full(10), "", ENTRIES);
            let now = Instant::now();
            for chunk in body.chunks(cut) {
                prop_assert!(meter.read(chunk, now).is_ok());
            }
            let cost: usize = sizes.iter().map(|size| 1 + size / BYTES_PER_MESSAGE).sum();
            prop_assert_eq!(lock(&meter.bucket.left).0 as usize, 200 - cost);
        }
    }
}
