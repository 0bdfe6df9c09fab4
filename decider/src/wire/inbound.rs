//! From agents. Every text and list is cleaned and bounded here, since a tenant may have written it.

use std::sync::Arc;

use decant_core::{
    InfraName, VmId,
    record::{Blocker, DrainProgress, LostPod},
    view::*,
};
use decant_proto::v1 as pb;
use decant_runtime::text::clean;

/// The longest name that Kubernetes allows.
const NAME_BYTES: usize = 253;
const MESSAGE_BYTES: usize = 400;
/// For blockers, lost pods, disk problems and limitations, which are there to be read.
const LIST_ITEMS: usize = 10;
const ADDRESSES: usize = 32;

pub fn name(text: &str) -> String {
    clean(text, NAME_BYTES)
}

pub fn message(text: &str) -> String {
    clean(text, MESSAGE_BYTES)
}

fn optional_name<T: From<String>>(text: &str) -> Option<T> {
    (!text.is_empty()).then(|| name(text).into())
}

fn optional_message(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| message(text))
}

fn addresses(all: &[String]) -> Vec<String> {
    all.iter()
        .take(ADDRESSES)
        .map(|address| clean(address, 64))
        .collect()
}

pub fn vm_id(infra: &InfraName, namespace: &str, vm: &str) -> VmId {
    VmId {
        infra: infra.clone(),
        namespace: name(namespace).into(),
        name: name(vm).into(),
    }
}

pub fn cluster(cluster: pb::InfraCluster) -> pb::InfraCluster {
    let limitations = cluster
        .limitations
        .iter()
        .take(LIST_ITEMS)
        .map(|text| message(text))
        .collect();
    pb::InfraCluster {
        kubevirt_version: name(&cluster.kubevirt_version),
        limitations,
        ..cluster
    }
}

pub fn infra_update(infra: &InfraName, update: pb::InfraUpdate) -> InfraUpdate {
    let id = |vm: &pb::VmName| vm_id(infra, &vm.namespace, &vm.name);
    let removed_hosts = update
        .removed_hosts
        .iter()
        .map(|host| (name(host).into(), None));
    let removed_vms = update.removed_vms.iter().map(|vm| (id(vm), None));
    InfraUpdate {
        limits: update.cluster.map(|cluster| MigrationLimits {
            per_cluster: cluster.migrations_per_cluster as usize,
            per_host: cluster.migrations_per_host as usize,
        }),
        hosts: removed_hosts
            .chain(
                update
                    .hosts
                    .iter()
                    .map(|host| (name(&host.name).into(), Some(self::host(host)))),
            )
            .collect(),
        vms: removed_vms
            .chain(
                update
                    .vms
                    .iter()
                    .filter_map(|it| Some((id(it.name.as_ref()?), Some(vm(it))))),
            )
            .collect(),
    }
}

fn host(host: &pb::Host) -> Host {
    Host {
        cordoned: host.cordoned,
        by_taint: !host.drain_taint.is_empty(),
        down: host.down,
        boot_id: name(&host.boot_id),
        memory_bytes: host.memory_bytes,
        labels: Arc::new(host.labels.clone().into_iter().collect()),
        mark: host.mark.as_ref().map(|mark| HostMark {
            maintenance: name(&mark.maintenance).into(),
            cordoned: mark.cordoned,
            signalled: mark.signalled,
        }),
    }
}

pub fn survey(infra: &InfraName, survey: &pb::HostSurvey) -> Survey {
    let preflights = survey.vms.iter().filter_map(|it| {
        let vm = it.name.as_ref()?;
        Some((
            vm_id(infra, &vm.namespace, &vm.name),
            preflight(it.way_back.as_ref()?),
        ))
    });
    Survey {
        preflights: preflights.collect(),
        moves_twice: survey.moves_twice,
    }
}

fn vm(vm: &pb::Vm) -> Vm {
    Vm {
        guest: name(&vm.guest).parse().ok(),
        names_guest: vm.names_guest,
        eviction_strategy: vm.eviction_strategy.parse().unwrap_or_default(),
        trouble: optional_message(&vm.trouble).map(Into::into),
        control_plane: vm.control_plane,
        node_name: optional_name(&vm.node_name),
        hostname: name(&vm.hostname),
        firmware_uuid: name(&vm.firmware_uuid),
        deleted: vm.deleted,
        capk_machine: optional_name(&vm.capk_machine),
        owner: match vm.owner() {
            pb::Owner::Active => Owner::Active,
            pb::Owner::Stopping => Owner::Stopping,
            pb::Owner::None | pb::Owner::Unspecified => Owner::None,
        },
        vmi: vm.vmi.as_ref().map(|vmi| Vmi {
            uid: name(&vmi.uid).into(),
            host: optional_name(&vmi.host),
            mark: optional_name(&vmi.mark),
            descheduled: vmi.descheduled,
            ready: vmi.ready,
            terminating: vmi.terminating,
            finished: vmi.finished,
            not_migratable: optional_message(&vmi.not_migratable),
            migrating: vmi.migrating,
            post_copy: vmi.post_copy,
            memory_bytes: vmi.memory_bytes,
            migration_timeout_seconds: vmi.migration_timeout_seconds,
            hotplug_blocks_migration: vmi.hotplug_blocks_migration,
            unschedulable: optional_message(&vmi.unschedulable),
            addresses: addresses(&vmi.addresses),
        }),
        migrations: vm.migrations.iter().map(migration).collect(),
        preflight: vm.way_back.as_ref().map(|way| Box::new(preflight(way))),
    }
}

