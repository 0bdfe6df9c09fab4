//! Would a VM come back if its VMI were deleted? Pure functions of what has been read.
//!
//! What cannot be read for want of rights is never a problem.

mod disks;
mod selector;

use std::collections::BTreeMap;

use decant_proto::v1::WayBack;
use decant_runtime::k8s::Key;

pub use self::{
    disks::{Lookup, Reads, Storage, disk_problems},
    selector::{HostSelector, Placement},
};
use crate::objects::{Host, Vm, Vmi};

/// Set by KubeVirt on the hosts that can run VMs, and required by every VMI's pod.
const RUNS_VMS: &str = "kubevirt.io/schedulable";

pub type Hosts = BTreeMap<String, Host>;

/// A VM that is to leave a host.
pub struct Subject<'a> {
    pub key: &'a Key,
    pub vm: &'a Vm,
    pub vmi: Option<&'a Vmi>,
    pub host: &'a str,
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
    let pinned = pinned(&rules, host, hosts);
    let no_other_host = hosts.and_then(|hosts| no_other_host(&rules, &vm.placement, host, hosts));
    WayBack {
        no_other_host: pinned.clone().or(no_other_host).unwrap_or_default(),
        pinned: pinned.unwrap_or_default(),
        needs_new_machine: needs_new_machine(vm, subject.vmi).unwrap_or_default(),
        disk_problems: disk_problems(key, vm, storage),
        ..Default::default()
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
        } else if host.cordoned {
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
    if let Some(disk) = &vm.ephemeral_root {
        Some(format!(
            "its root disk {disk} is ephemeral, so a restart wipes it"
        ))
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
