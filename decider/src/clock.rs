//! The time that deadlines are set and judged by: the API server's, carried on a monotonic clock.
//!
//! One leader stores a deadline and another may judge it, so both must go by one clock. The
//! server tells its time to the second, which is how far two leaders can then differ. A step of
//! this machine's own clock changes nothing.

use std::time::Duration;

use decant_runtime::{backoff::Backoff, k8s};
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};
use kube::Client;
use tokio::time::Instant;

/// A clock that nobody corrects drifts by a few tens of milliseconds in this time.
pub const CHECK_EVERY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    time: Timestamp,
    at: Instant,
}

impl Clock {
    pub fn local() -> Self {
        Self {
            time: Timestamp::now(),
            at: Instant::now(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.time
            .checked_add(self.at.elapsed())
            .unwrap_or(Timestamp::MAX)
    }

    /// What this clock showed when the machine's own showed `time`, which is taken to be past.
    pub fn of_wall_time(&self, time: Timestamp) -> Timestamp {
        let ago = Timestamp::now()
            .duration_since(time)
            .max(SignedDuration::ZERO);
        self.now().checked_sub(ago).unwrap_or(Timestamp::MIN)
    }

    /// When `time` comes; a day from now at most, since timers have their limits.
    pub fn instant(&self, time: Timestamp) -> Instant {
        let left = time
            .duration_since(self.now())
            .clamp(SignedDuration::ZERO, SignedDuration::from_hours(24));
        Instant::now() + left.unsigned_abs()
    }

    /// This clock if it agrees with the API server's, or else one that does. Waits for an answer.
    pub async fn checked(self, client: &Client) -> Self {
        let mut backoff = Backoff::default();
        loop {
            let asked = self.now();
            let mut request = http::Request::new(kube::client::Body::empty());
            *request.uri_mut() = http::Uri::from_static("/version");
            if let Ok(response) = k8s::call(client.send(request)).await {
                let date = response.headers().get(http::header::DATE);
                let date = date
                    .and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
                return date.map_or(self, |date| self.corrected(asked, date));
            }
            backoff.wait().await;
        }
    }

    /// The server's clock was within the second of `date` at some moment since `asked`.
    fn corrected(self, asked: Timestamp, date: Timestamp) -> Self {
        let now = self.now();
        if date <= now && asked.duration_since(date) < SignedDuration::from_secs(1) {
            return self;
        }
        tracing::warn!(ahead = %format_args!("{:#}", now.duration_since(date)), "this machine's clock differs from the API server's; going by the server's");
        Self {
            time: date,
            at: Instant::now(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_off_either_way_goes_by_the_servers_and_one_that_agrees_is_kept() {
        let server: Timestamp = "2026-01-01T12:00:00Z".parse().unwrap();
        for (offset, expected) in [(300_000, 0), (-300_000, 0), (400, 400)] {
            let time = server + SignedDuration::from_millis(offset);
            let clock = Clock {
                time,
                at: Instant::now(),
            }
            .corrected(time, server);
            assert_eq!(clock.time.duration_since(server).as_millis(), expected);
        }
    }
}
