//! Does the infra actuator keep the promises of `decant.v1.VmIntent`, on which the decider relies?
//!
//! Where it is to read afresh, it is judged by the truth at that moment, and otherwise by its watch.

use decant_core::{
    command::{VmCommand, VmIntent},
    view,
};

use super::{Verdict, require};
use crate::world::World;

/// A call that the actuator has decided on, or its report that a command is done.
#[derive(Clone, Copy)]
pub enum Deed {
    CreateVmim,
    DeleteVmim,
    DeleteVmi,
    Start,
    Done,
}

/// The commands about one VM that one process has reported done.
#[derive(Default)]
pub struct Promises(Vec<VmCommand>);

impl Promises {
    pub fn check(
        &mut self,
        deed: Deed,
        command: &VmCommand,
        watched: Option<&view::Vmi>,
        world: &World,
        vm: usize,
    ) -> Verdict {
        let (vm, id) = (&world.vms[vm], &world.vms[vm].id);
        let done = self.0.contains(command);
        let mut vmims = vm
            .vmims
            .iter()
            .filter(|it| !it.is_finished() && !it.withdrawn);
        let vmim = vmims.find(|it| Some(&it.name) == command.migration.as_ref());
        let in_place = vm.live().filter(|vmi| {
            let host = vmi.host.map(|host| &world.hosts[host].id.name);
            vmi.uid == command.vmi && host == Some(&command.host) && !vmi.post_copy
        });
        let lacks_room = || {
            let checks = command.needs_room && world.infras[vm.infra].checks_room;
            let marked = vm.live().is_some_and(|vmi| vmi.mark.is_some());
            checks && marked && !vm.is_on_its_way() && !world.places(&[]).fit(world, vm)
        };
        match (deed, &command.intent) {
            (Deed::CreateVmim, _) => {
                let due = watched.is_some_and(|vmi| vmi.uid == command.vmi && vmi.mark.is_some());
                require!(Restraint, due, "{id} is migrated, and need not be");
                require!(Restraint, !done, "a VMIM of {id} is created again");
            }
            (Deed::DeleteVmim, _) => {
                let running = vm.vmi.as_ref().filter(|vmi| vmi.post_copy);
                let running = running.and_then(|vmi| vmi.migration.clone());
                let aborts = vmim.is_some_and(|it| Some(it.id()) == running);
                require!(
                    Delete,
                    !aborts,
                    "the migration of {id} is aborted in post-copy"
                );
            }
            (Deed::DeleteVmi, intent) => {
                let marked = in_place.is_some_and(|vmi| vmi.mark.is_some());
                require!(
                    Delete,
                    marked,
                    "{id} is deleted, though it has left, is in post-copy or has no mark"
                );
                let forced = *intent == VmIntent::Restart { forced: true };
                require!(
                    ComesBack,
                    forced || vm.can_start(),
                    "{id} is deleted, and cannot start"
                );
                require!(ComesBack, !lacks_room(), "{id} is deleted without room");
            }
            (Deed::Start, _) => {
                require!(
                    Undo,
                    vm.is_wanted() && !done,
                    "{id} is started against its owner's will"
                );
            }
            (Deed::Done, VmIntent::Confirm) => {
                require!(
                    Delete,
                    in_place.is_some(),
                    "{id} is confirmed to be where it is not"
                );
                require!(ComesBack, !lacks_room(), "{id} is confirmed without room");
            }
            (Deed::Done, VmIntent::Migrate) => {
                let replaced = watched.is_some_and(|vmi| vmi.uid != command.vmi);
                require!(
                    Restraint,
                    !replaced || vmim.is_none(),
                    "a VMIM is left to move the next VMI of {id}"
                );
            }
            (Deed::Done, _) => {}
        }
        if matches!(deed, Deed::Done) && !done {
            self.0.push(command.clone());
        }
        Ok(())
    }
}
