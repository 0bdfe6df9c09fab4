//! One line for each thing that goes into the core or comes out.

use decant_core::{
    Input, Written,
    command::{Action, Dispatch, NodeIntent, Target},
    record::Record,
    view::{GuestUpdate, InfraUpdate, Room},
};

use crate::agenda::ms;

pub fn record(Record { id, spec, status }: &Record) -> String {
    let deadline = status.deadline().map(|time| ms(time) as f64 / 1000.0);
    format!(
        "{id} ({} on {}) r{}: {}/{}{}{}: {}",
        spec.vmi.uid,
        spec.host,
        status.revision,
        status.phase,
        status.reason,
        deadline.map_or(String::new(), |time| format!(" until {time}")),
        if status.alert { " ALERT" } else { "" },
        status.message
    )
}

fn target(target: &Target) -> String {
    match target {
        Target::Vm(vm) => format!("VM {vm}"),
        Target::Node(guest, node) => format!("node {node} of {guest}"),
        Target::Host(host) => format!("host {host}"),
        Target::Machine(machine) => format!("Machine {}", machine.name),
    }
}

pub fn dispatch(dispatch: &Dispatch) -> String {
    let what = match dispatch.command.as_ref().map(|command| &command.action) {
        None => "nothing".to_owned(),
        Some(Action::Vm(command)) => format!("{:?}", command.intent),
        Some(Action::Host(command)) => format!(
            "{:?}{}",
            command.intent,
            flags([(command.survey.is_some(), "and a survey")])
        ),
        Some(Action::Machine(command)) => format!("{command:?}"),
        Some(Action::Node(command)) => match command.intent {
            NodeIntent::Announce if command.notice.is_none() => "Retract",
            NodeIntent::Announce => "Announce",
            NodeIntent::Release => "Release",
            NodeIntent::Adopt(_) => "Adopt",
            NodeIntent::Cordon(_) => "Cordon",
            NodeIntent::Drain(..) => "Drain",
        }
        .to_owned(),
    };
    format!(
        "#{} {}: {what}",
        dispatch.generation,
        target(&dispatch.target)
    )
}

/// `None` for what the trace shows already.
pub fn input(input: &Input) -> Option<String> {
    Some(match input {
        Input::Policies(_) | Input::Maintenances(_) | Input::Written(_, Written::Stored) => {
            return None;
        }
        Input::MaintenanceNotWritten(name, _) => format!("the write of {name} failed"),
        Input::Survey(host, _, survey) => format!(
            "a survey of {host}{}",
            flags([(survey.moves_twice, "moves-twice")])
        ),
        Input::Record(it) => format!("{} is at r{}", it.id, it.status.revision),
        Input::RecordLost(id) => format!("{id} is lost"),
        Input::Written(id, Written::Failed) => format!("the write of {id} failed"),
        Input::Written(id, _) => format!("the write of {id} met another"),
        Input::InfraSnapshot(infra, update) => format!("all of {infra}: {}", vms(update)),
        Input::InfraUpdate(_, update) => vms(update),
        Input::GuestSnapshot(guest, update) => format!("all of {guest}: {}", nodes(update)),
        Input::GuestUpdate(_, update) => nodes(update),
        Input::InfraLost(infra) => format!("{infra} is lost"),
        Input::GuestLost(guest) => format!("{guest} is lost"),
        Input::Report(of, generation, report) => {
            format!("#{generation} {}: {:?}", target(of), report.outcome)
        }
        Input::Machine(id, None) => format!("Machine {} is gone", id.name),
        Input::Machine(id, Some(it)) => format!(
            "Machine {} {:?} {:?} {:?}{}",
            id.name,
            it.fence,
            it.remediation,
            it.eviction,
            flags([
                (it.deleting, "deleting"),
                (it.paused, "paused"),
                (it.detachment.is_some(), "detached"),
                (it.surplus, "surplus"),
                (it.etcd_healthy == Some(false), "etcd-dead")
            ])
        ),
        Input::Control(infra, control) => format!("{infra} paused: {}", control.pause.is_some()),
        Input::IdleSince(at) => format!("nobody has led since {}", ms(*at) / 1000),
        Input::Pool(guest, pool, replicas) => format!("{pool} of {guest} asks for {replicas:?}"),
        Input::MachinesSynced(synced) => format!("Machines synced: {synced}"),
    })
}

fn flags<const N: usize>(flags: [(bool, &str); N]) -> String {
    let set = flags.iter().filter(|(is, _)| *is);
    set.flat_map(|(_, word)| [" ", word]).collect()
}

fn vms(update: &InfraUpdate) -> String {
    let hosts = update.hosts.iter();
    let hosts = hosts.map(|(name, host)| {
        let host = host.clone().unwrap_or_default();
        let signalled = host.mark.iter().any(|it| it.signalled);
        format!(
            "{name}{}",
            flags([
                (host.cordoned, "cordoned"),
                (host.down, "down"),
                (host.mark.is_some(), "ours"),
                (signalled, "signalled")
            ])
        )
    });
    let vms = update.vms.iter().map(|(id, vm)| {
        let Some(vm) = vm else {
            return format!("{id} is gone");
        };
        let mut line = format!("{id} {:?}", vm.owner);
        line += &flags([
            (vm.guest.is_none(), "unlabelled"),
            (vm.control_plane, "member"),
        ]);
        if let Some(vmi) = &vm.vmi {
            line += &format!(
                " {} on {}",
                vmi.uid,
                vmi.host.clone().unwrap_or("none".into())
            );
            line += &flags([
                (vmi.mark.is_some(), "marked"),
                (vmi.mark.is_some() && vmi.mark != vmi.host, "wrongly"),
                (vmi.not_migratable.is_some(), "unmigratable"),
                (vmi.terminating, "terminating"),
                (vmi.migrating, "migrating"),
                (vmi.post_copy, "post-copy"),
            ]);
        }
        if let Some(preflight) = &vm.preflight {
            line += &flags([
                (matches!(preflight.room, Room::None(_)), "no-room"),
                (preflight.pinned.is_some(), "pinned"),
            ]);
        }
        for it in &vm.migrations {
            line += &format!(
                " {}={:?}{}",
                it.name,
                it.state,
                flags([
                    (it.withdrawn, "withdrawn"),
                    (it.has_target, "has-target"),
                    (it.held_up.is_some(), "held-up"),
                    (it.unschedulable.is_some(), "unschedulable")
                ])
            );
        }
        line
    });
    hosts.chain(vms).collect::<Vec<_>>().join("; ")
}

fn nodes(update: &GuestUpdate) -> String {
    let nodes = update.iter().map(|(name, node)| match node {
        None => format!("node {name} is gone"),
        Some(node) => {
            let flags = flags([
                (!node.ready, "NotReady"),
                (node.cordoned, "cordoned"),
                (node.cordon.is_some(), "ours"),
                (node.held, "held"),
                (node.announced, "announced"),
            ]);
            format!("node {name} boot {}{flags}", node.boot_id)
        }
    });
    nodes.collect::<Vec<_>>().join("; ")
}
