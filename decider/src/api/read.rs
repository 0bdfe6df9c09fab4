//! The calls that only look.

use std::{cmp::Reverse, sync::Arc};

use decant_core::{Core, HostId, policy::Effective, record::Record};
use decant_proto::{
    timestamp,
    v1::{watch_evacuations_response::Event, *},
};
use futures::{StreamExt, future::ready, stream};
use tokio::sync::broadcast;
use tokio_stream::wrappers::BroadcastStream;
use tonic::Status;

use super::{Stream, names};
use crate::{
    leader::{Snapshot, term_over},
    wire::outbound,
};

/// A page of records with full histories stays under gRPC's usual limit of 4 MiB.
const PAGE_SIZE: usize = 500;
const PAGE_BYTES: usize = 3 << 20;
/// A page token starts with a time in nanoseconds, padded so that tokens sort as text.
const TIME_DIGITS: usize = 20;
const EARLIER: usize = 10;

/// A filter whose host is resolved.
struct Selection {
    host: Option<HostId>,
    filter: Filter,
}

impl Selection {
    fn new(core: &Core, filter: Option<Filter>) -> Result<Self, Status> {
        let filter = filter.unwrap_or_default();
        let host = (!filter.host.is_empty())
            .then(|| names::host(core, &filter.host))
            .transpose()?;
        if !filter.guest.is_empty() {
            filter
                .guest
                .parse::<decant_core::GuestId>()
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        Ok(Self { host, filter })
    }

    fn covers(&self, infra: &str, host: &str, guest: &str) -> bool {
        self.host
            .as_ref()
            .is_none_or(|id| id.infra.as_str() == infra && id.name.as_str() == host)
            && (self.filter.guest.is_empty() || self.filter.guest == guest)
    }

    /// Oldest first, each with the token of its place.
    fn records<'a>(&self, core: &'a Core) -> Vec<(String, &'a Record)> {
        let selected = core.records().filter(|Record { spec, .. }| {
            self.covers(
                spec.infra.as_str(),
                spec.host.as_str(),
                &spec.guest.to_string(),
            )
        });
        let mut records: Vec<_> = selected
            .filter(|record| record.is_active() || !self.filter.active_only)
            .map(|record| {
                (
                    format!(
                        "{:0TIME_DIGITS$}-{}",
                        record.status.started_at.as_nanosecond(),
                        record.id
                    ),
                    record,
                )
            })
            .collect();
        records.sort_by(|a, b| a.0.cmp(&b.0));
        records
    }
}

pub fn list_evacuations(
    snapshot: &Snapshot,
    request: ListEvacuationsRequest,
) -> Result<ListEvacuationsResponse, Status> {
    let token = &request.page_token;
    if !token.is_empty()
        && token
            .get(..TIME_DIGITS)
            .is_none_or(|time| time.parse::<i128>().is_err())
    {
        return Err(Status::invalid_argument(
            "page_token must be empty, or the next_page_token of the page before",
        ));
    }
    let size = if request.page_size == 0 {
        PAGE_SIZE
    } else {
        PAGE_SIZE.min(request.page_size as usize)
    };
    let mut page = ListEvacuationsResponse {
        now: Some(timestamp(snapshot.clock.now())),
        retention: Some(outbound::retention(&snapshot.core)),
        ..Default::default()
    };
    let (mut bytes, mut last) = (0, String::new());
    let records = Selection::new(&snapshot.core, request.filter)?.records(&snapshot.core);
    for (token, record) in records
        .into_iter()
        .filter(|(token, _)| *token > request.page_token)
    {
        if page.evacuations.len() == size || bytes > PAGE_BYTES {
            page.next_page_token = last;
            break;
        }
        let evacuation = outbound::evacuation(&snapshot.core, record, snapshot.clock.now());
        (bytes, last) = (bytes + prost::Message::encoded_len(&evacuation), token);
        page.evacuations.push(evacuation);
    }
    Ok(page)
}

pub fn get_evacuation(
    snapshot: &Snapshot,
    request: GetEvacuationRequest,
) -> Result<GetEvacuationResponse, Status> {
    let core = &snapshot.core;
    let record = names::evacuation(core, &request.target)?;
    let mut earlier: Vec<_> = core.records_of(&record.spec.vm()).collect();
    earlier.retain(|it| it.status.started_at < record.status.started_at);
    earlier.sort_by_key(|it| Reverse(it.status.started_at));
    let earlier = earlier.into_iter().take(EARLIER);
    Ok(GetEvacuationResponse {
        evacuation: Some(outbound::evacuation(core, record, snapshot.clock.now())),
        now: Some(timestamp(snapshot.clock.now())),
        earlier: earlier
            .map(|it| brief(outbound::evacuation(core, it, snapshot.clock.now())))
            .collect(),
    })
}

