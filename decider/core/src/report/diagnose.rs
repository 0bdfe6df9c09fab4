//! What is wrong with the set-up, found before a drain meets it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Core, GuestId, NodeName, evacuation::context::Observed, machine::Fence, policy::review,
    view::Unhandled,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Agents,
    Fence,
    Policies,
    Vms,
    Cordons,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub check: Check,
    /// It would keep a host from emptying, or have a node restarted undrained.
    pub error: bool,
    pub subject: String,
    pub message: String,
    pub fix: String,
}

impl Core {
    pub fn diagnose(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut find = |check, error, subject: &dyn ToString, message: &str, fix: &str| {
            findings.push(Finding {
                check,
                error,
                subject: subject.to_string(),
                message: message.to_owned(),
                fix: fix.to_owned(),
            });
        };
        let mut infras = self.infras();
        if infras.is_empty() {
            infras.insert(&self.settings.home_infra);
        }
        for infra in infras
            .into_iter()
            .filter(|infra| !self.fleet.infra_presence(infra).synced)
        {
            find(
                Check::Agents,
                true,
                infra,
                "no infra actuator has a complete view of this cluster",
                "look at the actuator's log and /readyz",
            );
        }
        for policy in self
            .policies()
            .iter()
            .filter(|policy| !policy.problems.is_empty())
        {
            find(
                Check::Policies,
                true,
                &policy.name,
                &policy.problems.join("; "),
                &format!("mend it: until then {}", policy.consequence()),
            );
        }
        if let Some(guests) = self.all_guests() {
            for (policy, review) in self.policies().iter().zip(review(self.policies(), &guests)) {
                for warning in review.warnings {
                    let fix = "`decant policy GUEST` shows what is in force";
                    find(Check::Policies, false, &policy.name, &warning, fix);
                }
            }
        }
        for guest in self
            .guests()
            .filter(|guest| self.fleet.synced_guest(guest).is_none())
        {
            find(
                Check::Agents,
                true,
                guest,
                "its agent is away, so its nodes would be restarted undrained",
                "check its kubeconfig Secret, or the agent's log",
            );
        }

        let mut fences = BTreeMap::new();
        let mut spare_nodes = BTreeMap::new();
        for (id, vm) in &self.fleet.vms {
            let Some(spec) = self.spec_if_marked(id, vm) else {
                continue;
            };
            let machine = spec.machine().and_then(|id| self.fleet.machine(&id));
            let fenced = machine.is_some_and(|machine| machine.fence == Fence::InForce);
            if self
                .observed(&spec)
                .is_some_and(|why| fenced || why == Observed::Unfenced)
            {
                fences.insert(spec.guest.clone(), fenced);
            }
            if !self.fleet.admits(&spec.guest, id) {
                let fix = format!(
                    "add {{infra: {}, namespace: {}}} to allowVmsFrom in that guest's policy",
                    id.infra, id.namespace
                );
                find(
                    Check::Vms,
                    true,
                    id,
                    &format!(
                        "it names guest {}, which no policy lets it reach",
                        spec.guest
                    ),
                    &fix,
                );
            } else if let Some(guest) = self.fleet.synced_guest(&spec.guest).filter(|_| vm.is_up())
            {
                let how_many = match guest.nodes.fitting(id, vm, 2).len() {
                    // With a node left over, the two may well belong together.
                    0 if *spare_nodes
                        .entry(spec.guest.clone())
                        .or_insert_with(|| self.has_node_without_vm(&spec.guest)) =>
                    {
                        "no node"
                    }
                    0 => {
                        let message = format!("it has not joined guest {} yet", spec.guest);
                        let fix = "nothing while it boots; if this lasts, look at its console";
                        find(Check::Vms, false, id, &message, fix);
                        continue;
                    }
                    1 => continue,
                    _ => "more than one node",
                };
                let message = format!(
                    "{how_many} of guest {} fits it, so it would be restarted undrained",
                    spec.guest
                );
                find(
                    Check::Vms,
                    true,
                    id,
                    &message,
                    "name its node in the annotation decant.dev/node-name",
                );
            }
        }
        for (guest, fenced) in fences {
            if fenced {
                find(
                    Check::Fence,
                    true,
                    &guest,
                    "CAPK is fenced off and the policy only observes, so nobody evacuates its VMs",
                    "set mode: Act, or remove the namespace's label decant.dev/managed",
                );
            } else {
                let fix = format!(
                    "kubectl label namespace {} decant.dev/managed=true, with the fence installed",
                    guest.namespace
                );
                find(
                    Check::Fence,
                    false,
                    &guest,
                    "CAPK is not fenced off, so it evicts these VMs itself and Decant only observes",
                    &fix,
                );
            }
        }
        for call in self.failing_calls() {
            let message = format!("{} fails: {}", call.what, call.cause);
            let fix = "mend what refuses the call, such as a webhook or a missing right";
            find(Check::Agents, false, &call.subject(), &message, fix);
        }
        for (guest, node) in self.stray_cordons() {
            let message =
                format!("node {node} has a cordon of Decant's that no evacuation explains");
            find(
                Check::Cordons,
                false,
                guest,
                &message,
                "it is lifted once the node is Ready: start its VM if that is stopped, or else delete the Node",
            );
        }
        for (id, vm) in &self.fleet.vms {
            if let Some(unhandled) = Unhandled::of(vm) {
                find(Check::Vms, true, id, unhandled.message(), unhandled.fix());
            }
        }
        findings.extend(self.short_windows());
        findings.sort_by_key(|finding| finding.check);
        findings
    }

