//! Holds back answers that a new leader would get wrong.
//!
//! It knows only its records until the agents have reconnected, and cannot tell how many infra
//! clusters there are. So for a moment it would say that a real host does not exist.

use std::time::Duration;

use decant_proto::v1::{DiagnoseResponse, ListHostsResponse};
use decant_runtime::lease::State;
use tokio::sync::watch;
use tonic::{Code, Status};

/// An agent leaves a silent leader within 10 s, which have mostly passed when its lease runs out.
const AGENTS_RETURN: Duration = Duration::from_secs(10);
const ASK_AGAIN: Duration = Duration::from_millis(200);

pub struct NewTerm(pub watch::Receiver<State>);

impl NewTerm {
    /// Repeats `read`, which must change nothing, while an agent's return may yet mend its answer.
    pub async fn patiently<A, F: Future<Output = Result<A, Status>>>(
        &self,
        is_partial: fn(&A) -> bool,
        mut read: impl FnMut() -> F,
    ) -> Result<A, Status> {
        loop {
            // Before the read, so that the last read begins after the time is up.
            let is_new = self.is_new();
            let answer = read().await;
            let may_mend = match &answer {
                Ok(answer) => is_partial(answer),
                Err(status) => matches!(
                    status.code(),
                    Code::NotFound | Code::FailedPrecondition | Code::Unavailable
                ),
            };
            if !(is_new && may_mend) {
                return answer;
            }
            tokio::time::sleep(ASK_AGAIN).await;
        }
    }

    fn is_new(&self) -> bool {
        matches!(&*self.0.borrow(), State::Leading(term) if term.age() < AGENTS_RETURN)
    }
}

pub fn lacks_hosts(answer: &ListHostsResponse) -> bool {
    answer.hosts.is_empty() || answer.hosts.iter().any(|host| host.stale)
}

pub fn lacks_agents(answer: &DiagnoseResponse) -> bool {
    answer
        .findings
        .iter()
        .any(|it| it.check == "agents" && it.error)
}
