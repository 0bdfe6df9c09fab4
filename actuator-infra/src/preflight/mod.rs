//! Would a VM come back if its VMI were deleted? Pure functions of what has been read.
//!
//! What cannot be read for want of rights is never a problem.

mod disks;
mod selector;

use std::{collections::BTreeMap, sync::Arc};

use decant_proto::v1::{AddressOnRestart, Room, WayBack};
use decant_runtime::k8s::Key;

pub use self::{
    disks::{Lookup, Reads, Storage, disk_problems, volume_hosts},
    selector::{HostSelector, Placement},
};
use crate::objects::{Addressing, Host, Pod, Vm, Vmi};

/// Set by KubeVirt on the hosts that can run VMs, and required by every VMI's pod.
const RUNS_VMS: &str = "kubevirt.io/schedulable";

pub type Hosts = BTreeMap<String, Arc<Host>>;

/// A VM that is to leave a host.
pub struct Subject<'a> {
    pub key: &'a Key,
    pub vm: &'a Vm,
    pub vmi: Option<&'a Vmi>,
    pub pods: &'a [Arc<Pod>],
    pub host: &'a str,
    /// The view works this out, since it depends on other VMs.
    pub room: Option<Room>,
}

/// `hosts` is `None` without the right to read them.
pub fn check(subject: &Subject, hosts: Option<&Hosts>, storage: &impl Storage) -> WayBack {
    let Subject { key, vm, host, .. } = *subject;
    let placement = [
        ("its node selector", &vm.placement.selector),
        ("its node affinity", &vm.placement.affinity),
    ];
    let rules: Vec<_> = (placement.into_iter())
        .filter_map(|(what, selector)| Some((what.to_owned(), selector.as_ref()?)))
        .chain(disks::local_volumes(key, vm, storage))
        .collect();
    let pinned = pinned(&rules, host, hosts).or_else(|| {
        // KubeVirt does not tell the scheduler of a hostDisk.
        let disk = vm.host_disk.as_ref()?;
        Some(format!("its hostDisk {disk} is a file on {host}, and no node selector keeps it from starting elsewhere"))
    });
    let no_other_host = hosts.and_then(|hosts| no_other_host(&rules, &vm.placement, host, hosts));
    WayBack {
        no_other_host: pinned.clone().or(no_other_host).unwrap_or_default(),
        pinned: pinned.unwrap_or_default(),
        needs_new_machine: needs_new_machine(vm, subject.vmi).unwrap_or_default(),
        disk_problems: disk_problems(key, vm, storage),
        room: subject.room.clone(),
        cannot_start: cannot_start(key, vm, subject.vmi, storage).unwrap_or_default(),
        wipes_disk: wipes_disk(vm).unwrap_or_default(),
        address: address(subject).into(),
    }
}

/// Why KubeVirt would not make the VM's next VMI, or not let it boot.
pub fn cannot_start(
    key: &Key,
    vm: &Vm,
    vmi: Option<&Vmi>,
    storage: &impl Storage,
) -> Option<String> {
    if vmi.is_some_and(|vmi| vmi.changing_volumes) {
        return Some(Vm::CHANGING_VOLUMES.into());
    }
    vm.cannot_start.clone().or_else(|| {
        vm.disks
            .iter()
            .filter(|disk| disk.template.is_some())
            .find_map(|disk| {
                let phase = storage
                    .data_volume(&disk.key(key))
                    .found()?
                    .unready
                    .as_ref()?;
                Some(format!(
                    "KubeVirt would wait for its DataVolume {}, whose phase is {phase:?}",
                    disk.claim
                ))
            })
    })
}

fn wipes_disk(vm: &Vm) -> Option<String> {
    let disk = vm.ephemeral_root.as_ref()?;
    Some(format!(
        "its root disk {disk} is ephemeral, so a restart wipes it"
    ))
}