fn brief(evacuation: Evacuation) -> Evacuation {
    Evacuation {
        history: Vec::new(),
        advice: Vec::new(),
        ..evacuation
    }
}

pub fn get_effective_policy(
    Snapshot { core, .. }: &Snapshot,
    request: GetEffectivePolicyRequest,
) -> Result<GetEffectivePolicyResponse, Status> {
    let guest = names::guest(core, &request.guest)?;
    let effective = Effective::of(core.policies(), &guest);
    let fields = effective.fields.into_iter().map(|field| PolicyField {
        path: field.path,
        value: field.value,
        policy: field.policy.unwrap_or_default(),
        overrides: field.overrides,
    });
    Ok(GetEffectivePolicyResponse {
        guest: guest.to_string(),
        policies: effective.policies,
        fields: fields.collect(),
        problem: effective.invalid.unwrap_or_default(),
    })
}

/// `changes` are those since the snapshot.
pub fn watch_evacuations(
    snapshot: &Snapshot,
    changes: broadcast::Receiver<Arc<Event>>,
    request: WatchEvacuationsRequest,
) -> Result<Stream<WatchEvacuationsResponse>, Status> {
    let (core, clock) = (&snapshot.core, snapshot.clock);
    let selection = Selection::new(core, request.filter)?;
    let present: Vec<_> = selection
        .records(core)
        .into_iter()
        .map(|(_, record)| {
            Event::Evacuation(outbound::evacuation(core, record, snapshot.clock.now()))
        })
        .collect();
    let changes = BroadcastStream::new(changes).filter_map(move |change| {
        ready(match change.as_deref() {
            Ok(Event::Evacuation(it)) if !selection.covers(&it.infra, &it.host, &it.guest) => None,
            Ok(event) => Some(Ok(event.clone())),
            Err(_) => Some(Err(Status::aborted(
                "the watch has fallen too far behind; call again",
            ))),
        })
    });
    let end = stream::once(ready(Err(term_over())));
    let events = stream::iter(present.into_iter().chain([Event::Synced(true)]).map(Ok))
        .chain(changes)
        .chain(end);
    Ok(events
        .map(move |event| {
            Ok(WatchEvacuationsResponse {
                now: Some(timestamp(clock.now())),
                event: Some(event?),
            })
        })
        .boxed())
}

pub fn list_agents(
    snapshot: &Snapshot,
    _: ListAgentsRequest,
) -> Result<ListAgentsResponse, Status> {
    Ok(ListAgentsResponse {
        agents: snapshot.roster.list(&snapshot.core),
        now: Some(timestamp(snapshot.clock.now())),
    })
}

pub fn list_hosts(
    snapshot: &Snapshot,
    request: ListHostsRequest,
) -> Result<ListHostsResponse, Status> {
    let (core, named) = (&snapshot.core, !request.host.is_empty());
    let hosts = if named {
        [names::host(core, &request.host)?].into()
    } else {
        core.hosts()
    };
    let hosts = hosts.into_iter().map(|id| {
        let host = core.host(&id);
        let list = |vms: &[_]| {
            vms.iter()
                .copied()
                .filter(|_| named)
                .map(outbound::vm_name)
                .collect()
        };
        let evacuations = host
            .evacuations
            .iter()
            .map(|record| outbound::evacuation(core, record, snapshot.clock.now()));
        HostStatus {
            infra: id.infra.to_string(),
            name: id.name.to_string(),
            cordoned: host.cordoned,
            stale: host.stale,
            clear: host.vms.is_empty() && !host.stale,
            vm_count: outbound::count(host.vms.len()),
            vms: list(&host.vms),
            other_vm_count: outbound::count(host.other_vms.len()),
            other_vms: list(&host.other_vms),
            // The whole fleet's histories would not fit one message.
            evacuations: evacuations
                .map(|it| if named { it } else { brief(it) })
                .collect(),
        }
    });
    Ok(ListHostsResponse {
        hosts: hosts.collect(),
        now: Some(timestamp(snapshot.clock.now())),
    })
}
