//! One test's share of an infra cluster.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{
    Infra, Journal, POOL, Settings, Vm,
    state::{Space, State},
    subresources::GROUP,
    vm, vmi,
};
use crate::{
    Object,
    cluster::{object::set_condition, refusal, unique},
    eventually, kind, log_dir,
    process::Process,
    tools::Tool,
    upstream::Upstream,
};

/// Hosts, namespaces and migration slots that no other test uses. Its VMs run on its hosts alone,
/// and are known by their names, which must differ even across its namespaces.
pub struct Pool {
    pub infra: Infra,
    /// Where its VMs are by default.
    pub namespace: String,
    pub hosts: Vec<String>,
    state: Arc<State>,
    spaces: Mutex<Vec<Arc<Space>>>,
}

impl Pool {
    /// A pool with a namespace `tN` and the hosts `tN-host-0` and so on.
    pub async fn new(infra: &Infra, hosts: usize) -> Result<Self> {
        let name = unique("t");
        let hosts = (0..hosts).map(|host| format!("{name}-host-{host}"));
        Self::named(infra, &name, hosts.collect()).await
    }

    pub async fn named(infra: &Infra, namespace: &str, hosts: Vec<String>) -> Result<Self> {
        for host in &hosts {
            infra.add_node(host).await?;
            if infra.upstream.is_some() {
                Upstream::equip_host(infra, host).await?;
            }
        }
        Self::of_hosts(infra, namespace, hosts).await
    }

    /// A pool of Nodes that exist already.
    pub async fn of_hosts(infra: &Infra, namespace: &str, hosts: Vec<String>) -> Result<Self> {
        for host in &hosts {
            let labels = json!({POOL: namespace, "kubevirt.io/schedulable": "true"});
            infra
                .patch(
                    kind::NODE,
                    "",
                    host,
                    json!({"metadata": {"labels": labels}}),
                )
                .await?;
        }
        let state = Arc::new(State {
            cluster: infra.weak(),
            is_upstream: infra.upstream.is_some(),
            hosts: hosts.clone(),
            log: log_dir().join("kubevirt.log"),
            memory: <_>::default(),
            changed: <_>::default(),
            stopped: <_>::default(),
        });
        let pool = Self {
            infra: infra.clone(),
            namespace: namespace.into(),
            hosts,
            state,
            spaces: <_>::default(),
        };
        pool.add_namespace(namespace).await?;
        Ok(pool)
    }

    /// Gives the pool one more namespace. On a shared cluster, start its name with the pool's own.
    pub async fn add_namespace(&self, name: &str) -> Result<()> {
        let namespace = json!({"metadata": {"name": name, "labels": {POOL: self.namespace}}});
        self.infra.create(kind::NAMESPACE, "", namespace).await?;
        let space = Space::start(self.state.clone(), name);
        self.infra
            .namespaces
            .0
            .lock()
            .unwrap()
            .insert(name.into(), Arc::downgrade(&space));
        self.spaces.lock().unwrap().push(space);
        Ok(())
    }

    pub fn namespaces(&self) -> Vec<String> {
        self.spaces
            .lock()
            .unwrap()
            .iter()
            .map(|space| space.namespace.clone())
            .collect()
    }

    pub fn configure(&self, settings: Settings) {
        assert!(
            !self.state.is_upstream,
            "the real KubeVirt's settings are the whole cluster's"
        );
        self.state.memory().settings = settings;
        self.state.wake();
    }

    /// The one setting that the real KubeVirt also takes for each VMIM.
    pub fn set_unschedulable_timeout(&self, timeout: Duration) {
        self.state.memory().settings.unschedulable_timeout = timeout;
    }

    /// Writes the pool's migration limits into a KubeVirt CR. That is cluster-wide, so the infra
    /// cluster must be the test's own.
    pub async fn publish_limits(&self) -> Result<()> {
        let settings = self.state.memory().settings;
        let migrations = json!({
            "parallelMigrationsPerCluster": settings.migrations_per_cluster,
            "parallelOutboundMigrationsPerNode": settings.migrations_per_host,
        });
        let cr = json!({"metadata": {"name": "kubevirt"}, "spec": {"configuration": {"migrations": migrations}}});
        self.infra
            .create(kind::KUBEVIRT, "kubevirt", cr)
            .await
            .map(drop)
    }

