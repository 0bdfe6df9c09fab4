//! `decant status`: what is left on each host, and whether it may be rebooted.

use decant_proto::v1::{HostStatus, ListHostsRequest, ListHostsResponse};
use jiff::Timestamp;

use crate::{
    args::OneGuest,
    decider::Decider,
    failure::Result,
    policy::known_guest,
    progress,
    screen::{Line, Screen, Table, Tone},
    words,
};

pub async fn run(
    decider: &Decider,
    screen: &Screen,
    host: Option<String>,
    only: OneGuest,
) -> Result {
    let guest = known_guest(decider, only).await?;
    let mut answer = fetch(decider, host.as_deref().unwrap_or_default()).await?;
    let now = words::now(answer.now);
    if let Some(guest) = guest {
        // Whether a host is clear stays a matter of all its VMs.
        answer.hosts.retain_mut(|it| {
            it.evacuations.retain(|e| e.guest == guest);
            host.is_some() || !it.evacuations.is_empty()
        });
        return screen.show("ListHostsResponse", &answer, || {
            of_guest(&guest, &answer.hosts, now, screen)
        });
    }
    screen.show("ListHostsResponse", &answer, || {
        match (&host, &answer.hosts[..]) {
            (Some(_), [host]) => one(host, now, screen),
            (_, []) => screen.paragraph(
                "No hosts are known. `decant agents` shows whether an infra actuator is connected.",
            ),
            (_, hosts) => all(hosts, screen),
        }
    })
}

pub async fn fetch(decider: &Decider, host: &str) -> Result<ListHostsResponse> {
    let request = ListHostsRequest { host: host.into() };
    decider
        .ask(request, async |mut api, r| api.list_hosts(r).await)
        .await
}

pub fn all(hosts: &[HostStatus], screen: &Screen) -> Vec<Line> {
    let infras = screen.wide || words::differ(hosts.iter().map(|host| &host.infra));
    let columns = ["HOST", "CORDONED", "CLEAR", "VMS", "OTHER VMS"].map(|header| (header, true));
    let mut table = Table::new(
        &[&[("INFRA", infras)], &columns[..]].concat(),
        "EVACUATIONS",
    );
    for host in hosts {
        let cordoned = match host.cordoned {
            Some(true) => Tone::Yellow.of("yes"),
            Some(false) => "no".into(),
            None => Tone::Dim.of("unknown"),
        };
        let clear = match (host.stale, host.clear) {
            (true, _) => Tone::Red.of("unknown"),
            (false, true) => Tone::Green.of("yes"),
            (false, false) => "no".into(),
        };
        let (vms, others) = (host.vm_count.to_string(), host.other_vm_count.to_string());
        table.row(
            [
                (&host.infra).into(),
                (&host.name).into(),
                cordoned,
                clear,
                vms.into(),
                others.into(),
            ],
            [
                progress::tally(&host.evacuations),
                Tone::Red.of(if host.stale {
                    "its infra actuator is away"
                } else {
                    ""
                }),
            ],
        );
    }
    table.lines(screen)
}

pub fn one(host: &HostStatus, now: Timestamp, screen: &Screen) -> Vec<Line> {
    let mut lines = screen.paragraph(verdict(host));
    if !host.evacuations.is_empty() {
        lines.push(Line::default());
        lines.extend(progress::table(&host.evacuations, now, screen));
    }
    let is_evacuating = |vm| host.evacuations.iter().any(|e| e.vm.as_ref() == Some(vm));
    let unmarked = words::list(host.vms.iter().filter(|vm| !is_evacuating(vm)));
    let lists = [
        (Tone::Plain.of("Not being evacuated: "), unmarked),
        (
            Tone::Yellow.of("Other VMs still there: "),
            words::list(&host.other_vms),
        ),
    ];
    for (label, names) in lists.into_iter().filter(|(_, names)| !names.is_empty()) {
        lines.push(Line::default());
        lines.extend(screen.hang(label, names));
    }
    lines
}

fn of_guest(guest: &str, hosts: &[HostStatus], now: Timestamp, screen: &Screen) -> Vec<Line> {
    let verdicts = hosts
        .iter()
        .flat_map(|host| screen.paragraph(verdict(host)));
    let evacuations = hosts.iter().flat_map(|host| host.evacuations.clone());
    let evacuations: Vec<_> = evacuations.collect();
    let rest = if evacuations.is_empty() {
        screen.paragraph(format!("No VM of {guest} is being evacuated."))
    } else {
        [
            vec![Line::default()],
            progress::table(&evacuations, now, screen),
        ]
        .concat()
    };
    verdicts.chain(rest).collect()
}

/// One sentence that answers "may I reboot it now?".
pub fn verdict(host: &HostStatus) -> Line {
    let name = &host.name;
    if host.stale {
        let seen = format!(
            " The actuator of {} is away; it last saw {} of Decant's there.",
            host.infra,
            words::count(host.vm_count, "VM")
        );
        return Tone::Red
            .of(format!("What is on {name} is unknown."))
            .and(seen);
    }
    let mut line = match host.clear {
        true => Tone::Green
            .of(format!("{name} is clear:"))
            .and(" all of Decant's VMs are off it."),
        false => Tone::Yellow
            .of(format!("{name} is not clear:"))
            .and(format!(
                " it still has {} of Decant's.",
                words::count(host.vm_count, "VM")
            )),
    };
    if host.other_vm_count > 0 {
        line = line.and(format!(
            " It has {}.",
            words::count(host.other_vm_count, "other VM")
        ));
    }
    if host.cordoned == Some(false) {
        line = line.and(" It is not cordoned, so VMs may still arrive.");
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{self, at, screen, text};

    #[test]
    fn a_host_is_never_called_clear_on_a_stale_view() {
        let host = HostStatus {
            stale: true,
            vm_count: 0,
            ..samples::host("")
        };
        let shown = text(&one(&host, at(0), &screen(None)));
        assert!(
            shown.starts_with("What is on host-1 is unknown."),
            "{shown}"
        );
        assert!(text(&all(&[host], &screen(None))).contains("host-1  yes       unknown"));
    }

    #[test]
    fn every_vm_that_is_left_is_named() {
        let shown = text(&one(&samples::host("evicting"), at(60), &screen(None)));
        for part in [
            "team-a/gpu-1  Draining",
            "Not being evacuated: team-a/web-1\n",
            "Other VMs still there: other/desktop",
        ] {
            assert!(shown.contains(part), "{part}\n{shown}");
        }
    }
}