    fn has_node_without_vm(&self, id: &GuestId) -> bool {
        self.fleet.synced_guest(id).is_some_and(|guest| {
            let vms = self.fleet.vms_by_guest.get(id);
            let taken: BTreeSet<_> = vms
                .filter_map(|vm| guest.nodes.find(vm, &self.fleet.vms[vm]))
                .collect();
            taken.len() < guest.nodes.names().len()
        })
    }

    /// Post-copy and `allowWorkloadDisruption` act only at KubeVirt's own timeout, so a window that
    /// ends before it restarts a VM that they would have moved. One VM is named for each guest.
    fn short_windows(&self) -> impl Iterator<Item = Finding> {
        let mut worst = BTreeMap::new();
        for (id, vm) in &self.fleet.vms {
            if let (Some(guest), Some(vmi)) = (&vm.guest, &vm.vmi) {
                let window = self.fleet.rules(guest).migration_window(vmi);
                let timeout = vmi.migration_timeout();
                if window < timeout && vmi.not_migratable.is_none() {
                    let case = (timeout, window, id);
                    let known = worst.entry(guest).or_insert(case);
                    *known = case.max(*known);
                }
            }
        }
        worst.into_iter().map(|(guest, (timeout, window, vm))| Finding {
            check: Check::Policies,
            error: false,
            subject: guest.to_string(),
            message: format!(
                "its policy gives a migration of {vm} {window:#}, and KubeVirt's own timeout is \
                 {timeout:#}, so the VM may be restarted before post-copy could move it"
            ),
            fix: "remove timeouts.migration and timeouts.migrationPerGiB from the policy, or raise them".to_owned(),
        })
    }

    /// Cordons with our mark whose evacuation is not on record.
    pub fn stray_cordons(&self) -> impl Iterator<Item = (&GuestId, &NodeName)> {
        self.fleet.guests.iter().flat_map(move |(id, guest)| {
            let signed = guest.nodes_by_cordon.iter();
            let stray = signed.filter(move |(owner, _)| {
                self.cache
                    .get(owner)
                    .is_none_or(|it| it.spec().guest != *id)
            });
            stray.map(move |(_, name)| (id, name))
        })
    }
}
