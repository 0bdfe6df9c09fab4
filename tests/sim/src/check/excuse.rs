//! Every case in which a check lets pass what its rule would otherwise forbid.
//!
//! A check names its excuse after its rule, as in `holds || excuses.allow(Excuse::Forced, forced)`,
//! so a batch of runs can count how often each was needed.

use std::{cell::RefCell, collections::HashSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Excuse {
    /// An operator has forced the evacuation or released its slot, and answers for what follows.
    Ordered,
    /// A leader went on acting without its Lease. Two that do not hear of each other cannot share
    /// one budget or one history. Each is still held to what it knew.
    LeaseFailed,
    /// A person or a deposed leader wrote to the record, so its versions are not one line of descent.
    RecordTampered,
    /// The record was destroyed, and the leader changed before it was written again. Nothing is left
    /// to tell a VM that Decant took down from one that somebody else did.
    RecordLost,
    /// The tenant's Nodes claim VMs that are not theirs. That harms only the tenant (invariant 8).
    FalseNodes,
    /// The VM has lost its guest's label or its grant, so Decant may not treat it as the guest's.
    OutOfReach,
    /// Nodes that Decant did not take down have filled the budget for the `stall` time. A tenant
    /// could otherwise hold a host for ever, so one node at a time goes (invariant 8).
    BudgetStalled,
    /// A queued VM is submitted without a free migration slot once it has waited the `stall` time.
    QueueStalled,
    /// A VMIM that still runs when the VMI has left looks like the one that moved it, and may end.
    VmimOutlivesMove,
    /// The VM is only observed, so Decant may not remove a mark, or a VMIM that no record names.
    Observed,
    /// This KubeVirt has no `evacuate/cancel`, so the mark of a cancelled evacuation stays.
    MarkCannotBeCleared,
    /// Only a host that was seen cordoned calls an evacuation off by being uncordoned. Any other
    /// evacuation that cannot go on needs `cancel`.
    HostNeverSeenCordoned,
    /// Someone took the node, or its replacement, down for good. Its slot needs `release`.
    NodeNeverReturns,
    /// Someone else's restart came first, unseen, so the new boot is on record as the old.
    BootedBefore,
    /// Nothing wakes a record just to say that a freeze has come on top of what it waits for.
    FreezeNotShown,
    /// The words of a report stay until the command that has replaced its own is answered.
    ReportAwaited,
    /// A pinned VM keeps its slot while its host is cordoned. Which VMs of its guest are left behind
    /// it depends on the order in which the drain marks them, which no plan can know.
    OrderOfMarks,
}

#[derive(Default)]
pub struct Excuses(RefCell<HashSet<Excuse>>);

impl Excuses {
    /// Returns `applies`, and counts the excuse if it does.
    pub fn allow(&self, excuse: Excuse, applies: bool) -> bool {
        if applies {
            self.0.borrow_mut().insert(excuse);
        }
        applies
    }

    pub fn used(&self) -> HashSet<Excuse> {
        self.0.borrow().clone()
    }
}
