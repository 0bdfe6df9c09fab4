//! The core's commands, as agents get them.

use decant_core::{
    VmId,
    command::{Action, HostCommand, HostIntent, NodeCommand, NodeIntent, VmCommand, VmIntent},
};
use decant_proto::{timestamp, v1 as pb};

use super::outbound::{text, vm_name};

/// `None` for what no agent carries out.
pub fn action(action: Action, vm: Option<&VmId>, key: &str) -> Option<pb::command::Action> {
    match action {
        Action::Vm(command) => Some(pb::command::Action::Vm(vm_command(vm?, command))),
        Action::Node(command) => Some(pb::command::Action::Node(node_command(key, command))),
        Action::Host(command) => Some(pb::command::Action::Host(host_command(key, command))),
        Action::Machine(_) => None,
    }
}

fn vm_command(id: &VmId, command: VmCommand) -> pb::VmCommand {
    let (intent, mark, forced) = match command.intent {
        VmIntent::Migrate => (pb::VmIntent::Migrate, None, false),
        VmIntent::Withdraw => (pb::VmIntent::Withdraw, None, false),
        VmIntent::Confirm => (pb::VmIntent::Confirm, None, false),
        VmIntent::Restart { forced } => (pb::VmIntent::Restart, None, forced),
        VmIntent::ClearMark { mark } => (pb::VmIntent::ClearMark, Some(mark), false),
    };
    pb::VmCommand {
        vm: Some(vm_name(id)),
        intent: intent.into(),
        vmi_uid: command.vmi.to_string(),
        host: command.host.to_string(),
        migration: command.migration.unwrap_or_default(),
        mark: text(mark.as_ref()),
        forced,
        needs_room: command.needs_room,
    }
}

fn node_command(node: &str, command: NodeCommand) -> pb::NodeCommand {
    let (intent, cordon, window) = match command.intent {
        NodeIntent::Announce => (pb::NodeIntent::Announce, None, None),
        NodeIntent::Release => (pb::NodeIntent::Release, None, None),
        NodeIntent::Adopt(cordon) => (pb::NodeIntent::Adopt, Some(cordon), None),
        NodeIntent::Cordon(cordon) => (pb::NodeIntent::Cordon, Some(cordon), None),
        NodeIntent::Drain(cordon, window) => (pb::NodeIntent::Drain, Some(cordon), Some(window)),
    };
    pb::NodeCommand {
        node: node.to_owned(),
        intent: intent.into(),
        cordon: cordon.map(|cordon| pb::Cordon {
            evacuation: cordon.evacuation.to_string(),
            vmi_uid: cordon.vmi.to_string(),
            boot_id: cordon.boot_id,
        }),
        notice: command.notice.unwrap_or_default(),
        window: window.map(|window| pb::DrainWindow {
            start_time: Some(timestamp(window.start)),
            deadline: Some(timestamp(window.deadline)),
            force: window.force,
        }),
        // Added by `leader::drains`.
        drain_rules: Vec::new(),
        recorded: None,
    }
}

fn host_command(host: &str, command: HostCommand) -> pb::HostCommand {
    let (intent, steer, boot_id) = match command.intent {
        HostIntent::Await { steer } => (pb::HostIntent::Await, steer, None),
        HostIntent::Drain => (pb::HostIntent::Drain, false, None),
        HostIntent::Signal { boot_id } => (pb::HostIntent::Signal, false, Some(boot_id)),
        HostIntent::Cordon => (pb::HostIntent::Cordon, false, None),
        HostIntent::Release => (pb::HostIntent::Release, false, None),
    };
    let beside = command.survey.iter().flat_map(|it| &it.beside);
    pb::HostCommand {
        host: host.to_owned(),
        intent: intent.into(),
        maintenance: command.maintenance.to_string(),
        steer,
        boot_id: boot_id.unwrap_or_default(),
        survey: command.survey.is_some(),
        beside: beside.map(ToString::to_string).collect(),
    }
}
