//! A host's Node, and the DaemonSet that patches and reboots a host that has our label.

use decant_core::view::{self, HostMark};

use super::{Change, Event, Host, World};
use crate::agenda::{Agenda, MINUTE, SECOND, emit};

impl Host {
    pub fn show(&self) -> view::Host {
        view::Host {
            cordoned: self.cordoned,
            down: self.down,
            boot_id: self.boots.to_string(),
            mark: self.mark.clone(),
            ..view::Host::default()
        }
    }

    /// The label, and the annotation that names the present boot.
    pub fn is_due(&self) -> bool {
        self.signalled_boot == Some(self.boots)
    }
}

impl World {
    /// The infra actuator's one conditional write.
    pub fn write_host(
        &mut self,
        host: usize,
        mark: Option<HostMark>,
        cordoned: bool,
        agenda: &mut Agenda,
    ) {
        let it = &mut self.hosts[host];
        let signalled = mark.iter().any(|it| it.signalled);
        it.signalled_boot = it.signalled_boot.or(Some(it.boots)).filter(|_| signalled);
        it.mark = mark;
        if it.is_due() {
            agenda.after(SECOND..2 * MINUTE, Event::Reboot(host));
        }
        if cordoned {
            it.cordoned = true;
            self.changed(Change::Host(host));
        } else {
            self.uncordon(host, agenda);
        }
    }

    pub(super) fn reboot(&mut self, host: usize, agenda: &mut Agenda) {
        let it = &mut self.hosts[host];
        if it.is_due() && !it.down {
            emit!(agenda, "{} reboots", it.id);
            agenda.count("host rebooted");
            it.down = true;
            it.rebooting = true;
            self.changed(Change::Host(host));
            if self.faultless || agenda.percent(90) {
                agenda.after(SECOND..5 * MINUTE, Event::HostUp(host));
            }
        }
    }

    pub fn fail_host(&mut self, host: usize) {
        self.hosts[host].down = true;
        self.changed(Change::Host(host));
    }

    pub fn host_up(&mut self, host: usize, agenda: &mut Agenda) {
        let it = &mut self.hosts[host];
        if std::mem::take(&mut it.down) {
            emit!(agenda, "{} is up", it.id);
            it.boots += u32::from(std::mem::take(&mut it.rebooting));
            agenda.after(SECOND..MINUTE, Event::Reboot(host));
            self.changed(Change::Host(host));
            self.reschedule(agenda);
        }
    }

    pub fn vms_on(&self, host: usize) -> impl Iterator<Item = usize> + Clone {
        let runs = move |&vm: &usize| {
            self.vms[vm]
                .vmi
                .iter()
                .any(|it| it.host == Some(host) && !it.finished)
        };
        (0..self.vms.len()).filter(runs)
    }
}
