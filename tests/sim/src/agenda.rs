//! The virtual clock, what is due on it, and the one source of chance.

use std::{collections::BTreeMap, ops::Range};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};

use crate::{
    coverage::{Coverage, CoveragePoint},
    sim::Event,
};

/// Milliseconds, since the start of a run or as a span.
pub type Ms = i64;
pub const SECOND: Ms = 1000;
pub const MINUTE: Ms = 60 * SECOND;
pub const HOUR: Ms = 60 * MINUTE;
pub const NEVER: Ms = Ms::MAX;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn span(ms: Ms) -> SignedDuration {
    SignedDuration::from_millis(ms)
}

pub fn timestamp(ms: Ms) -> Timestamp {
    START + span(ms)
}

pub fn ms(time: Timestamp) -> Ms {
    time.as_millisecond() - START.as_millisecond()
}

/// Adds a line to the trace, if one is kept.
macro_rules! emit {
    ($agenda:expr, $($line:tt)*) => {
        if $agenda.trace.is_some() {
            let line = format!("{:>10.3}  {}", $agenda.now as f64 / 1000.0, format_args!($($line)*));
            $agenda.trace.iter_mut().for_each(|trace| trace.push(line.clone()));
        }
    };
}
pub(crate) use emit;

pub struct Agenda {
    pub now: Ms,
    pub rng: Rng,
    pub trace: Option<Vec<String>>,
    pub coverage: Coverage,
    due: BTreeMap<(Ms, u64), Box<Event>>,
    serial: u64,
}

impl Agenda {
    pub fn new(seed: u64, trace: bool) -> Self {
        Self {
            now: 0,
            rng: Rng::with_seed(seed),
            trace: trace.then(Vec::new),
            coverage: Coverage::default(),
            due: BTreeMap::new(),
            serial: 0,
        }
    }

    /// A number that has not been given before.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Events of the same time keep their order.
    pub fn at(&mut self, time: Ms, event: impl Into<Event>) {
        let key = (time.max(self.now), self.serial());
        self.due.insert(key, Box::new(event.into()));
    }

    pub fn after(&mut self, delay: Range<Ms>, event: impl Into<Event>) {
        let time = self.within(delay);
        self.at(time, event);
    }

    pub fn within(&mut self, delay: Range<Ms>) -> Ms {
        self.now + self.rng.i64(delay)
    }

    pub fn next_time(&self) -> Option<Ms> {
        self.due.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn pop(&mut self) -> Option<Event> {
        let ((time, _), event) = self.due.pop_first()?;
        self.now = time;
        Some(*event)
    }

    pub fn percent(&mut self, chance: u8) -> bool {
        self.rng.u8(..100) < chance
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    /// Any one of `among`, unless there is none.
    pub fn any<T>(&mut self, among: impl IntoIterator<Item = T>) -> Option<T> {
        self.rng.choice(among.into_iter().collect::<Vec<_>>())
    }

    pub fn count(&mut self, what: &'static str) {
        self.coverage.count(CoveragePoint::Event(what));
    }
}

/// A watch, or one direction of a stream: it delays, and keeps the order.
#[derive(Default)]
pub struct DelayQueue {
    clear_at: Ms,
}

impl DelayQueue {
    pub fn send(&mut self, agenda: &mut Agenda, event: impl Into<Event>) {
        self.clear_at = self.clear_at.max(agenda.within(1..30));
        agenda.at(self.clear_at, event);
    }

    /// Holds up all that is sent from now on.
    pub fn stall(&mut self, until: Ms) {
        self.clear_at = self.clear_at.max(until);
    }

    pub fn is_clear(&self, now: Ms) -> bool {
        self.clear_at < now
    }
}
