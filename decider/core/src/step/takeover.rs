//! Going on from where CAPK had come with an eviction, as its annotations tell it.

use jiff::Timestamp;

use super::{Next, Step, scene::Sight};
use crate::{
    record::{FallbackCause, InheritedCordon},
    view::{MigrationState, Vm, Vmi},
};

impl Step<'_> {
    /// `None` if CAPK has left nothing that decides the first phase.
    pub(super) fn take_over(&mut self, vm: &Vm, vmi: &Vmi) -> Option<Next> {
        let eviction = self
            .machine()?
            .eviction
            .as_ref()
            .filter(|_| !self.record.status.taken_over)?;
        let valid = |text: &Option<String>| {
            text.as_ref()?
                .parse::<Timestamp>()
                .ok()
                .filter(|time| *time > self.clock.now)
        };
        let (deadline, submission) = (valid(&eviction.deadline), valid(&eviction.submitted));
        self.record.status.taken_over = true;
        self.record.status.inherited_cordon =
            eviction.cordoned.then_some(InheritedCordon::Adopting);
        self.note_adoption();

        let Some(marker) = eviction.submitted.as_deref() else {
            // A CAPK that never migrates has begun to drain. A VMI that can migrate still does so
            // first (invariant 1), and the drain's deadline says nothing about that.
            self.record.status.inherited_deadline =
                deadline.filter(|_| vmi.not_migratable.is_some());
            return None;
        };
        let started = vm
            .migrations
            .iter()
            .find(|migration| migration.state == MigrationState::Started);
        let submitted_in_time =
            submission.is_some() || (deadline.is_some() && marker.parse::<Timestamp>().is_ok());
        Some(
            if let Some(migration) = started.filter(|_| submitted_in_time) {
                self.follow(migration, vmi);
                self.set_deadline(deadline.or(self.record.status.deadline()));
                Next::Moved
            } else if submission.is_some() {
                self.submit(vm);
                self.set_deadline(submission);
                Next::Moved
            } else if vmi.post_copy {
                // Whatever CAPK had come to, such a migration is never given up on.
                return None;
            } else if marker == "draining" {
                self.record.status.inherited_deadline = deadline;
                self.fall_back(
                    FallbackCause::TakenOver,
                    "CAPK had begun to drain the node".to_owned(),
                )
            } else {
                self.fall_back(
                    FallbackCause::TakenOver,
                    "the migration that CAPK submitted has no time left".to_owned(),
                )
            },
        )
    }

    /// Notes when CAPK's cordon has become ours, or has turned out not to be there.
    pub(super) fn note_adoption(&mut self) {
        if self.record.status.inherited_cordon != Some(InheritedCordon::Adopting) {
            return;
        }
        if let (None, Some(vm), Some(vmi)) = (&self.record.status.node, self.vm, self.own_vmi()) {
            self.find_node(vm, vmi);
        }
        // With the VM gone there is no node left to wait for.
        if self.vm.is_some() && !matches!(self.sight(), Sight::Full(_)) {
            return;
        }
        self.record.status.inherited_cordon = match self.node() {
            Some((_, node)) if node.cordon.is_some() => Some(InheritedCordon::Adopted),
            Some((_, node)) if node.cordoned => Some(InheritedCordon::Adopting),
            _ => None,
        };
    }
}
