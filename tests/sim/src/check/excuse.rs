//! Every case in which a check lets pass what its rule would otherwise forbid.
//!
//! A check names its excuse after its rule, as in `holds || excuses.allow(Excuse::Forced, forced)`,
//! so a batch of runs can count how often each was needed.

use std::{cell::RefCell, collections::HashSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Excuse {
    /// An operator has forced the evacuation or released its slot, and answers for what follows.
    Ordered,
    /// An operator has declared an emergency, which overrides the tenant's times and shortens windows.
    Emergency,
    /// A change of policy reaches a leader late.
    PolicyChanged,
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
    /// KubeVirt's slots have been held for the `stall` time by migrations that do not end.
    LineStalled,
    /// Some view of the guest had a gap. What only that view shows cannot be counted, and a tenant
    /// cannot hold a host by dropping its agent, so its VMs go one at a time (invariant 8).
    GuestUnseen,
    /// The VM's spec or the policy says that it waits for its own host.
    StopsInPlace,
    /// The infra actuator may not read hosts or pods, and says that room is unchecked.
    RoomUnchecked,
    /// CAPK had begun the eviction, and its decisions and deadlines stand.
    TakenOver,
    /// Decant was disturbed, or down twice. That may take part of a window, or the whole of a second.
    ShortOutage,
    /// A link stalled with a drain's command on it, which lands with its withdrawal right behind it.
    CordonInFlight,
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
    /// The words of a report stay until the command that has replaced its own is answered.
    ReportAwaited,
    /// Who gets the last room, and who is left behind a VM that keeps its slot for good, depends on
    /// the order in which the drain marks the VMs. No plan can know that.
    OrderOfMarks,
    /// A plan does not count on the one migration that a detached volume makes possible.
    SparedByDrain,
    /// The VM became able to migrate only after its delete was stored, which is reopened only if a gate holds it.
    DeleteDecided,
    /// The VM became able to migrate only after its Machine was detached, and its successor serves.
    SuccessorServes,
    /// A migration was still being aborted when the drain ended. The last try does not wait for it.
    AbortOutlastsDrain,
    /// A pool does not say whose place a new Machine takes, so any that was made since the delete counts.
    SuccessorsAlike,
    /// A plan expects no node of the successor of a VM whose own node cannot be found.
    SuccessorUnknown,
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
