//! The commands in force, and the changes to them that are still to be sent.
//!
//! A report is kept only while the command that it answers stands, so a late "drained" can never
//! count for a later drain.

use imbl::OrdMap;

use crate::{
    EvacuationId, GuestId, InfraName, NodeName,
    command::{Command, Dispatch, Issued, Target},
    index::put,
    view::Report,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Outbox {
    issued: OrdMap<Target, Issued>,
    generation: u64,
    pub dispatches: Vec<Dispatch>,
}

impl Outbox {
    pub fn get(&self, target: &Target) -> Option<&Issued> {
        self.issued.get(target)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Target, &Issued)> {
        self.issued.iter()
    }

    pub fn set(&mut self, target: Target, command: Option<Command>) {
        if self.get(&target).map(|issued| &issued.command) == command.as_ref() {
            return;
        }
        self.generation += 1;
        let generation = self.generation;
        let issued = command.clone().map(|command| Issued {
            command,
            report: None,
            generation,
        });
        put(&mut self.issued, &target, issued);
        self.dispatches.push(Dispatch {
            target,
            generation,
            command,
        });
    }

    /// If the report answers the command in force, returns the evacuation that this is for, if any.
    pub fn report(
        &mut self,
        target: &Target,
        generation: u64,
        report: Report,
    ) -> Option<Option<EvacuationId>> {
        let issued = self
            .issued
            .get_mut(target)
            .filter(|it| it.generation == generation)?;
        issued.report = Some(report);
        Some(issued.command.evacuation.clone())
    }

    pub fn withdraw_all_in(&mut self, infra: &InfraName) {
        let of_infra = |target: &&Target| match target {
            Target::Vm(id) => id.infra == *infra,
            Target::Host(id) => id.infra == *infra,
            Target::Node(..) | Target::Machine(_) => false,
        };
        for target in self
            .issued
            .keys()
            .filter(of_infra)
            .cloned()
            .collect::<Vec<_>>()
        {
            self.set(target, None);
        }
    }

    pub fn withdraw_nodes_of(&mut self, guest: &GuestId) {
        let from = self
            .issued
            .range(Target::Node(guest.clone(), NodeName::default())..);
        let of_guest = |target: &Target| matches!(target, Target::Node(of, _) if of == guest);
        for target in from
            .map(|(target, _)| target.clone())
            .take_while(of_guest)
            .collect::<Vec<_>>()
        {
            self.set(target, None);
        }
    }
}
