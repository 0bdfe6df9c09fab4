//! A guest under the real Cluster API and CAPK: a Cluster, and the MachineDeployment `workers`.
//!
//! Its MachineSet makes every Machine. A webhook gives each new KubevirtMachine the name and the VM
//! that the stand-ins would have, so that one scenario serves both.

use std::{
    collections::VecDeque,
    fs,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use axum::{Json, Router, routing::post};
use futures::StreamExt;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use super::{
    Capk, Owner,
    pools::{is_detached, vm_of},
};
use crate::{
    Cluster, Object,
    cluster::ca_bundle,
    kind::{self, Kind},
    kubevirt::{Vm, allow, deny, rewrite},
    upstream::cluster_api::CONTROL_PLANE,
};

const CORE: &str = "cluster.x-k8s.io/v1beta1";
const INFRASTRUCTURE: &str = kind::KUBEVIRT_MACHINE.api_version;
pub(super) const MACHINE: Kind = kind::of(CORE, "Machine", "machines");
const CLUSTER: Kind = kind::of(CORE, "Cluster", "clusters");
const HEALTH_CHECK: Kind = kind::of(CORE, "MachineHealthCheck", "machinehealthchecks");
const KUBEVIRT_CLUSTER: Kind = kind::of(INFRASTRUCTURE, "KubevirtCluster", "kubevirtclusters");
const TEMPLATE: Kind = kind::of(
    INFRASTRUCTURE,
    "KubevirtMachineTemplate",
    "kubevirtmachinetemplates",
);
const VERSION: &str = "v1.34.0";

/// What the webhook goes by.
#[derive(Default)]
pub(super) struct Provisioning {
    /// The VMs that the test has asked for, and that have no KubevirtMachine yet.
    asked: VecDeque<Vm>,
    /// The VMs that have had one, and no successor.
    issued: Vec<String>,
    pub stalls: bool,
}

impl Capk<'_> {
    pub(super) async fn create_real_cluster(&self) -> Result<()> {
        let (infra, namespace, name) = (&self.pool.infra, &self.pool.namespace, &self.guest.name);
        self.register_webhook().await?;
        let reference = |kind: Kind| json!({"apiVersion": kind.api_version, "kind": kind.kind, "name": name, "namespace": namespace});
        let named = |name: &str, mut object: Value| {
            object["metadata"]["name"] = name.into();
            object
        };
        let kubeconfig = json!({
            "metadata": {"labels": {"cluster.x-k8s.io/cluster-name": name}}, "type": "cluster.x-k8s.io/secret",
            "stringData": {"value": fs::read_to_string(self.guest.kubeconfig())?},
        });
        let bootstrap = json!({"stringData": {"value": "#cloud-config\nruncmd: []\n"}});
        let hosted = json!({"version": VERSION, "ready": true, "initialized": true, "externalManagedControlPlane": true});
        let endpoint = json!({"host": self.guest.addr().ip(), "port": self.guest.addr().port()});
        let machine = json!({
            "virtualMachineBootstrapCheck": {"checkStrategy": "none"},
            "virtualMachineTemplate": {"spec": {"template": {"spec": {"domain": {"devices": {}}}}}},
        });
        let workers = json!({"clusterName": name, "replicas": 0, "selector": {}, "template": {"spec": {
            "clusterName": name, "version": VERSION, "bootstrap": {"dataSecretName": "bootstrap"},
            "infrastructureRef": reference(TEMPLATE),
        }}});
        let cluster = json!({"infrastructureRef": reference(KUBEVIRT_CLUSTER), "controlPlaneRef": reference(CONTROL_PLANE)});
        let (deployment, deployment_name) = self.owner(Owner::Deployment);
        for (kind, object) in [
            (
                kind::SECRET,
                named(&format!("{name}-kubeconfig"), kubeconfig),
            ),
            (kind::SECRET, named("bootstrap", bootstrap.clone())),
            (kind::SECRET, named("bootstrap-2", bootstrap)),
            (
                CONTROL_PLANE,
                named(
                    name,
                    json!({"spec": {"version": VERSION}, "status": hosted}),
                ),
            ),
            (
                KUBEVIRT_CLUSTER,
                named(name, json!({"spec": {"controlPlaneEndpoint": endpoint}})),
            ),
            (CLUSTER, named(name, json!({"spec": cluster}))),
            (
                TEMPLATE,
                named(name, json!({"spec": {"template": {"spec": machine}}})),
            ),
            (deployment, named(deployment_name, json!({"spec": workers}))),
        ] {
            infra.create(kind, namespace, object).await?;
        }
        Ok(())
    }

    async fn register_webhook(&self) -> Result<()> {
        let (infra, namespace) = (&self.pool.infra, &self.pool.namespace);
        let webhook = Arc::new(Webhook {
            infra: infra.weak(),
            guest: self.guest.weak(),
            provisioning: self.provisioning.clone(),
            expect: Box::new(self.pool.expecting()),
        });
        let admit = async move |Json(review): Json<Value>| {
            let request = &review["request"];
            let verdict = webhook.admit(request).await;
            let mut response = verdict.unwrap_or_else(|error| deny(500, format!("{error:#}")));
            response["uid"] = request["uid"].clone();
            Json(
                json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}),
            )
        };
        let addr = infra
            .serve_https(Router::new().route("/", post(admit)))
            .await?;
        let hook = json!({
            "name": "provisioning.sandbox.decant.dev",
            "clientConfig": {"url": format!("https://{addr}/"), "caBundle": ca_bundle()},
            "rules": [{
                "operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"],
                "resources": [kind::KUBEVIRT_MACHINE.plural, kind::VM.plural],
            }],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 30,
        });
        let configuration = json!({"metadata": {"name": namespace}, "webhooks": [hook]});
        infra
            .create(kind::MUTATING_WEBHOOK, "", configuration)
            .await
            .map(drop)
    }

    pub(super) async fn add_real(&self, vm: Vm) -> Result<()> {
        let vm = vm.joining(self.guest);
        self.provisioning
            .lock()
            .unwrap()
            .asked
            .push_back(vm.clone());
        self.scale_by(Owner::Deployment, 1).await?;
        self.pool.wait_up(&vm).await?;
        let has_node = |machine: &Value| !machine.text("/status/nodeRef/name").is_empty();
        self.machine(&vm.name, has_node).await.map(drop)
    }

    pub(super) fn change_real_template(&self) {
        let (infra, namespace) = (self.pool.infra.weak(), self.pool.namespace.clone());
        let (kind, name) = self.owner(Owner::Deployment);
        let name = name.to_owned();
        let next = json!({"spec": {"template": {"spec": {"bootstrap": {"dataSecretName": "bootstrap-2"}}}}});
        self.pool
            .infra
            .spawn(async move { infra.patch(kind, &namespace, &name, next).await.map(drop) });
    }

    /// Adds the MachineHealthCheck if it is wanted, and notes for ever what that remediates.
    pub(super) async fn follow_real<T>(&self) -> Result<T> {
        let (infra, namespace, name) = (&self.pool.infra, &self.pool.namespace, &self.guest.name);
        if self.health_check {
            let down = ["Unknown", "False"]
                .map(|it| json!({"type": "Ready", "status": it, "timeout": "1s"}));
            let spec = json!({
                "clusterName": name, "selector": {"matchLabels": {"cluster.x-k8s.io/cluster-name": name}},
                "unhealthyConditions": down, "nodeStartupTimeout": "0s",
            });
            infra
                .ensure(
                    HEALTH_CHECK,
                    namespace,
                    json!({"metadata": {"name": name}, "spec": spec}),
                )
                .await?;
        }
        let mut events = infra.watch(MACHINE, namespace);
        loop {
            if let Some(Event::Apply(machine) | Event::InitApply(machine)) = events.next().await
                && machine.terminating()
                && machine.condition("OwnerRemediated").is_some()
            {
                let (remediated, vm) = (&mut *self.remediated.lock().unwrap(), vm_of(&machine));
                if !remediated.iter().any(|it| it == vm) {
                    remediated.push(vm.into());
                }
            }
        }
    }
}

