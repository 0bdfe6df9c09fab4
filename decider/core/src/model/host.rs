//! A host, and what a drain of it would meet.

use std::{collections::BTreeMap, sync::Arc};

use crate::{MaintenanceName, VmId, view::Preflight};

/// virt-handler keeps it true while it can run VMs.
const SCHEDULABLE: &str = "kubevirt.io/schedulable";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub cordoned: bool,
    /// It counts as cordoned only because of a drain taint.
    pub by_taint: bool,
    /// Its Node is not Ready.
    pub down: bool,
    /// Empty from an actuator that knows no maintenances.
    pub boot_id: String,
    pub memory_bytes: u64,
    pub labels: Arc<BTreeMap<String, String>>,
    pub mark: Option<HostMark>,
}

/// What a maintenance of this installation has done to a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostMark {
    pub maintenance: MaintenanceName,
    /// The cordon is ours.
    pub cordoned: bool,
    /// It has the label that lets its work begin.
    pub signalled: bool,
}

impl Host {
    pub fn is_unavailable(&self) -> bool {
        self.cordoned || self.down
    }

    /// Whether virt-handler is at work there. `None` if it has never been.
    pub fn runs_vms(&self) -> Option<bool> {
        self.labels.get(SCHEDULABLE).map(|it| it == "true")
    }
}

/// The infra actuator's look at a host that nobody drains yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// Of every VM on it, Decant's or not.
    pub preflights: BTreeMap<VmId, Preflight>,
    /// Some of them would find room only on hosts that await their own maintenance.
    pub moves_twice: bool,
}