/// A new pod gets a new address, unless the CNI keeps it. Only the pod shows whether it does.
fn address(subject: &Subject) -> AddressOnRestart {
    let pod = subject.vmi.and_then(|vmi| vmi.pod(subject.pods));
    match (
        subject.vm.addressing,
        pod.and_then(|pod| pod.launcher.as_ref()),
    ) {
        (Addressing::Fixed, _) => AddressOnRestart::Kept,
        (Addressing::Pod, Some(launcher)) if launcher.keeps_address => AddressOnRestart::Kept,
        (Addressing::Pod, Some(_)) => AddressOnRestart::Changes,
        (Addressing::Pod, None) | (Addressing::Other, _) => AddressOnRestart::Unspecified,
    }
}

/// A constraint on the host, and what people call it.
type Rule<'a> = (String, &'a HostSelector);

fn allow(rules: &[Rule], name: &str, host: &Host) -> bool {
    rules
        .iter()
        .all(|(_, selector)| selector.allows(name, host))
}

fn pinned(rules: &[Rule], own: &str, hosts: Option<&Hosts>) -> Option<String> {
    let only_own = |rules: &[Rule]| match hosts {
        Some(hosts) => {
            let allowed = hosts.iter().filter(|(name, host)| allow(rules, name, host));
            allowed.map(|(name, _)| name.as_str()).eq([own])
        }
        None => rules.iter().any(|(_, selector)| selector.names_only(own)),
    };
    if rules.is_empty() || !only_own(rules) {
        return None;
    }
    let culprits = rules.chunks(1).find(|rule| only_own(rule)).unwrap_or(rules);
    let names: Vec<_> = culprits.iter().map(|(what, _)| what.as_str()).collect();
    Some(format!("only {own} is allowed by {}", names.join(" and ")))
}

fn no_other_host(
    rules: &[Rule],
    placement: &Placement,
    own: &str,
    hosts: &Hosts,
) -> Option<String> {
    let labelled = hosts
        .get(own)
        .is_some_and(|host| host.labels.contains_key(RUNS_VMS));
    let (mut excluded, mut cordoned, mut unfit, mut tainted) = (0, 0, 0, 0);
    for (name, host) in hosts.iter().filter(|(name, _)| *name != own) {
        if !allow(rules, name, host) {
            excluded += 1;
        } else if host.is_drained() {
            cordoned += 1;
        } else if host
            .labels
            .get(RUNS_VMS)
            .map_or(labelled, |value| value != "true")
        {
            unfit += 1;
        } else if !host.taints.iter().all(|taint| placement.tolerates(taint)) {
            tainted += 1;
        } else {
            return None;
        }
    }
    let counts = [
        (excluded, "ruled out by its selector, affinity or volumes"),
        (cordoned, "cordoned"),
        (unfit, "not schedulable for KubeVirt"),
        (tainted, "with a taint that it does not tolerate"),
    ];
    let causes: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(n, why)| format!("{n} {why}"))
        .collect();
    Some(if causes.is_empty() {
        "there is no other host".to_owned()
    } else {
        format!("no other host can take it now: {}", causes.join(", "))
    })
}

fn needs_new_machine(vm: &Vm, vmi: Option<&Vmi>) -> Option<String> {
    if let Some(wiped) = wipes_disk(vm) {
        Some(wiped)
    } else if vm.runs_once() && !vm.identity.capk_machine.is_empty() {
        // KubeVirt would start it again, but CAPK fails the Machine when it sees the VMI end.
        Some("its run strategy is Once, which asks CAPK for a new Machine".to_owned())
    } else if vm.terminal || vmi.is_some_and(|vmi| vmi.terminal) {
        Some("it has CAPK's label vm-is-terminal".to_owned())
    } else {
        // A VMI that is being deleted finishes too, which says nothing about the VM.
        vmi.filter(|vmi| vmi.state.finished && !vmi.state.terminating && !vm.reruns(vmi))
            .map(|_| {
                "its VMI has finished, and its run strategy will not start it again".to_owned()
            })
    }
}

#[cfg(test)]
mod tests;