impl Drop for Capk<'_> {
    /// The guest goes to another test, and the real controllers would go on managing its Nodes.
    fn drop(&mut self) {
        let (infra, namespace) = (self.pool.infra.weak(), self.pool.namespace.clone());
        let name = self.guest.name.clone();
        if self.pool.infra.upstream.is_some() {
            self.pool.infra.spawn(async move {
                infra
                    .patch(
                        CLUSTER,
                        &namespace,
                        &name,
                        json!({"spec": {"paused": true}}),
                    )
                    .await?;
                for kind in [kind::KUBEVIRT_MACHINE, MACHINE, kind::SECRET, kind::VM] {
                    infra.purge(kind, &namespace).await?;
                }
                Ok(())
            });
        }
    }
}

struct Webhook {
    infra: Cluster,
    guest: Cluster,
    provisioning: Arc<Mutex<Provisioning>>,
    expect: Box<dyn Fn(Vm) -> Value + Send + Sync>,
}

impl Webhook {
    async fn admit(&self, request: &Value) -> Result<Value> {
        let (object, namespace) = (&request["object"], request.text("/namespace"));
        if object["kind"] == kind::VM.kind {
            let stalls = self.provisioning.lock().unwrap().stalls;
            return Ok(if stalls {
                deny(403, "exceeded quota: sandbox")
            } else {
                allow()
            });
        }
        let is_cloned =
            object["metadata"]["annotations"]["cluster.x-k8s.io/cloned-from-name"].is_string();
        if !is_cloned || request["dryRun"] == true {
            return Ok(allow());
        }
        let machines = self.infra.list(MACHINE, namespace).await?;
        let provisioning = &mut *self.provisioning.lock().unwrap();
        let vm = provisioning.asked.pop_front().unwrap_or_else(|| {
            let is_gone = |vm: &String| {
                machines
                    .iter()
                    .all(|it| vm_of(it) != vm || it.terminating() || is_detached(it))
            };
            // In a rollout the successor comes first.
            let predecessor = provisioning
                .issued
                .iter()
                .position(is_gone)
                .unwrap_or_default();
            let name = format!("{}-next", provisioning.issued.remove(predecessor));
            Vm::new(&name).on(1).joining(&self.guest)
        });
        let name = json!(vm.name);
        provisioning.issued.push(vm.name.clone());
        let definition = (self.expect)(vm);
        let template = json!({
            "metadata": {"namespace": namespace, "labels": definition["metadata"]["labels"]},
            "spec": definition["spec"],
        });
        Ok(rewrite(&[
            ("/metadata/name", &name),
            ("/spec/virtualMachineTemplate", &template),
        ]))
    }
}
