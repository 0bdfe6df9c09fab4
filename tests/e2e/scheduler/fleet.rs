//! A random fleet: a few hosts, the pods on them, and one VM that has to leave the first host.
//!
//! Many fleets share a cluster. Each has its own hosts and topology keys, so none sees another.

use decant_tests::cluster::object::merge;
use fastrand::Rng;
use serde_json::{Value, json};

/// The VM is in the first. Each has the label `team` with its own name.
pub const NAMESPACES: [&str; 2] = ["red", "blue"];
pub const RUNTIME_CLASS: &str = "heavy";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub struct Fleet {
    /// Also that of its VM, the VM's pod, and its claim and volume.
    pub name: String,
    pub hosts: Vec<Value>,
    pub pods: Vec<(Value, Life)>,
    /// The VM's pod, without a host.
    pub launcher: Value,
    /// The hosts that can reach the VM's volume, if it has one.
    pub volume: Option<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Running,
    Terminating,
    Finished,
}

struct Dice {
    rng: Rng,
    fleet: String,
}

impl Fleet {
    pub fn new(seed: u64) -> Self {
        let name = format!("f{seed}");
        let mut dice = Dice {
            rng: Rng::with_seed(seed),
            fleet: name.clone(),
        };
        let hosts: Vec<_> = (0..dice.rng.usize(2..=5))
            .map(|index| dice.host(index))
            .collect();
        let pods = (0..dice.rng.usize(..2 * hosts.len()))
            .map(|index| dice.neighbour(index, hosts.len()))
            .collect();
        let volume = dice.one_in(6).then(|| {
            let zones =
                json!({"key": dice.key("zone"), "operator": "NotIn", "values": [dice.zone()]});
            json!({"nodeSelectorTerms": [{"matchExpressions": [zones]}]})
        });
        let mut launcher = dice.launcher();
        if volume.is_some() {
            launcher["spec"]["volumes"] =
                json!([{"name": "root", "persistentVolumeClaim": {"claimName": name}}]);
        }
        Self {
            name,
            hosts,
            pods,
            launcher,
            volume,
        }
    }
}

