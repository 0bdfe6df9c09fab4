//! A follower passes connections on to the leader as bytes. TLS ends at the leader, which sees the
//! caller's own certificate, so followers need no trust and every replica can be Ready.

use std::time::Duration;

use tokio::{net::TcpStream, sync::watch};

use super::Duty;
use crate::{connect::Address, lease::State, tls::Security};

/// How long a connection waits for a leader. It is served the moment there is one.
const PATIENCE: Duration = Duration::from_secs(4);

/// Returns what this replica owes the caller, or `None` once it has forwarded the connection.
pub(super) async fn route(
    tcp: &mut TcpStream,
    mut leadership: watch::Receiver<State>,
    security: &Security,
) -> Option<Duty> {
    let mut patience = std::pin::pin!(tokio::time::sleep(PATIENCE));
    loop {
        let state = leadership.borrow_and_update().clone();
        let leader = match &state {
            State::Leading(term) if term.still_leader() => return Some(Duty::Term(term.clone())),
            State::Following(Some(address)) => Some(address),
            _ => None,
        };
        let allowed = |to: &&Address| matches!(security, Security::Tls(_)) || to.is_loopback();
        let dial = async { leader.filter(allowed)?.tcp().await.ok() };
        tokio::select! {
            Some(mut upstream) = dial => {
                // A leader that is frozen or cut off closes nothing, so leave it when it is replaced.
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(tcp, &mut upstream) => {}
                    _ = leadership.changed() => {}
                }
                return None;
            }
            Ok(()) = leadership.changed() => {}
            () = &mut patience => return Some(Duty::Refuse(excuse(&state))),
        }
    }
}

fn excuse(state: &State) -> String {
    let trouble = match state {
        State::Following(Some(address)) => {
            format!("this replica cannot reach the leader at {address}")
        }
        State::Following(None) => "this replica has no address for the leader".to_owned(),
        _ => return "no replica of the decider leads; if that lasts, check their logs".to_owned(),
    };
    format!("{trouble}; if that lasts, check --advertise")
}
