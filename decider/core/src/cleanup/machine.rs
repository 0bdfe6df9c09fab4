//! What was done to a Machine for an evacuation that no longer needs it.

use decant_guards::fault;

use crate::{
    Core,
    machine::{Machine, MachineCommand, Remediation},
};

pub(crate) fn remediation(machine: &Machine) -> Option<MachineCommand> {
    let ours = matches!(
        machine.remediation,
        Remediation::SkippedByUs | Remediation::Incomplete
    );
    (ours && !fault!("remediation-stays-off")).then_some(MachineCommand::AllowRemediation)
}

/// The pool then has one too many. The one to go is the newest that was made since the detachment,
/// unless another evacuation relies on it.
pub(crate) fn reattach(core: &Core, machine: &Machine) -> Option<MachineCommand> {
    let newer_than = machine.detachment.filter(|_| !machine.deleting)?.newer_than;
    let guest = core.fleet.guests.get(&machine.guest)?;
    let newest_first = machine
        .pool
        .iter()
        .flat_map(|pool| guest.pools.get(pool).rev());
    let mut newer = newest_first
        .take_while(|(created, _)| *created > newer_than)
        .map(|(_, id)| id);
    let is_relied_on = |id| {
        let mut claims = core
            .cache
            .by_successor
            .get(id)
            .filter_map(|it| core.cache.get(it));
        claims.any(|it| {
            it.latest()
                .record
                .replacement()
                .is_some_and(|it| it.machine_uid != machine.uid)
        })
    };
    let surplus = newer.find(|id| {
        !guest.machines[*id].deleting && !guest.machines[*id].surplus && !is_relied_on(id)
    });
    Some(MachineCommand::Reattach {
        surplus: surplus.map(|id| id.name.clone()),
    })
}
