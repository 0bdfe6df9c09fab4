//! Which of an operator's orders an evacuation takes. An order is stored, and acted on from there.

use super::{
    Evacuation,
    context::Context,
    record::{OrderKind, Phase},
    state::Stage,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OrderRefused {
    #[error("there is no such evacuation")]
    Unknown,
    #[error("it has already ended as {0}")]
    Ended(Phase),
    #[error("a later release of Decant stored it, so this one leaves it alone")]
    NewerRelease,
    #[error("it has been cancelled")]
    Cancelled,
    #[error("its VMI is already deleted; release frees its slot if the node will not come back")]
    AlreadyDeleted,
    #[error("its Machine is being deleted, which cannot be called off")]
    BeingReplaced,
    #[error("its VMI has not been deleted, so there is no node to give up on; cancel or force it")]
    NotDeleted,
    #[error(
        "its infra cluster is out of view, so its VMI may still run; try again when it is back"
    )]
    OutOfView,
    #[error("it is only observed; have the policy act, or fence CAPK off")]
    OnlyObserved,
    #[error("its migration is in post-copy, where deleting the VMI would destroy the VM's state")]
    PostCopy,
    #[error(
        "it may still migrate, and is drained only if that fails; skip the drain to delete the VMI now"
    )]
    StillMigrating,
    #[error("{0} is for an infra cluster, not for one evacuation")]
    NotForEvacuations(OrderKind),
}

impl Evacuation {
    /// What the order is stored as.
    pub fn accept(&self, order: OrderKind, cx: &Context) -> Result<OrderKind, OrderRefused> {
        let vmi = cx.running().map(|it| it.vmi).filter(|vmi| !vmi.terminating);
        let takedown = self.stage.takedown();
        let deleted = takedown.is_some() && vmi.is_none();
        let replacing = takedown.is_some_and(|it| it.replacing);
        Err(match (order, &self.stage) {
            (_, Stage::Ended(ended)) => OrderRefused::Ended(ended.phase),
            _ if self.record.is_newer() => OrderRefused::NewerRelease,
            (OrderKind::Pause | OrderKind::Resume, _) => OrderRefused::NotForEvacuations(order),
            // The VMI may still run, and the order would then free the slot of a delete yet to come.
            (OrderKind::Release, Stage::Deleting(_)) if !cx.infra.synced => OrderRefused::OutOfView,
            (OrderKind::Release, _) if deleted => return Ok(order),
            (OrderKind::Release, _) => OrderRefused::NotDeleted,
            _ if deleted => OrderRefused::AlreadyDeleted,
            (OrderKind::Cancel, Stage::Deleting(it)) if it.has_let_go(cx) => return Ok(order),
            (OrderKind::Cancel, _) if replacing => OrderRefused::BeingReplaced,
            (OrderKind::Cancel, _) => return Ok(order),
            _ if self.facts.orders.cancel.is_some() => OrderRefused::Cancelled,
            _ if cx.observed().is_some() => OrderRefused::OnlyObserved,
            _ if vmi.is_some_and(|vmi| vmi.post_copy) => OrderRefused::PostCopy,
            (OrderKind::Force, _) if self.facts.fallback.is_none() => OrderRefused::StillMigrating,
            (OrderKind::Force, Stage::Draining(_) | Stage::Drained(_)) => {
                return Ok(OrderKind::ForceWithoutDrain);
            }
            (OrderKind::Force | OrderKind::ForceWithoutDrain, _) => return Ok(order),
        })
    }
}
