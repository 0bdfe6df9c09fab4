//! Dials a Service that may have a dead pod behind it.
//!
//! The pods of a host that is lost stay in their Services until its Node turns NotReady, most of a
//! minute later. kube-proxy picks a pod for each new connection, and sends every retransmission to
//! the same one. So only another connection can find the live pod.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};

/// Longer than a TCP handshake takes across the world.
const NEXT_ATTEMPT: Duration = Duration::from_millis(400);

/// Starts one more attempt whenever none has ended for a while, and returns the first to end.
/// The caller sets the time limit.
pub(super) async fn first_to_end<F: Future>(attempt: impl Fn() -> F) -> F::Output {
    let mut attempts = FuturesUnordered::new();
    loop {
        attempts.push(attempt());
        if let Ok(Some(result)) = tokio::time::timeout(NEXT_ATTEMPT, attempts.next()).await {
            return result;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    #[tokio::test]
    async fn attempts_that_get_no_answer_do_not_hold_up_the_next() {
        let begun = Cell::new(0);
        let attempt = async || {
            let number = begun.replace(begun.get() + 1);
            if number < 2 {
                std::future::pending::<()>().await;
            }
            number
        };
        assert_eq!(super::first_to_end(attempt).await, 2);
    }
}
