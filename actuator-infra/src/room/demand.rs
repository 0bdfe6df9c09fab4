//! The pod that a VM's next VMI would have.

use std::sync::Arc;

use decant_runtime::k8s::Key;

use crate::{
    objects::{Pod, Symbol, Vm, Vmi},
    preflight::{HostSelector, Storage, volume_hosts},
};

/// A pod that needs a host.
#[derive(Clone, Debug)]
pub struct Demand {
    pub pod: Pod,
    /// Selectors that it must meet besides its own.
    pub selectors: Vec<HostSelector>,
    pub volumes: Vec<HostSelector>,
    pub leaves: Option<Symbol>,
    /// The pods that will have gone by then.
    pub replaces: Vec<Key>,
}

impl Demand {
    /// A pod that waits for the scheduler.
    pub fn of_pod(pod: &Pod) -> Self {
        Self {
            pod: pod.clone(),
            selectors: Vec::new(),
            volumes: Vec::new(),
            leaves: None,
            replaces: vec![pod.key.clone()],
        }
    }

    /// Starts from the VMI's present pod, which alone shows KubeVirt's overhead, devices and
    /// selectors, and whatever instance types and webhooks add. `None` if it has no pod.
    pub fn of_vm(
        vm: Option<&Vm>,
        vmi: &Vmi,
        pods: &[Arc<Pod>],
        storage: &impl Storage,
    ) -> Option<Self> {
        let pod = vmi.pod(pods)?;
        let mut demand = Self::of_pod(pod);
        demand.pod.terminating = false;
        demand.leaves = Some(Symbol::of(&vmi.state.host));
        demand.replaces = pods.iter().map(|pod| pod.key.clone()).collect();

        let mounted = pod.launcher.iter().flat_map(|launcher| &launcher.claims);
        let declared = vm.iter().flat_map(|vm| &vm.disks).map(|disk| &disk.claim);
        for name in mounted.chain(declared) {
            let claim = Key {
                namespace: pod.key.namespace.clone(),
                name: name.clone(),
            };
            let hosts =
                volume_hosts(&claim, storage).filter(|hosts| !demand.volumes.contains(hosts));
            demand.volumes.extend(hosts.cloned());
        }
        if let Some(vm) = vm {
            demand.apply_template(vm, vmi);
        }
        Some(demand)
    }

    /// The next VMI is made from the template as it is now, which may have changed since.
    fn apply_template(&mut self, vm: &Vm, vmi: &Vmi) {
        let shape = Arc::make_mut(&mut self.pod.shape);
        let placement = &mut shape.placement;
        let mut template = vm.placement.clone();
        template
            .peers
            .resolve(&self.pod.key.namespace, &self.pod.labels);
        if vm.restart_required {
            placement.give_way_to(&template);
            let mut growth = vm.size.clone();
            growth.combine(&vmi.size, |next, now| next.saturating_sub(now).max(0));
            shape.requests.combine(&growth, i64::saturating_add);
        }
        placement.tolerations.extend(template.tolerations);
        placement.peers.extend(template.peers);
        self.selectors
            .extend(template.selector.into_iter().chain(template.affinity));
    }

    /// Whom it is for, in a message.
    pub fn name(&self) -> String {
        match &self.pod.launcher {
            Some(launcher) => format!("the VM {}/{}", self.pod.key.namespace, launcher.vm),
            None => format!("the pod {}", self.pod.key),
        }
    }
}
