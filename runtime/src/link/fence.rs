//! What an agent refuses: a deposed leader, an older command, and a message that was held up.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;
use tonic::Status;

use crate::lock;

/// A deposed leader stops by itself within its lease. One that keeps answering with a lower epoch
/// for this long is the real leader of a cluster that was restored from a backup.
const EPOCH_MEMORY: Duration = Duration::from_secs(300);
/// A message that sat this long in a frozen process or a stalled link may have been withdrawn since.
const STALE_AFTER: SignedDuration = SignedDuration::from_secs(15);
/// Far above [`STALE_AFTER`], past which an overtaken command is refused for being late.
const GENERATION_MEMORY: Duration = Duration::from_secs(600);
/// Two machines' clocks may run apart by one part in this many, ten times what poor ones do.
const DRIFT: u32 = 1000;

#[derive(Default)]
pub(super) struct Epochs {
    highest: u64,
    /// The lower epoch that is being refused, and since when.
    refusing: Option<(u64, Instant)>,
}

impl Epochs {
    pub fn admit(&mut self, epoch: u64, now: Instant) -> Result<(), Status> {
        if epoch < self.highest {
            self.refusing.take_if(|(refused, _)| *refused != epoch);
            let (_, since) = *self.refusing.get_or_insert((epoch, now));
            if now - since < EPOCH_MEMORY {
                return Err(Status::permission_denied(format!(
                    "refusing a decider of epoch {epoch}, having seen epoch {}",
                    self.highest
                )));
            }
        }
        *self = Self {
            highest: epoch,
            refusing: None,
        };
        Ok(())
    }
}

/// The highest generation of each key within one epoch, and when it came. A key is forgotten after
/// [`GENERATION_MEMORY`], or a long term would keep every VM that it ever commanded.
#[derive(Default)]
pub(super) struct Generations {
    epoch: u64,
    by_key: HashMap<String, (u64, Instant)>,
}

impl Generations {
    pub fn admit(&mut self, epoch: u64, key: &str, generation: u64, now: Instant) -> bool {
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.by_key.clear();
        }
        // Only when the map would grow, so that the cost per command stays constant.
        if self.by_key.len() == self.by_key.capacity() {
            self.by_key
                .retain(|_, (_, at)| now - *at < GENERATION_MEMORY);
            self.by_key.reserve(self.by_key.len());
        }
        let highest = self.by_key.get(key).map_or(0, |(highest, _)| *highest);
        self.by_key
            .insert(key.to_owned(), (generation.max(highest), now));
        generation >= highest
    }
}

/// The decider's last reported time, carried forward on our monotonic clock.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Arc<Mutex<Option<Reading>>>);

#[derive(Clone, Copy, Debug)]
struct Reading {
    time: Timestamp,
    at: Instant,
    /// How much longer its message took than the promptest before it.
    delay: SignedDuration,
}

impl Clock {
    pub fn read(&self, now: Instant) -> Timestamp {
        let reading = *lock(&self.0);
        reading.map_or(Timestamp::MIN, |Reading { time, at, .. }| {
            time.saturating_add(now - at).unwrap_or(time)
        })
    }

    pub fn set(&self, time: Option<Timestamp>, now: Instant) -> Result<(), Status> {
        let time = time.ok_or_else(|| Status::internal("the decider did not send its time"))?;
        let last = *lock(&self.0);
        let delay = last.map_or(SignedDuration::ZERO, |last| {
            let drift = SignedDuration::try_from((now - last.at) / DRIFT).unwrap_or_default();
            (last.delay + self.read(now).duration_since(time) - drift).max(SignedDuration::ZERO)
        });
        if delay > STALE_AFTER {
            let seconds = delay.as_secs();
            return Err(Status::aborted(format!(
                "a message from the decider came {seconds} s late"
            )));
        }
        *lock(&self.0) = Some(Reading {
            time,
            at: now,
            delay,
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn an_older_epoch_is_refused_until_it_has_outlasted_any_lease() {
        let (mut epochs, start) = (Epochs::default(), Instant::now());
        assert!(epochs.admit(7, start).is_ok());
        assert!(epochs.admit(6, start + MINUTE * 60).is_err());
        assert!(epochs.admit(7, start + MINUTE * 61).is_ok());
        assert!(epochs.admit(6, start + MINUTE * 70).is_err());
        assert!(epochs.admit(6, start + MINUTE * 74).is_err());
        assert!(epochs.admit(6, start + MINUTE * 75).is_ok());
    }

    #[test]
    fn generations_only_grow_within_a_key_and_an_epoch() {
        let (mut generations, now) = (Generations::default(), Instant::now());
        let mut admit = |epoch, key, generation| generations.admit(epoch, key, generation, now);
        assert!(admit(1, "a", 5) && admit(1, "a", 5));
        assert!(!admit(1, "a", 4));
        assert!(admit(1, "b", 1) && admit(2, "a", 1));
    }

    #[test]
    fn generations_of_keys_long_unused_are_forgotten() {
        let (mut generations, start) = (Generations::default(), Instant::now());
        for n in 0..10_000 {
            generations.admit(1, &n.to_string(), 2, start + MINUTE * n);
        }
        assert!(generations.by_key.len() < 100);
        assert!(!generations.admit(1, "9995", 1, start + MINUTE * 10_000));
    }

    #[test]
    fn the_clock_is_the_deciders_and_a_message_that_was_held_up_is_refused() {
        let (clock, start, far_from_ours) =
            (Clock::default(), Instant::now(), Timestamp::UNIX_EPOCH);
        clock.set(Some(far_from_ours), start).unwrap();
        assert_eq!(clock.read(start + MINUTE), far_from_ours + MINUTE);
        assert!(
            clock
                .set(Some(far_from_ours + MINUTE), start + MINUTE)
                .is_ok()
        );
        assert!(
            clock
                .set(Some(far_from_ours + MINUTE), start + MINUTE * 2)
                .is_err()
        );
    }

    #[test]
    fn a_delay_that_grows_slowly_is_refused_and_clocks_that_drift_are_not() {
        let receive = |every: Duration, lost_each_time: Duration| {
            let (clock, start) = (Clock::default(), Instant::now());
            (0..100).try_for_each(|n| {
                clock.set(
                    Some(Timestamp::UNIX_EPOCH + every * n),
                    start + (every + lost_each_time) * n,
                )
            })
        };
        assert!(receive(Duration::from_secs(1), Duration::from_secs(1)).is_err());
        assert!(receive(MINUTE * 60, Duration::from_secs(1)).is_ok());
    }
}