    /// Creates a VM, and waits until it runs and its node, if any, is Ready. Returns the VMI.
    pub async fn add_vm(&self, vm: Vm) -> Result<Value> {
        let vm = vm.in_pool(&self.namespace);
        let name = &vm.name;
        let known = self.state.memory().vms.insert(name.clone(), vm.clone());
        ensure!(known.is_none(), "the pool already has a VM named {name}");
        let namespace = &self.namespace_of(name);
        if vm.standalone {
            self.infra
                .create(kind::VMI, namespace, vm::instance(&vm.definition))
                .await?;
        } else {
            let mut definition = vm.definition.clone();
            definition["metadata"]["finalizers"] = json!([vm::FINALIZER]);
            self.infra.create(kind::VM, namespace, definition).await?;
            if vm::strategy(&vm.definition) == "Manual" {
                self.subresource(kind::VM, name, "start", json!({})).await?;
            }
        }
        self.wait_up(&vm).await
    }

    /// For a VM that someone else will create: takes its knobs, and returns its VirtualMachine.
    pub(crate) fn expecting(&self) -> impl Fn(Vm) -> Value + Send + Sync + use<> {
        let (state, namespace) = (self.state.clone(), self.namespace.clone());
        move |vm| {
            let vm = vm.in_pool(&namespace);
            state.memory().vms.insert(vm.name.clone(), vm.clone());
            vm.definition
        }
    }

    /// Waits until a VM runs and its node, if any, is Ready. Returns the VMI.
    pub(crate) async fn wait_up(&self, vm: &Vm) -> Result<Value> {
        let is_up = |vmi: &Value| vmi.phase() == "Running" && vmi.is("Ready");
        let vmi = self.wait_vmi(&vm.name, is_up).await?;
        if let Some(guest) = &vm.guest {
            guest
                .wait(kind::NODE, "", vm.node.name(), |node| node.is("Ready"))
                .await?;
        }
        Ok(vmi)
    }

    pub async fn add_vms(&self, vms: impl IntoIterator<Item = Vm>) -> Result<Vec<Value>> {
        stream::iter(vms)
            .map(|vm| self.add_vm(vm))
            .buffered(8)
            .try_collect()
            .await
    }

    /// Changes how a VM migrates, boots or shuts down, from now on.
    pub fn change(&self, name: &str, change: impl FnOnce(&mut Vm)) {
        change(
            self.state
                .memory()
                .vms
                .get_mut(name)
                .expect("a VM of this pool"),
        );
        self.state.wake();
    }

    /// Sets how much memory a host has for pods. It starts with more than any test needs.
    pub async fn set_memory(&self, host: usize, size: &str) -> Result<()> {
        let status = json!({"status": {"allocatable": {"memory": size}}});
        self.infra
            .patch(
                kind::NODE,
                "",
                &format!("{}/status", self.hosts[host]),
                status,
            )
            .await
            .map(drop)
    }

    /// Has a host fall silent. VMIs on it stay as they are.
    pub async fn take_down(&self, host: usize) -> Result<()> {
        self.infra.halt_node(&self.hosts[host]).await
    }

    /// Makes a host Ready in a new boot. `Cluster::revive_node` can do so in the same one.
    pub async fn bring_back(&self, host: usize) -> Result<()> {
        self.infra.revive_node(&self.hosts[host], true).await
    }

    /// Takes a host down, and brings it back in a new boot.
    pub async fn reboot(&self, host: usize) -> Result<()> {
        self.take_down(host).await?;
        self.bring_back(host).await
    }