fn migration(migration: &pb::Migration) -> Migration {
    Migration {
        name: name(&migration.name),
        state: match migration.state() {
            pb::MigrationState::Pending | pb::MigrationState::Unspecified => {
                MigrationState::Pending
            }
            pb::MigrationState::Started => MigrationState::Started,
            pb::MigrationState::Succeeded => MigrationState::Succeeded,
            pb::MigrationState::Failed => MigrationState::Failed,
        },
        withdrawn: migration.withdrawn,
        message: message(&migration.message),
        ended: migration.end_time.and_then(decant_proto::time),
        held_up: optional_message(&migration.held_up),
        has_target: migration.has_target,
        unschedulable: optional_message(&migration.unschedulable),
    }
}

pub fn preflight(way: &pb::WayBack) -> Preflight {
    let problems = way.disk_problems.iter().map(|problem| DiskProblem {
        message: message(&problem.message),
        on_restart: problem.on_restart,
        plan_only: problem.plan_only,
    });
    Preflight {
        pinned: optional_message(&way.pinned),
        no_other_host: optional_message(&way.no_other_host),
        needs_new_machine: optional_message(&way.needs_new_machine),
        disk_problems: problems.collect(),
        room: match way
            .room
            .as_ref()
            .map(|room| (room.state(), message(&room.message)))
        {
            Some((pb::RoomState::Fits, _)) => Room::Fits,
            Some((pb::RoomState::None, lack)) => Room::None(lack),
            Some((pb::RoomState::Unspecified, why)) => Room::Unchecked(why),
            None => Room::default(),
        },
        cannot_start: optional_message(&way.cannot_start),
        wipes_disk: optional_message(&way.wipes_disk),
        address: match way.address() {
            pb::AddressOnRestart::Unspecified => AddressOnRestart::Uncertain,
            pb::AddressOnRestart::Kept => AddressOnRestart::Kept,
            pb::AddressOnRestart::Changes => AddressOnRestart::Changes,
        },
    }
}

pub fn guest_update(update: &pb::GuestUpdate) -> GuestUpdate {
    let removed = update
        .removed_nodes
        .iter()
        .map(|node| (name(node).into(), None));
    removed
        .chain(
            update
                .nodes
                .iter()
                .map(|it| (name(&it.name).into(), Some(node(it)))),
        )
        .collect()
}

fn node(node: &pb::Node) -> Node {
    Node {
        provider_id: message(&node.provider_id),
        instance_id: name(&node.instance_id),
        system_uuid: name(&node.system_uuid),
        hostname: name(&node.hostname),
        ready: node.ready,
        boot_id: name(&node.boot_id),
        addresses: addresses(&node.addresses),
        control_plane: node.control_plane,
        etcd: node.etcd,
        cordoned: node.cordoned,
        cordon: node.cordon.as_ref().map(|cordon| Cordon {
            evacuation: name(&cordon.evacuation).into(),
            vmi: name(&cordon.vmi_uid).into(),
            boot_id: name(&cordon.boot_id),
        }),
        held: node.held,
        restart_allowed: node.restart_allowed,
        trouble: optional_message(&node.trouble).map(Into::into),
        announced: node.announced,
    }
}

pub fn report(report: &pb::Report) -> Report {
    Report {
        outcome: match report.outcome() {
            pb::Outcome::Working | pb::Outcome::Unspecified => Outcome::Working,
            pb::Outcome::Done => Outcome::Done,
            pb::Outcome::Retrying => Outcome::Retrying,
            pb::Outcome::Refused => Outcome::Refused,
        },
        message: message(&report.message),
        drain: report.drain.as_ref().map(progress),
    }
}

pub fn progress(drain: &pb::DrainProgress) -> DrainProgress {
    // The API server would refuse a record with a number or a year that its schema cannot hold,
    // and a record that cannot be stored cannot move on.
    let count = |count: u32| count.min(1_000_000);
    let since = |stamp| decant_proto::time(stamp).filter(|time| time.as_second() >= 0);
    let blocker = |blocker: &pb::Blocker| Blocker {
        pod: message(&blocker.pod),
        pdb: name(&blocker.pdb),
        cause: clean(&blocker.cause, 64),
        message: message(&blocker.message),
        since: blocker.since.and_then(since),
    };
    let blockers = |all: &[pb::Blocker]| all.iter().take(LIST_ITEMS).map(blocker).collect();
    let lost = drain.lost.iter().take(LIST_ITEMS).map(|lost| LostPod {
        pod: message(&lost.pod),
        cause: clean(&lost.cause, 64),
    });
    DrainProgress {
        pods_done: count(drain.pods_done),
        pods_left: count(drain.pods_left),
        volumes_left: count(drain.volumes_left),
        blockers: blockers(&drain.blockers),
        pods_forced: count(drain.pods_forced),
        forced: blockers(&drain.forced),
        pods_lost: count(drain.pods_lost),
        lost: lost.collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_drain_report_is_cut_to_what_a_record_can_hold_and_a_terminal_can_show() {
        let text = "\u{1b}[2J\n".repeat(10_000);
        let since = Some(prost_types::Timestamp {
            seconds: -200_000_000_000,
            nanos: 0,
        });
        let blocker = pb::Blocker {
            pod: text.clone(),
            pdb: text.clone(),
            cause: text.clone(),
            message: text,
            since,
        };
        let drain = progress(&pb::DrainProgress {
            pods_left: u32::MAX,
            blockers: vec![blocker; 50],
            ..Default::default()
        });

        assert!(serde_json::to_string(&drain).unwrap().len() < 16_000);
        assert!(i32::try_from(drain.pods_left).is_ok());
        let Blocker {
            pod,
            pdb,
            cause,
            message,
            since,
        } = &drain.blockers[0];
        assert_eq!(*since, None);
        assert!(
            ![pod, pdb, cause, message]
                .iter()
                .any(|text| text.contains(char::is_control))
        );
    }
}
