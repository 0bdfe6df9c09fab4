//! The filters themselves are held against the real scheduler, in tests/e2e/scheduler.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    contention::{Traveller, rival},
    *,
};
use crate::{
    objects::{
        Pod, Symbol,
        fixtures::{host, launcher, vm, vmi},
    },
    preflight::{Hosts, Reads},
};

fn board(hosts: &Hosts, all: impl IntoIterator<Item = Pod>) -> Board {
    let mut pods = Pods::default();
    all.into_iter().for_each(|pod| pods.insert(pod.into()));
    Board::new(hosts, pods, |host| host == "h1")
}

/// What is lacking for a VM with this pod, this VMI and this VM, beside an empty `h2` with 8Gi.
fn lack(pod: Value, vmi_spec: Value, vm_change: Value) -> Option<String> {
    let pods = [Arc::new(launcher("vmi-1", "5Gi", pod))];
    let h2 = json!({"metadata": {"labels": {"zone": "b"}}});
    let hosts = [host("h1", json!({})), host("h2", h2)].into();
    let (vm, vmi) = (vm(vm_change), vmi(json!({"spec": vmi_spec})));
    let demand = Demand::of_vm(Some(&vm), &vmi, &pods, &Reads::default()).unwrap();
    board(&hosts, []).place(&demand, None).err()
}

fn changed(spec: Value) -> Value {
    let conditions = json!([{"type": "RestartRequired", "status": "True"}]);
    json!({"spec": {"template": {"spec": spec}}, "status": {"conditions": conditions}})
}

#[test]
fn a_vm_that_has_grown_since_it_started_needs_its_new_size() {
    let sized = |memory| json!({"domain": {"memory": {"guest": memory}}});
    assert_eq!(lack(json!({}), sized("4Gi"), changed(sized("7Gi"))), None);
    assert_eq!(
        lack(json!({}), sized("4Gi"), changed(sized("8Gi"))).unwrap(),
        "no other host can take it: 1 short of memory (it needs 9Gi)"
    );
    let gpu = json!({"domain": {"devices": {"gpus": [{"deviceName": "example.com/gpu"}]}}});
    let lack = lack(json!({}), json!({}), changed(gpu)).unwrap();
    assert!(
        lack.ends_with("short of example.com/gpu (it needs 1)"),
        "{lack}"
    );
}

#[test]
fn a_changed_template_overrides_the_selector_of_the_present_pod() {
    let zone = |zone| json!({"nodeSelector": {"zone": zone}});
    assert_eq!(
        lack(json!({"spec": zone("a")}), zone("a"), changed(zone("b"))),
        None
    );
    assert!(lack(json!({"spec": zone("b")}), zone("b"), changed(zone("a"))).is_some());
    // An instance type may have put it there.
    assert!(lack(json!({"spec": zone("a")}), zone("a"), changed(json!({}))).is_some());
}

#[test]
fn what_only_a_migration_required_does_not_bind_a_restart() {
    let migrated = json!({
        "metadata": {"labels": {"kubevirt.io/migrationJobUID": "m"}},
        "spec": {"nodeSelector": {"cpu-feature.node.kubevirt.io/avx": "true"}},
    });
    assert_eq!(lack(migrated.clone(), json!({}), json!({})), None);
    let required = json!({"domain": {"cpu": {"features": [{"name": "avx"}]}}});
    assert!(
        lack(
            migrated,
            json!({}),
            json!({"spec": {"template": {"spec": required}}})
        )
        .is_some()
    );
}

#[test]
fn a_container_that_is_being_shrunk_still_holds_its_old_size() {
    let status = json!({"containerStatuses": [{"resources": {"requests": {"memory": "2Gi", "cpu": "700m"}}}]});
    let requests = &launcher("w", "1Gi", json!({"status": status}))
        .shape
        .requests;
    assert_eq!(
        (requests.get("memory"), requests.get("cpu")),
        (2 << 30, 700)
    );
}

fn random_vm(rng: &mut fastrand::Rng, name: usize) -> Demand {
    let mut pod = json!({"metadata": {"labels": {"app": rng.u8(..2).to_string()}}, "spec": {}});
    let term = json!({
        "labelSelector": {"matchLabels": {"app": rng.u8(..2).to_string()}},
        "topologyKey": if rng.bool() { "zone" } else { "kubernetes.io/hostname" },
        "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
    });
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
    match rng.u8(..12) {
        0 | 1 => pod["spec"]["affinity"] = json!({"podAntiAffinity": required}),
        2 => pod["spec"]["affinity"] = json!({"podAffinity": required}),
        3 => pod["spec"]["topologySpreadConstraints"] = json!([term]),
        4..7 => pod["spec"]["nodeSelector"] = json!({"zone": rng.u8(..2).to_string()}),
        _ => {}
    }
    Demand::of_pod(&launcher(
        &name.to_string(),
        &format!("{}Gi", rng.u8(1..7)),
        pod,
    ))
}

/// Whether some order of the VMs, and some choice of hosts, leaves one of them without.
fn can_strand(hosts: &Hosts, placed: &[Pod], waiting: &[Demand]) -> bool {
    (0..waiting.len()).any(|next| {
        let mut rest = waiting.to_vec();
        let demand = rest.remove(next);
        let all = placed
            .iter()
            .cloned()
            .chain(waiting.iter().map(|it| it.pod.clone()));
        let Ok(candidates) = board(hosts, all).candidates(&demand) else {
            return true;
        };
        candidates.into_iter().any(|index| {
            let host = hosts.keys().nth(index).map(Symbol::of);
            can_strand(
                hosts,
                &[
                    placed,
                    &[Pod {
                        host,
                        ..demand.pod.clone()
                    }],
                ]
                .concat(),
                &rest,
            )
        })
    })
}

#[test]
fn vms_that_go_down_together_find_hosts_whatever_the_scheduler_chooses() {
    let (mut together, mut saved) = (0, 0);
    for seed in 0..400 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let zoned = |n: usize| {
            host(
                &format!("h{n}"),
                json!({"metadata": {"labels": {"zone": (n % 2).to_string()}}}),
            )
        };
        let hosts: Hosts = (1..rng.usize(3..6)).map(zoned).collect();
        let vms: Vec<_> = (0..4).map(|name| random_vm(rng, name)).collect();
        let mut board = board(&hosts, vms.iter().map(|vm| vm.pod.clone()));
        let mut down: Vec<Traveller> = Vec::new();
        for demand in vms.clone() {
            let Ok(candidates) = board.candidates(&demand) else {
                continue;
            };
            let new = Traveller {
                demand,
                hosts: candidates,
                down: true,
            };
            let going: Vec<_> = down
                .iter()
                .chain([&new])
                .map(|it| it.demand.clone())
                .collect();
            let staying = vms
                .iter()
                .map(|vm| vm.pod.clone())
                .filter(|pod| going.iter().all(|it| it.pod.key != pod.key));
            let risky = can_strand(&hosts, &staying.collect::<Vec<_>>(), &going);
            if rival(&board, &new, &down).is_some() {
                saved += usize::from(risky);
            } else {
                assert!(!risky, "seed {seed}");
                down.push(new);
            }
        }
        together += usize::from(down.len() > 2);
    }
    assert!(
        together > 50 && saved > 50,
        "{together} went together, {saved} were saved"
    );
}
