//! The calls about maintenances. One that changes something returns once the decider has seen it stored.

use std::sync::Arc;

use decant_core::{
    Core, HostName,
    maintenance::{HostPhase, Maintenance, ReleaseRefused},
    record::OrderKind,
};
use decant_proto::{timestamp, v1 as pb};
use decant_runtime::k8s;
use tokio::time::timeout;
use tonic::Status;

use super::{
    names,
    orders::{Caller, STORE_WAIT},
};
use crate::{
    leader::{LeaderHandle, Snapshot},
    wire::maintenance as wire,
};

pub fn list(
    Snapshot { core, clock, .. }: &Snapshot,
    request: pb::ListMaintenancesRequest,
) -> Result<pb::ListMaintenancesResponse, Status> {
    let mut all: Vec<_> = match request.name.as_str() {
        "" => core.maintenances().cloned().collect(),
        name => vec![names::maintenance(core, name, |_| true)?],
    };
    all.sort_by_key(|it| it.status.started_at.unwrap_or(jiff::Timestamp::MAX));
    Ok(pb::ListMaintenancesResponse {
        maintenances: all.iter().map(|it| wire::maintenance(core, it)).collect(),
        now: Some(timestamp(clock.now())),
    })
}

pub async fn start(
    handle: &LeaderHandle,
    request: pb::StartMaintenanceRequest,
) -> Result<pb::Maintenance, Status> {
    let mut spec =
        wire::read_spec(&request.spec.unwrap_or_default()).map_err(Status::invalid_argument)?;
    let name = request.name;
    let typed = name.clone();
    let (spec, namesake) = handle
        .read(move |Snapshot { core, .. }| {
            names::resolve_hosts(core, &mut spec)?;
            core.check_hosts(&spec)
                .map_err(Status::failed_precondition)?;
            Ok((
                spec,
                core.maintenances()
                    .find(|it| it.name.as_str() == typed)
                    .cloned(),
            ))
        })
        .await?;
    // A client that got no answer sends its request again.
    if namesake.is_none_or(|it| it.spec != spec || it.status.is_complete()) {
        let created = handle.maintenances.create(&name, spec).await;
        created.map_err(|error| match k8s::code(&error) {
            Some(409) => Status::already_exists(format!(
                "there is a maintenance {name} already; cancel it, or choose another name"
            )),
            _ => not_stored(&error),
        })?;
    }
    stored(handle, &name, |it| !it.status.conditions.is_empty()).await
}

pub async fn pause(
    handle: &LeaderHandle,
    request: pb::PauseMaintenanceRequest,
) -> Result<pb::Maintenance, Status> {
    let pb::PauseMaintenanceRequest { name, paused } = request;
    let it = handle.read(move |it| incomplete(&it.core, &name)).await?;
    let written = handle.maintenances.set_paused(&it.name, paused).await;
    written.map_err(|error| not_stored(&error))?;
    stored(handle, it.name.as_str(), |it| it.spec.paused == paused).await
}

pub async fn cancel(handle: &LeaderHandle, name: String) -> Result<pb::Maintenance, Status> {
    let find = handle.read(move |Snapshot { core, .. }| {
        let it = incomplete(core, &name)?;
        Ok((wire::maintenance(core, &it), it))
    });
    let (shown, it) = find.await?;
    let deleted = handle.maintenances.delete(&it).await;
    deleted.map_err(|error| not_stored(&error))?;
    Ok(shown)
}

pub async fn release(
    handle: &LeaderHandle,
    caller: Caller,
    request: pb::ReleaseHostRequest,
) -> Result<pb::Maintenance, Status> {
    let action = if request.skip {
        OrderKind::Cancel
    } else {
        OrderKind::Release
    };
    let find = handle.read(move |Snapshot { core, .. }| {
        let host = HostName::from(&request.host);
        let phase = |it: &Maintenance| it.status.host(&host).map(|it| it.phase);
        // Of several that have the host, the one that has come furthest with it is meant.
        let unfinished = core
            .maintenances()
            .filter_map(|it| phase(it))
            .filter(|it| *it != HostPhase::Done);
        let furthest = unfinished.max().unwrap_or(HostPhase::Done);
        let it = names::maintenance(core, &request.name, |it| phase(it) == Some(furthest));
        let it = it.or_else(|status| names::host(core, &request.host).and(Err(status)))?;
        Ok((it.name.clone(), host))
    });
    let (name, host) = find.await?;
    let (of, ordered) = (name.clone(), host.clone());
    let accept = handle.mailbox().await?;
    let accept = accept.ask(move |leader| {
        let order = caller.sign(action, leader.clock.now());
        tracing::info!(maintenance = %of, host = %ordered, %action, by = order.by, reason = order.reason, "an operator has given an order");
        leader.core.release_host(&of, ordered, order)
    });
    accept.await?.map_err(|refusal| match refusal {
        ReleaseRefused::NotItsHost(_) | ReleaseRefused::Unknown => {
            Status::not_found(format!("maintenance {name}: {refusal}"))
        }
        _ => Status::failed_precondition(format!("maintenance {name}: {refusal}")),
    })?;
    let reached = if action == OrderKind::Cancel {
        HostPhase::Done
    } else {
        HostPhase::Recovering
    };
    stored(handle, name.as_str(), |it| {
        it.status.host(&host).is_some_and(|it| it.phase >= reached)
    })
    .await
}

/// A name picks any. Without one, it is the only one that is not complete.
fn incomplete(core: &Core, typed: &str) -> Result<Arc<Maintenance>, Status> {
    names::maintenance(core, typed, |it| !it.status.is_complete())
}

fn not_stored(error: &kube::Error) -> Status {
    let cause = k8s::describe(error);
    match k8s::code(error) {
        Some(400 | 422) => Status::invalid_argument(cause),
        Some(403) => Status::failed_precondition(format!(
            "the decider lacks a right; `decant doctor` says more: {cause}"
        )),
        Some(404) => Status::failed_precondition(format!(
            "the CRD of HostMaintenance or the object is missing: {cause}"
        )),
        _ => Status::unavailable(format!("it cannot be stored: {cause}")),
    }
}

async fn stored(
    handle: &LeaderHandle,
    name: &str,
    shows: impl Fn(&Maintenance) -> bool,
) -> Result<pb::Maintenance, Status> {
    let mut all = handle
        .mailbox()
        .await?
        .ask(|leader| leader.maintenances.subscribe())
        .await?;
    let is_it = |it: &Arc<Maintenance>| it.name.as_str() == name && shows(it);
    let seen = async {
        all.wait_for(|all| all.iter().any(is_it))
            .await
            .ok()?
            .iter()
            .find(|it| is_it(it))
            .cloned()
    };
    let it = timeout(STORE_WAIT, seen).await.ok().flatten();
    let it = it.ok_or_else(|| {
        Status::unavailable("the decider has not acted on it yet; see `decant maintenance status`")
    })?;
    handle
        .read(move |snapshot| Ok(wire::maintenance(&snapshot.core, &it)))
        .await
}