impl Dice {
    fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())]
    }

    fn key(&self, topology: &str) -> String {
        format!("{}.{topology}", self.fleet)
    }

    fn zone(&mut self) -> &'static str {
        self.pick(&["a", "b", "c"])
    }

    fn host(&mut self, index: usize) -> Value {
        let name = format!("{}-{index}", self.fleet);
        let mut labels = json!({
            "fleet": self.fleet, "kubernetes.io/hostname": name, self.key("host"): name,
            "generation": self.rng.u8(1..5).to_string(),
        });
        if !self.one_in(10) {
            labels[self.key("zone")] = self.zone().into();
        }
        if self.one_in(2) {
            labels["disk"] = self.pick(&["ssd", "hdd"]).into();
        }
        let mut taints = vec![];
        if self.one_in(5) {
            let effect = self.pick(&["NoSchedule", "NoExecute", "PreferNoSchedule"]);
            taints.push(
                json!({"key": "reserved", "value": self.pick(&["x", "y"]), "effect": effect}),
            );
        }
        let drained = index == 0 || self.one_in(10);
        let cordoned = drained && !self.one_in(4);
        if drained {
            let key = if cordoned {
                "node.kubernetes.io/unschedulable"
            } else {
                "karpenter.sh/disrupted"
            };
            taints.push(json!({"key": key, "effect": "NoSchedule"}));
        }
        let room = json!({
            "cpu": self.pick(&["2100m", "4", "8"]),
            "memory": self.pick(&["4Gi", "7G", "16Gi"]),
            "pods": self.pick(&["1", "3", "110", "110", "110"]),
            "ephemeral-storage": self.pick(&["10G", "100G"]),
            "hugepages-2Mi": self.pick(&["0", "1Gi", "2Gi"]),
            "example.com/gpu": self.pick(&["0", "1", "2"]),
        });
        json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"unschedulable": cordoned, "taints": taints},
            "status": {"capacity": room, "allocatable": room},
        })
    }

    fn container(&mut self, name: &str) -> Value {
        let mut requests = json!({
            "cpu": self.pick(&["0", "350m", "700m", "1.4"]),
            "memory": self.pick(&["512Mi", "1Gi", "1500M", "2Gi"]),
        });
        let mut limits = json!({});
        for (resource, amount) in [
            ("example.com/gpu", "1"),
            ("hugepages-2Mi", "1Gi"),
            ("ephemeral-storage", "6G"),
        ] {
            if self.one_in(10) {
                requests[resource] = amount.into();
                limits[resource] = amount.into();
            }
        }
        json!({"name": name, "image": "none", "resources": {"requests": requests, "limits": limits}})
    }

    fn pod(&mut self, name: &str, namespace: &str) -> Value {
        let mut spec = json!({"containers": [self.container("main")]});
        if self.one_in(3) {
            let init = ["first", "second"].map(|name| {
                let mut container = self.container(name);
                if self.one_in(2) {
                    container["restartPolicy"] = "Always".into();
                }
                container
            });
            spec["initContainers"] = json!(init);
        } else if self.one_in(8) {
            spec = json!({
                "containers": [{"name": "main", "image": "none"}],
                "resources": {"requests": {"cpu": "2", "memory": "3Gi"}},
            });
        }
        if self.one_in(6) {
            spec["runtimeClassName"] = RUNTIME_CLASS.into();
        }
        let labels = json!({"app": self.pick(&["db", "web"]), "pool": self.pick(&["old", "new"])});
        json!({"metadata": {"name": name, "namespace": namespace, "labels": labels}, "spec": spec})
    }

    fn neighbour(&mut self, index: usize, hosts: usize) -> (Value, Life) {
        let namespace = NAMESPACES[usize::from(self.one_in(4))];
        let mut pod = self.pod(&format!("{}-{index}", self.fleet), namespace);
        pod["spec"]["nodeName"] = format!("{}-{}", self.fleet, self.rng.usize(..hosts)).into();
        if self.one_in(5) {
            pod["spec"]["affinity"] = json!({"podAntiAffinity": {REQUIRED: [self.peer_term()]}});
        }
        let life = match self.rng.u8(..10) {
            0 => Life::Terminating,
            1 => Life::Finished,
            _ => Life::Running,
        };
        (pod, life)
    }

    fn launcher(&mut self) -> Value {
        let name = self.fleet.clone();
        let mut pod = self.pod(&name, NAMESPACES[0]);
        let mut spec = json!({"nodeSelector": {"fleet": name}, "affinity": {}});
        if self.one_in(8) {
            spec["nodeSelector"]["disk"] = "ssd".into();
        }
        if self.one_in(4) {
            let terms = self.several(Self::host_term);
            spec["affinity"]["nodeAffinity"] = json!({REQUIRED: {"nodeSelectorTerms": terms}});
        }
        if self.one_in(5) {
            spec["affinity"]["podAffinity"] = json!({REQUIRED: self.several(Self::peer_term)});
        }
        if self.one_in(4) {
            spec["affinity"]["podAntiAffinity"] = json!({REQUIRED: self.several(Self::peer_term)});
        }
        if self.one_in(3) {
            let mut both = vec![self.spread("zone"), self.spread("host")];
            self.rng.shuffle(&mut both);
            both.truncate(self.pick(&[1, 1, 2]));
            spec["topologySpreadConstraints"] = both.into();
        }
        spec["tolerations"] = match self.rng.u8(..6) {
            0 => json!([{"key": "reserved", "operator": "Exists"}]),
            1 => json!([{"key": "reserved", "value": "x", "effect": "NoSchedule"}]),
            2 => json!([{"operator": "Exists", "effect": "NoExecute"}]),
            _ => json!([]),
        };
        merge(
            &mut pod,
            &json!({"metadata": {"annotations": {"kubevirt.io/domain": name}}, "spec": spec}),
        );
        pod
    }

    fn several(&mut self, make: fn(&mut Self) -> Value) -> Vec<Value> {
        (0..self.pick(&[1, 1, 2])).map(|_| make(self)).collect()
    }

    fn host_term(&mut self) -> Value {
        let requirement = match self.rng.u8(..4) {
            0 => {
                json!({"key": self.key("zone"), "operator": self.pick(&["In", "NotIn"]), "values": [self.zone()]})
            }
            1 => json!({"key": "disk", "operator": self.pick(&["Exists", "DoesNotExist"])}),
            2 => {
                json!({"key": "generation", "operator": self.pick(&["Gt", "Lt"]), "values": ["2"]})
            }
            _ => {
                let second = json!({"key": "metadata.name", "operator": "NotIn", "values": [format!("{}-1", self.fleet)]});
                return json!({"matchFields": [second]});
            }
        };
        json!({"matchExpressions": [requirement]})
    }

    fn selecting(&mut self, topology: &str) -> Value {
        let app = self.pick(&["db", "web"]);
        let mut term = json!({"topologyKey": self.key(topology)});
        term["labelSelector"] = match self.rng.u8(..12) {
            0 => return term,
            1 => json!({}),
            2 | 3 => {
                json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [app]}]})
            }
            4 | 5 => json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]}),
            _ => json!({"matchLabels": {"app": app}}),
        };
        if self.one_in(6) {
            term["matchLabelKeys"] = json!(["pool"]);
        }
        term
    }

    fn peer_term(&mut self) -> Value {
        let topology = self.pick(&["zone", "host"]);
        let mut term = self.selecting(topology);
        match self.rng.u8(..10) {
            0 => term["namespaces"] = json!(NAMESPACES),
            1 => term["namespaces"] = json!([NAMESPACES[1]]),
            2 => term["namespaceSelector"] = json!({}),
            3 => {
                term["namespaceSelector"] = json!({"matchLabels": {"team": self.pick(&NAMESPACES)}})
            }
            _ => {}
        }
        term
    }

    fn spread(&mut self, topology: &str) -> Value {
        let mut spread = self.selecting(topology);
        spread["maxSkew"] = self.pick(&[1, 1, 1, 2]).into();
        spread["nodeAffinityPolicy"] = json!(self.pick(&[None, Some("Honor"), Some("Ignore")]));
        spread["nodeTaintsPolicy"] = json!(self.pick(&[None, Some("Honor"), Some("Ignore")]));
        if self.one_in(8) {
            spread["whenUnsatisfiable"] = "ScheduleAnyway".into();
        } else {
            spread["whenUnsatisfiable"] = "DoNotSchedule".into();
            spread["minDomains"] = json!(self.pick(&[None, None, Some(3)]));
        }
        spread
    }
}