    /// The bytes that a VM's launcher pod requests. The real KubeVirt adds to the guest's memory.
    pub async fn memory_of(&self, name: &str) -> Result<u64> {
        let pod = self.launcher(name).await?;
        let containers = ["/spec/containers", "/spec/initContainers"].map(|it| pod.items(it));
        let bytes = |container: &Value| {
            let size = container.text("/resources/requests/memory");
            let units = [("Gi", 1 << 30), ("Mi", 1 << 20), ("M", 1_000_000), ("", 1)];
            let parse =
                |(suffix, unit)| Some(size.strip_suffix(suffix)?.parse::<u64>().ok()? * unit);
            units
                .into_iter()
                .find_map(parse)
                .with_context(|| format!("cannot read the size {size:?}"))
        };
        containers.into_iter().flatten().map(bytes).sum()
    }

    /// Makes this a host's only taint, or with `None` removes all.
    pub async fn set_taint(&self, host: usize, key: Option<&str>) -> Result<()> {
        let taints = key.map(|key| json!([{"key": key, "effect": "NoSchedule"}]));
        self.infra
            .patch(
                kind::NODE,
                "",
                &self.hosts[host],
                json!({"spec": {"taints": taints}}),
            )
            .await
            .map(drop)
    }

    /// Begins or ends a migration of a VM's volumes, as far as its conditions show.
    pub async fn set_changing_volumes(&self, name: &str, changing: bool) -> Result<()> {
        let set = |object: &mut Value| {
            set_condition(
                object,
                vm::VOLUMES_CHANGE,
                changing.then(|| json!({"status": "True"})),
            );
        };
        let namespace = self.namespace_of(name);
        self.infra.update(kind::VMI, &namespace, name, set).await?;
        self.infra
            .update(kind::VM, &namespace, &format!("{name}/status"), set)
            .await
    }

    /// How many VMIs the stand-in has seen on these hosts. It costs no call.
    pub fn vmis_on(&self, hosts: &[String]) -> usize {
        let spaces = self.spaces.lock().unwrap();
        let all = spaces.iter().flat_map(|space| space.vmis.all());
        all.filter(|vmi| {
            hosts
                .iter()
                .any(|host| host == vmi.text("/status/nodeName"))
        })
        .count()
    }

    pub fn journal(&self) -> Journal {
        self.state.memory().journal.clone()
    }

    pub fn namespace_of(&self, vm: &str) -> String {
        let named = self
            .state
            .memory()
            .vms
            .get(vm)
            .and_then(|vm| vm.namespace.clone());
        named.unwrap_or_else(|| self.namespace.clone())
    }

    pub async fn vmi(&self, name: &str) -> Result<Value> {
        self.infra
            .get(kind::VMI, &self.namespace_of(name), name)
            .await
    }

    pub async fn wait_vmi(&self, name: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        self.infra
            .wait(kind::VMI, &self.namespace_of(name), name, check)
            .await
    }

    /// Waits until a VMI has no mark.
    pub async fn wait_unmarked(&self, name: &str) -> Result<Value> {
        self.wait_vmi(name, |vmi| vmi.text(vmi::MARK).is_empty())
            .await
    }

    /// Waits until so many migrations have begun to run.
    pub async fn wait_running(&self, count: usize) -> Result<()> {
        eventually(&format!("{count} migrations run"), async || {
            let all = self.journal().migrations;
            ensure!(
                all.iter().filter(|it| it.started.is_some()).count() >= count,
                "{all:?}"
            );
            Ok(())
        })
        .await
    }

    /// Waits until no VMIM is unfinished.
    pub async fn wait_no_migration(&self) -> Result<()> {
        eventually("no migration is under way", async || {
            let all = self.infra.list(kind::VMIM, &self.namespace).await?;
            ensure!(all.iter().all(Object::finished), "{}", json!(all));
            Ok(())
        })
        .await
    }

    /// Calls `start`, `stop`, `restart` or `evacuate/cancel` through the API server.
    pub async fn subresource(
        &self,
        kind: kind::Kind,
        name: &str,
        action: &str,
        body: Value,
    ) -> Result<()> {
        let path = format!(
            "/apis/{GROUP}/v1/namespaces/{}/{}/{name}/{action}",
            self.namespace_of(name),
            kind.plural
        );
        self.infra.call("PUT", &path, &body).await.map(drop)
    }

