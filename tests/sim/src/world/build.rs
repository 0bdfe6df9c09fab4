//! Makes up a fleet. It is small, since faults hide in the order of events and not in their number.

use decant_core::{
    GuestId, HostId, VmId,
    machine::{Fence, MachineId},
    view::MigrationLimits,
};

use super::{Address, Guest, Host, Infra, Machine, Naming, Room, Run, Vm, World};
use crate::{
    agenda::{Agenda, HOUR, MINUTE, SECOND},
    terms::{INFRAS, PlainPolicy},
};

impl World {
    /// More VMIs than any fleet has.
    pub const AMPLE: usize = 100;

    pub fn random(agenda: &mut Agenda, faultless: bool) -> Self {
        let mut world = Self {
            faultless,
            ..Self::default()
        };
        for (infra, name) in INFRAS.iter().enumerate().take(agenda.pick(&[1, 1, 1, 2])) {
            let shows_hosts = agenda.percent(93) || faultless;
            world.infras.push(Infra {
                name: name.into(),
                limits: MigrationLimits {
                    per_cluster: agenda.pick(&[1, 2, 5]),
                    per_host: agenda.pick(&[1, 2]),
                },
                clears_marks: agenda.percent(85),
                shows_hosts,
                checks_room: shows_hosts && (faultless || agenda.percent(90)),
                broken: !faultless && agenda.percent(10),
            });
            for host in 0..agenda.rng.usize(2..5) {
                world.hosts.push(Host {
                    id: HostId {
                        infra: name.into(),
                        name: format!("host-{host}").into(),
                    },
                    infra,
                    capacity: Self::AMPLE,
                    ..Host::default()
                });
            }
        }
        for name in &["a", "b", "c"][..agenda.pick(&[1, 1, 1, 2, 2, 3])] {
            world.add_guest(name, agenda);
        }
        for _ in 0..agenda.pick(&[0, 0, 0, 2, 4]) {
            world.add_neighbour(agenda);
        }
        if agenda.percent(25) {
            for host in 0..world.hosts.len() {
                world.hosts[host].capacity = world.load(host) + agenda.pick(&[0, 0, 1, 2]);
            }
        }
        world.derive(agenda);
        world.changes.clear();
        world
    }

