//! The commands that their agents cannot carry out (invariant 10).
//!
//! No wait depends on some of them, such as the withdrawal of a VMIM or what `cleanup` undoes, so no
//! record's message would ever name their cause.

use crate::{
    Core,
    command::{Action, HostIntent, Issued, NodeIntent, Target, VmIntent},
    machine::MachineCommand,
    record::Record,
};

#[derive(Debug)]
pub struct FailingCall<'a> {
    pub target: &'a Target,
    /// What is being tried, such as `lifting the cordon`.
    pub what: &'static str,
    pub cause: &'a str,
}

impl FailingCall<'_> {
    /// The object that it is for, by its kind and name.
    pub fn subject(&self) -> String {
        match self.target {
            Target::Vm(id) => format!("VM {id}"),
            Target::Node(guest, node) => format!("node {node} of {guest}"),
            Target::Machine(id) => format!("the Machine of {}/{}", id.namespace, id.name),
            Target::Host(id) => format!("host {}/{}", id.infra, id.name),
        }
    }
}

fn failing<'a>(target: &'a Target, issued: &'a Issued) -> Option<FailingCall<'a>> {
    let report = issued.report.as_ref().filter(|it| it.is_failing())?;
    Some(FailingCall {
        target,
        what: what(&issued.command.action),
        cause: &report.message,
    })
}

fn what(action: &Action) -> &'static str {
    match action {
        Action::Vm(command) => match command.intent {
            VmIntent::Migrate => "submitting the migration",
            VmIntent::Withdraw => "withdrawing the migration",
            VmIntent::ClearMark { .. } => "clearing the mark",
            VmIntent::Confirm => "checking the VMI",
            VmIntent::Restart { .. } => "restarting the VM",
        },
        Action::Node(command) => match command.intent {
            NodeIntent::Announce if command.notice.is_some() => "showing the notice",
            NodeIntent::Announce => "removing the notice",
            NodeIntent::Release => "lifting the cordon",
            NodeIntent::Adopt(_) => "taking CAPK's cordon over",
            NodeIntent::Cordon(_) => "keeping the node cordoned",
            NodeIntent::Drain(..) => "draining the node",
        },
        Action::Machine(command) => match command {
            MachineCommand::SkipRemediation => "holding remediation off",
            MachineCommand::AllowRemediation => "allowing remediation again",
            MachineCommand::ClearEviction => "clearing CAPK's annotations",
            MachineCommand::Detach { .. } => "detaching the Machine from its pool",
            MachineCommand::Reattach { .. } => "putting the Machine back in its pool",
            MachineCommand::Delete { .. } => "deleting the Machine",
        },
        Action::Host(command) => match command.intent {
            HostIntent::Await { .. } => "preparing the host for its turn",
            HostIntent::Drain => "draining the host",
            HostIntent::Signal { .. } => "labelling the host as empty",
            HostIntent::Cordon => "keeping the host cordoned",
            HostIntent::Release => "giving the host back",
        },
    }
}

impl Core {
    pub fn failing_calls(&self) -> impl Iterator<Item = FailingCall<'_>> {
        self.outbox
            .all()
            .filter_map(|(target, issued)| failing(target, issued))
    }

    /// Those of one evacuation that its message does not name, in words. A clean-up belongs to no
    /// evacuation, and is shown with its VM's latest.
    pub fn failing_calls_of(&self, record: &Record) -> Vec<String> {
        let Record { id, spec, status } = record;
        let node = status
            .node
            .as_ref()
            .map(|it| Target::Node(spec.guest.clone(), it.name.clone()));
        let targets = [
            Some(Target::Vm(spec.vm())),
            node,
            spec.machine().map(Target::Machine),
        ];
        let is_latest = || {
            self.records_of(&spec.vm())
                .all(|it| it.status.started_at <= status.started_at)
        };
        let calls = targets.iter().flatten().filter_map(|target| {
            let issued = self.outbox.get(target)?;
            let FailingCall { what, cause, .. } = failing(target, issued)?;
            let owner = issued.command.evacuation.as_ref();
            let is_own = owner.map_or_else(is_latest, |owner| owner == id);
            (is_own && !status.message.contains(cause)).then(|| format!("{what}: {cause}"))
        });
        calls.collect()
    }
}