    /// Starts a migration as somebody else would, and returns the VMIM.
    pub async fn migrate(&self, name: &str) -> Result<Value> {
        let vmim = json!({"metadata": {"name": unique("by-hand-")}, "spec": {"vmiName": name}});
        self.infra
            .create(kind::VMIM, &self.namespace_of(name), vmim)
            .await
    }

    /// Asks once to evict a VM's launcher pod, which marks the VMI. Returns KubeVirt's refusal.
    pub async fn evict(&self, name: &str) -> Result<String> {
        self.evict_annotated(name, json!({})).await
    }

    pub async fn evict_as_descheduler(&self, name: &str) -> Result<String> {
        self.evict_annotated(name, json!({"requested-by": "sigs.k8s.io/descheduler"}))
            .await
    }

    async fn launcher(&self, name: &str) -> Result<Value> {
        let vmi = self.vmi(name).await?;
        let pods = self.infra.pods_on(vmi.text("/status/nodeName")).await?;
        pods.into_iter()
            .find(|pod| pod["metadata"]["annotations"][vmi::DOMAIN] == name && !pod.finished())
            .with_context(|| format!("{name} has no launcher pod"))
    }

    async fn evict_annotated(&self, name: &str, annotations: Value) -> Result<String> {
        let pod = self.launcher(name).await?;
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction",
            "metadata": {"name": pod.name(), "annotations": annotations},
        });
        let path = kind::POD.path(pod.namespace(), &format!("{}/eviction", pod.name()));
        let Err(error) = self.infra.call("POST", &path, &eviction).await else {
            bail!("the launcher pod of {name} was evicted");
        };
        refusal(&error)
            .filter(|status| status.code == 429)
            .map(|status| status.message.clone())
            .ok_or(error)
    }

    /// What the first round of `kubectl drain` does, and quicker: cordons a host and marks each of
    /// its VMIs.
    pub async fn mark_host(&self, host: usize) -> Result<()> {
        self.infra.set_cordon(&self.hosts[host], true).await?;
        for pod in self.infra.pods_on(&self.hosts[host]).await? {
            if let Some(name) = pod["metadata"]["annotations"][vmi::DOMAIN]
                .as_str()
                .filter(|_| !pod.finished())
            {
                self.evict(name).await?;
            }
        }
        Ok(())
    }

    /// Starts a real `kubectl drain` of a host. Await [`Process::succeeds`] for its end.
    pub fn drain(&self, host: usize) -> Result<Process> {
        let mut kubectl = self.infra.command(Tool::Kubectl)?;
        kubectl.args([
            "drain",
            &self.hosts[host],
            "--ignore-daemonsets",
            "--delete-emptydir-data",
        ]);
        Process::start(kubectl, log_dir().join(format!("kubectl-drain-{host}.log")))
    }

    /// Waits until no VM runs on a host.
    pub async fn wait_empty(&self, host: usize) -> Result<()> {
        eventually("the host is empty", async || {
            let pods = self.infra.pods_on(&self.hosts[host]).await?;
            let left: Vec<_> = pods
                .iter()
                .filter(|pod| !pod.finished())
                .map(Object::name)
                .collect();
            ensure!(left.is_empty(), "{left:?} remain");
            Ok(())
        })
        .await
    }
}

impl Drop for Pool {
    /// Its namespaces stay, since deleting one costs the API server a hundred calls.
    fn drop(&mut self) {
        self.state.stopped.cancel();
        let (cluster, hosts) = (self.infra.weak(), self.hosts.clone());
        // The real controllers would go on trying to run its VMs.
        let to_empty = if self.state.is_upstream {
            self.namespaces()
        } else {
            vec![]
        };
        self.infra.spawn(async move {
            for namespace in to_empty {
                for kind in [kind::VM, kind::VMIM, kind::VMI, kind::POD] {
                    cluster.purge(kind, &namespace).await?;
                }
            }
            for host in hosts {
                cluster.delete(kind::NODE, "", &host).await?;
            }
            Ok(())
        });
    }
}
