//! Reading evacuations: a whole list, and a watch that outlives its connection and its leader.

use std::time::Duration;

use decant_proto::v1::{
    Filter, HostStatus, ListEvacuationsRequest, ListEvacuationsResponse, ListHostsRequest,
    ListHostsResponse, WatchEvacuationsRequest, WatchEvacuationsResponse,
    watch_evacuations_response::Event,
};
use futures::{Stream, stream};
use tokio::time::Instant;
use tonic::{Status, Streaming};

use crate::{
    args::Goal,
    decider::{Decider, FAILOVER, RETRY},
    failure::{Failure, Result},
};

/// A VM can also leave a host without an evacuation, which no event reports.
pub const LOOK_AGAIN: Duration = Duration::from_secs(3);

pub enum Update {
    Event(Box<WatchEvacuationsResponse>),
    /// The stream is down, for this reason. Once it is back, everything is sent again.
    Lost(String),
}

/// Yields an error only if the decider refuses, or was never reached.
pub fn follow(decider: &Decider, filter: Filter) -> impl Stream<Item = Result<Update>> {
    let feed = Feed {
        decider,
        filter,
        stream: None,
        backoff: None,
        started: Instant::now(),
        has_worked: false,
    };
    stream::unfold(feed, async |mut feed| Some((feed.next().await, feed)))
}

struct Feed<'a> {
    decider: &'a Decider,
    filter: Filter,
    stream: Option<Streaming<WatchEvacuationsResponse>>,
    /// Present while the stream is down.
    backoff: Option<decant_runtime::backoff::Backoff>,
    started: Instant,
    has_worked: bool,
}

impl Feed<'_> {
    async fn next(&mut self) -> Result<Update> {
        if self.stream.is_none()
            && let Some(backoff) = &mut self.backoff
        {
            backoff.wait().await;
        }
        match self.receive().await {
            Ok(response) => {
                self.has_worked = true;
                if matches!(response.event, Some(Event::Synced(_))) {
                    self.backoff = None;
                }
                Ok(Update::Event(Box::new(response)))
            }
            Err(failure) if self.may_pass(&failure) => {
                self.stream = None;
                self.backoff.get_or_insert(RETRY);
                Ok(Update::Lost(failure.message().into()))
            }
            Err(failure) => Err(failure),
        }
    }

    fn may_pass(&self, failure: &Failure) -> bool {
        match failure {
            Failure::Unreachable(_) => self.has_worked || self.started.elapsed() < FAILOVER,
            // A new leader knows no host until that host's actuator has reconnected.
            Failure::Name(_) => self.has_worked,
            _ => false,
        }
    }

    async fn receive(&mut self) -> Result<WatchEvacuationsResponse> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            closed => {
                let request = WatchEvacuationsRequest {
                    filter: Some(self.filter.clone()),
                };
                closed.insert(
                    self.decider
                        .once(request, async |mut api, r| api.watch_evacuations(r).await)
                        .await?,
                )
            }
        };
        let message = stream.message().await.transpose();
        match message.unwrap_or_else(|| Err(Status::unavailable("it ended the stream"))) {
            Ok(response) => Ok(response),
            Err(status) => Err(self.decider.failed(&status).await),
        }
    }
}

/// All the pages of a list.
pub async fn list(decider: &Decider, filter: Filter) -> Result<ListEvacuationsResponse> {
    let mut all = ListEvacuationsResponse::default();
    loop {
        let request = ListEvacuationsRequest {
            filter: Some(filter.clone()),
            page_size: 0,
            page_token: all.next_page_token,
        };
        let page = decider
            .ask(request, async |mut api, r| api.list_evacuations(r).await)
            .await?;
        all.evacuations.extend(page.evacuations);
        all = ListEvacuationsResponse {
            evacuations: all.evacuations,
            ..page
        };
        if all.next_page_token.is_empty() {
            return Ok(all);
        }
    }
}

/// Looks at a host beside a running feed. `None` while the decider cannot say, which the feed reports.
pub async fn look(decider: &Decider, host: &str) -> Result<Option<ListHostsResponse>> {
    let request = ListHostsRequest { host: host.into() };
    match decider
        .once(request, async |mut api, r| api.list_hosts(r).await)
        .await
    {
        Ok(answer) => Ok(Some(answer)),
        Err(Failure::Unreachable(_) | Failure::Name(_)) => Ok(None),
        Err(failure) => Err(failure),
    }
}

impl Goal {
    pub fn is_met(self, answer: &ListHostsResponse) -> bool {
        let is_met = |host: &HostStatus| match self {
            Self::Clear => host.clear,
            Self::Empty => host.clear && host.other_vm_count == 0,
            Self::Finished => host.clear && host.evacuations.is_empty(),
            Self::Idle => !host.stale && host.evacuations.is_empty(),
        };
        !answer.hosts.is_empty() && answer.hosts.iter().all(is_met)
    }
}
