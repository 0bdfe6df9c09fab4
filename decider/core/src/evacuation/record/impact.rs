//! What an evacuation has cost its guest, as far as the record shows it (invariant 12).

use jiff::Timestamp;

use super::{Phase, Reason, Record};

impl Record {
    /// When its node was cordoned or down. The last stretch has no end while it lasts.
    pub fn out_of_service(&self) -> Vec<(Timestamp, Option<Timestamp>)> {
        let status = &self.status;
        // Without a report of the drain, nothing shows that the node was cordoned.
        let is_out = |phase| match phase {
            Phase::Draining => status.drain.is_some(),
            phase => phase == Phase::Restarting,
        };
        let mut stretches = Vec::new();
        let mut since = None;
        for step in &status.history {
            if is_out(step.phase) {
                since.get_or_insert(step.at);
            } else if let Some(start) = since.take() {
                stretches.push((start, Some(step.at)));
            }
        }
        stretches.extend(since.map(|start| (start, None)));
        // The node serves again while the evacuation waits for it to settle.
        let serving = status.history.iter().rev();
        let serving = serving.skip_while(|step| step.phase.is_final());
        let serving = serving.take_while(|step| {
            step.phase == Phase::Restarting
                && matches!(step.reason, Reason::Settling | Reason::Held)
        });
        if let (Some((_, end)), Some(back)) = (stretches.last_mut(), serving.last()) {
            *end = Some(back.at);
        }
        stretches
    }

    /// Its VMI has been seen to go after Decant's delete.
    pub fn stopped_vm(&self) -> bool {
        let status = &self.status;
        let has_gone = |reason| {
            use Reason::*;
            matches!(
                reason,
                AwaitingVm | AwaitingHost | AwaitingNode | Uncordoning | Settling
            )
        };
        matches!(status.phase, Phase::Restarted | Phase::Replaced)
            || status
                .restart
                .as_ref()
                .is_some_and(|it| it.new_vmi.is_some())
            || status.history.iter().any(|step| has_gone(step.reason))
    }

    /// The pods that were still on the node when its VM was stopped. `None` if nobody had seen them.
    pub fn pods_stopped(&self) -> Option<u32> {
        if self.stopped_vm() {
            self.status.drain.as_ref().map(|drain| drain.pods_left)
        } else {
            Some(0)
        }
    }

    pub fn pods_forced(&self) -> u32 {
        let drain = self.status.drain.as_ref();
        drain.map_or(0, |drain| drain.pods_forced)
    }
}
