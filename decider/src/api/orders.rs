//! Operators' orders. A call returns once its order is stored.

use std::time::Duration;

use decant_core::record::{Order, OrderKind};
use decant_proto::v1::{self as pb, watch_evacuations_response::Event};
use decant_runtime::{grpc::Peer, k8s};
use jiff::Timestamp;
use tokio::{sync::broadcast::error::RecvError, time::timeout};
use tonic::{Request, Status};

use super::names;
use crate::{
    leader::{Leader, LeaderHandle},
    store::controls,
    wire::{inbound, outbound},
};

/// Long enough for a write that is under way to time out, and for the next to go through.
pub const STORE_WAIT: Duration = Duration::from_secs(20);

/// Who orders, and why.
pub struct Caller {
    by: String,
    reason: String,
}

impl Caller {
    pub fn of<T>(request: &Request<T>, reason: &str) -> Result<Self, Status> {
        let reason = Some(reason.trim())
            .filter(|reason| !reason.is_empty())
            .unwrap_or("no reason given");
        Ok(Self {
            by: Peer::of(request)?.to_string(),
            reason: inbound::message(reason),
        })
    }

    pub fn sign(self, action: OrderKind, at: Timestamp) -> Order {
        Order {
            action,
            by: self.by,
            reason: self.reason,
            at,
        }
    }

    pub async fn order(
        self,
        handle: &LeaderHandle,
        target: &str,
        action: OrderKind,
    ) -> Result<pb::Evacuation, Status> {
        let target = target.to_owned();
        let id = handle.read(move |it| Ok(names::evacuation(&it.core, &target)?.id.clone()));
        let id = id.await?;
        let accept = move |leader: &mut Leader| {
            let record = leader.core.record(&id).ok_or_else(|| {
                Status::not_found(format!("evacuation {id} has just been removed"))
            })?;
            let before = outbound::evacuation(&leader.core, record, leader.clock.now());
            let order = self.sign(action, leader.clock.now());
            let (by, reason) = (order.by.clone(), order.reason.clone());
            let action = leader.core.order(&id, order).map_err(|refusal| {
                Status::failed_precondition(format!("evacuation {id}: {refusal}"))
            })?;
            tracing::info!(evacuation = %id, %action, by, reason, "an operator has given an order");
            Ok::<_, Status>((before, action.to_string(), leader.changes.subscribe()))
        };
        let (mut evacuation, action, mut changes) = handle.mailbox().await?.ask(accept).await??;
        let stored = async {
            while !evacuation.orders.iter().any(|order| order.action == action) {
                if evacuation.end_time.is_some() {
                    return Err(Status::failed_precondition(format!(
                        "evacuation {} ended before the order reached it",
                        evacuation.name
                    )));
                }
                match changes.recv().await.as_deref() {
                    Ok(Event::Evacuation(changed)) if changed.name == evacuation.name => {
                        evacuation = changed.clone()
                    }
                    Err(RecvError::Closed) => {
                        return Err(Status::unavailable(
                            "the leader changed before the order was known to be stored",
                        ));
                    }
                    _ => {}
                }
            }
            Ok(evacuation)
        };
        timeout(STORE_WAIT, stored).await.unwrap_or_else(|_| {
            Err(Status::unavailable(
                "the order cannot be stored now; it takes effect if this leader gets to store it",
            ))
        })
    }

    pub async fn control(
        self,
        handle: &LeaderHandle,
        infra: &str,
        action: OrderKind,
    ) -> Result<(String, pb::Order), Status> {
        let typed = infra.to_owned();
        let look = handle.read_with(
            |leader| leader.controls.subscribe(),
            move |it, in_force| Ok((names::infra(&it.core, &typed)?, it.clock.now(), in_force)),
        );
        let (infra, now, mut in_force) = look.await?;
        let order = self.sign(action, now);
        controls::write(handle.client.clone(), &handle.namespace, &infra, &order)
            .await
            .map_err(|error| {
                Status::unavailable(format!(
                    "the order cannot be stored: {}",
                    k8s::describe(&error)
                ))
            })?;
        tracing::info!(%infra, %action, by = order.by, reason = order.reason, "an operator has given an order");
        // The core learns of it through the watch, like the next leader would.
        let seen = in_force.wait_for(|controls| {
            controls.get(&infra).is_some_and(|control| {
                control
                    .pause
                    .iter()
                    .chain(&control.resume)
                    .any(|stored| stored.at >= now)
            })
        });
        match timeout(STORE_WAIT, seen).await {
            Ok(_) => Ok((infra.to_string(), outbound::order(&order))),
            Err(_) => Err(Status::unavailable(
                "the order is stored, and has not reached the decider yet",
            )),
        }
    }
}
