//! Operators' orders for one evacuation. An order is stored in the record, and acted on from there.

use super::Core;
use crate::{
    EvacuationId,
    record::{Order, OrderKind, Phase},
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OrderRefused {
    #[error("there is no such evacuation")]
    Unknown,
    #[error("it has already ended as {0}")]
    Ended(Phase),
    #[error("it has been cancelled")]
    Cancelled,
    #[error("its VMI is already deleted; release frees its slot if the node will not come back")]
    AlreadyDeleted,
    #[error("its Machine is being deleted, which cannot be called off")]
    BeingReplaced,
    #[error("its VMI has not been deleted, so there is no node to give up on; cancel or force it")]
    NotDeleted,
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

impl Core {
    /// Accepts an order, and returns what it has become. It counts once [`super::Output::stored`]
    /// shows it in the record.
    pub fn order(
        &mut self,
        id: &EvacuationId,
        mut order: Order,
    ) -> Result<OrderKind, OrderRefused> {
        let record = self.ledger.get(id).ok_or(OrderRefused::Unknown)?.latest();
        let status = &record.status;
        if !record.is_active() {
            return Err(OrderRefused::Ended(status.phase));
        }
        let vmi = self
            .fleet
            .vms
            .get(&record.spec.vm())
            .and_then(|vm| vm.vmi.as_ref());
        let vmi = vmi.filter(|vmi| vmi.uid == record.spec.vmi.uid && !vmi.terminating);
        let replacing = status
            .restart
            .as_ref()
            .is_some_and(|restart| restart.replacement.is_some());
        let deleted = status.phase == Phase::Restarting && vmi.is_none();
        match order.action {
            OrderKind::Release if !deleted => return Err(OrderRefused::NotDeleted),
            OrderKind::Release => {}
            OrderKind::Pause | OrderKind::Resume => {
                return Err(OrderRefused::NotForEvacuations(order.action));
            }
            _ if deleted => return Err(OrderRefused::AlreadyDeleted),
            OrderKind::Cancel if replacing => return Err(OrderRefused::BeingReplaced),
            OrderKind::Cancel => {}
            _ if status.ordered(OrderKind::Cancel).is_some() => {
                return Err(OrderRefused::Cancelled);
            }
            _ if self.only_observed(&record.spec).is_some() => {
                return Err(OrderRefused::OnlyObserved);
            }
            _ if vmi.is_some_and(|vmi| vmi.post_copy) => return Err(OrderRefused::PostCopy),
            OrderKind::Force if status.fallback.is_none() => {
                return Err(OrderRefused::StillMigrating);
            }
            OrderKind::Force if status.phase == Phase::Draining => {
                order.action = OrderKind::ForceWithoutDrain
            }
            OrderKind::Force | OrderKind::ForceWithoutDrain => {}
        }
        let action = order.action;
        if status.ordered(action).is_none() {
            self.ledger.edit(id, |entry| {
                entry.orders.retain(|earlier| earlier.action != action);
                entry.orders.push(order);
            });
            self.touch_record(id);
        }
        Ok(action)
    }
}