    fn add_guest(&mut self, name: &str, agenda: &mut Agenda) {
        let guest = self.guests.len();
        let id = GuestId {
            namespace: name.into(),
            name: "k8s".into(),
        };
        let members = agenda.pick(&[0, 0, 0, 1, 3, 3]);
        let capk = agenda.percent(40);
        // RKE2 and k3s can keep etcd on nodes that have no other role.
        let etcd_only = agenda.percent(20);
        let address = agenda.pick(&[Address::Kept, Address::Uncertain, Address::Changes]);
        let mut terms = PlainPolicy::random(agenda);
        if self.faultless && terms.replaces_first {
            terms.r#return = 15 * MINUTE;
        }
        self.guests.push(Guest {
            id: id.clone(),
            terms,
            nodes: Default::default(),
            deletes_nodes: agenda.percent(15),
            forged: false,
            quota_full: false,
            health_check: agenda.pick(&[None, Some(2 * MINUTE), Some(5 * MINUTE)]),
            kubeadm: capk && !etcd_only,
            paused: false,
        });

        let fence = agenda.pick(&[
            Fence::InForce,
            Fence::InForce,
            Fence::InForce,
            Fence::Absent,
        ]);
        let first = self.vms.len();
        for index in 0..members + agenda.rng.usize(1..4) {
            // Lower hosts are fuller, and are drained first.
            let host = agenda.rng.usize(..self.hosts.len());
            let host = if agenda.percent(35) { 0 } else { host };
            let etcd = index < members;
            let name = format!("{name}{index}");
            let naming = match agenda.rng.u8(..100) {
                0..3 => Naming::Nothing,
                3..6 => Naming::Twice,
                6..14 => Naming::Annotation,
                14..24 => Naming::Hostname,
                24..45 => Naming::Name,
                _ => Naming::ProviderId,
            };
            let run = match agenda.rng.u8(..100) {
                0..3 if !capk => Run::Bare,
                0..35 => Run::Manual,
                _ => Run::Always,
            };
            let pinned = agenda.percent(8).then_some(host);
            let vm = Vm {
                id: VmId {
                    infra: self.hosts[host].id.infra.clone(),
                    namespace: id.namespace.clone(),
                    name: name.as_str().into(),
                },
                infra: self.hosts[host].infra,
                guest,
                labelled: true,
                neighbour: false,
                seat: self.vms.len(),
                retired: false,
                control_plane: if etcd_only {
                    !etcd && members == 3 && !capk
                } else {
                    etcd
                },
                etcd,
                etcd_dead: false,
                address,
                node: Some(match naming {
                    Naming::Name => name.as_str().into(),
                    _ => format!("node-{name}").into(),
                }),
                naming,
                run,
                stopped: false,
                removed: false,
                start_requested: false,
                migratable: agenda.percent(55),
                hotplug: agenda.percent(12),
                busy: !self.faultless && agenda.percent(12),
                migration_timeout: agenda.pick(&[150 * SECOND, 150 * SECOND, 20 * MINUTE]),
                changing_volumes: false,
                room: Room::Unchecked,
                restarting: false,
                pinned,
                disks_missing: agenda.percent(2),
                ephemeral: capk && agenda.percent(25),
                rejoins: self.faultless || agenda.percent(95),
                vmi: None,
                vmims: Vec::new(),
                machine_id: capk.then(|| MachineId {
                    namespace: id.namespace.clone(),
                    name: name.as_str().into(),
                }),
                machine: capk.then(|| Machine::new(-HOUR, fence)),
                capk_cordoned: false,
            };
            self.add_running(vm, host, agenda);
        }
        if agenda.percent(25) {
            self.add_decoy(guest, self.hosts[0].id.name.as_str().into(), "", agenda);
        }
        if agenda.percent(8) {
            // Its name and labels are those of one of the guest's own VMs.
            let mut intruder = self.vms[first].clone();
            intruder.id.namespace = format!("not-{name}").into();
            intruder.node = None;
            intruder.machine = None;
            intruder.migratable = false;
            intruder.etcd = false;
            // No guest misses it.
            intruder.seat = self.vms.len();
            intruder.retired = true;
            if let Some(host) = intruder.vmi.as_ref().and_then(|vmi| vmi.host) {
                self.add_running(intruder, host, agenda);
            }
        }
    }

    fn add_neighbour(&mut self, agenda: &mut Agenda) {
        let seat = self.vms.len();
        let neighbour = Vm {
            id: VmId {
                infra: self.infras[0].name.clone(),
                namespace: "other".into(),
                name: format!("vm{seat}").into(),
            },
            infra: 0,
            labelled: false,
            neighbour: true,
            seat,
            retired: true,
            control_plane: false,
            etcd: false,
            node: None,
            naming: Naming::Nothing,
            run: Run::Always,
            migratable: true,
            hotplug: false,
            pinned: None,
            disks_missing: false,
            machine_id: None,
            machine: None,
            ..self.vms[0].clone()
        };
        self.add_running(neighbour, agenda.pick(&[0, 0, 1]), agenda);
    }

    fn add_running(&mut self, new: Vm, host: usize, agenda: &mut Agenda) {
        let vm = self.vms.len();
        self.vms.push(new);
        self.new_vmi(vm, agenda);
        self.edit_vmi(vm, |vmi| (vmi.host, vmi.ready) = (Some(host), true));
        self.register(vm, agenda);
        let Vm { id, guest, .. } = &self.vms[vm];
        if self.vms[vm].naming == Naming::Twice {
            let provider = format!("kubevirt://{id}");
            self.add_decoy(*guest, format!("copy-{vm}").into(), &provider, agenda);
        }
    }
}
