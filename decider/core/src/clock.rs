//! The time as the core is told it, and the wake-up that follows from looking at it.

use std::cell::Cell;

use jiff::{SignedDuration, Timestamp};

/// `time + span`, at most the end of time: a stored time may be anything.
pub(crate) fn after(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// A time for a person to read.
pub(crate) fn show(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// Asking whether a time has passed books a wake-up for it, so no deadline can be forgotten.
#[derive(Debug)]
pub(crate) struct Clock {
    pub now: Timestamp,
    wake: Cell<Option<Timestamp>>,
}

impl Clock {
    pub fn new(now: Timestamp) -> Self {
        Self {
            now,
            wake: Cell::new(None),
        }
    }

    pub fn passed(&self, time: Timestamp) -> bool {
        self.wake_at(time);
        time <= self.now
    }

    pub fn wake_at(&self, time: Timestamp) {
        if time > self.now {
            self.wake
                .set(Some(self.wake.get().map_or(time, |wake| wake.min(time))));
        }
    }

    pub fn wake(&self) -> Option<Timestamp> {
        self.wake.get()
    }
}
