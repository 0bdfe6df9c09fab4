//! Telling tenants of a restart before their host's turn, which counts as their policy's notice.

use jiff::Timestamp;

use super::{Context, HostStatus, Maintenance, Notice, assess::Assessment};
use crate::{
    VmId,
    clock::{after, show},
    policy::Rules,
    record::Reason,
};

/// Keeps the list of the host's VMs that would be restarted, and the clocks of their tenants.
pub(super) fn update(host: &mut HostStatus, assessment: &Assessment, cx: &Context) {
    let (fleet, now) = (&cx.core.fleet, cx.clock.now);
    // A new leader does not know which VMs are pinned until it has its own survey.
    if cx.survey(&host.name).is_none() && host.notice.is_some() {
        return;
    }
    let told = assessment
        .vms
        .iter()
        .filter(|it| it.restarts() && it.outlook.may_tell);
    let mut vms: Vec<_> = told.clone().map(|it| it.vm.to_string()).collect();
    vms.sort();
    if vms.is_empty() {
        host.notice = None;
        return;
    }
    let held_since = host.notice.as_ref().and_then(|it| it.held_since);
    host.notice
        .take_if(|it| vms.iter().any(|vm| !it.vms.contains(vm)));
    let notice = host.notice.get_or_insert(Notice {
        vms: Vec::new(),
        listed_at: now,
        announced_at: None,
        held_since,
    });
    notice.vms = vms;

    // A tenant whose node cannot be seen, or never shows the notice, must not hold the host by that.
    let shown = told.clone().all(|it| {
        let guest = it.guest.as_ref().and_then(|id| fleet.synced_guest(id));
        guest
            .and_then(|guest| guest.node_of(&it.vm))
            .is_some_and(|(_, node)| node.announced)
    });
    let able_since = notice.listed_at.max(fleet.infra_presence(cx.infra).since);
    if notice.announced_at.is_none()
        && (shown
            || cx
                .clock
                .passed(after(able_since, cx.core.settings.agent_grace)))
    {
        notice.announced_at = Some(now);
    }
    let held = Reason::Held.to_string();
    if assessment
        .gates()
        .any(|(_, gate)| gate.reason == held && gate.until.is_some())
    {
        // A hold counts from when the host could otherwise have started.
        notice
            .held_since
            .get_or_insert(cx.spec.not_before.map_or(now, |time| time.max(now)));
    }
}

impl Notice {
    pub(crate) fn lists(&self, vm: &VmId) -> bool {
        self.vms.binary_search(&vm.to_string()).is_ok()
    }

    /// It names neither the host nor the other tenants' delays, which are not this tenant's.
    pub(crate) fn text(&self, maintenance: &Maintenance, rules: &Rules) -> String {
        let spec = &maintenance.spec;
        let from = spec
            .not_before
            .unwrap_or(Timestamp::MIN)
            .max(self.listed_at);
        let (earliest, how) = match spec.within {
            Some(_) => (
                from,
                "This is an emergency, which notice, holds, schedules and freezes do not delay.",
            ),
            None => (
                rules.earliest(from.max(after(self.listed_at, rules.notice))),
                "Annotate this node with decant.dev/ready to allow it sooner.",
            ),
        };
        format!(
            "The machine that hosts this node is due for maintenance ({}), and the node's VM cannot be \
             live-migrated. The node will be drained and restarted, no earlier than {}. {how}",
            spec.reason,
            show(earliest)
        )
    }
}
