//! From what a person typed to what they meant. A name that fits several things is never guessed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use decant_core::{
    Core, GuestId, HostId, InfraName, VmId,
    maintenance::{Maintenance, Spec},
    record::Record,
};
use decant_runtime::text;
use tonic::{Code, Status};

const SUGGESTIONS: usize = 3;
const CHOICES: usize = 8;
/// Below this, a name has too little in common with what was typed to be worth showing.
const LIKENESS: f64 = 0.5;

pub fn host(core: &Core, typed: &str) -> Result<HostId, Status> {
    pick(
        "host",
        typed,
        core.hosts()
            .into_iter()
            .map(|host| (host.to_string(), host)),
    )
    .map_err(|status| unless_unseen(core, typed, status))
}

/// What is not found may be in an infra cluster that cannot be seen (invariant 11).
pub fn unless_unseen(core: &Core, typed: &str, status: Status) -> Status {
    let infras = core.infras();
    let is_away = |infra: &&InfraName| {
        let any_host = HostId {
            infra: (*infra).clone(),
            name: "".into(),
        };
        core.host(&any_host).stale
    };
    let away: Vec<_> = infras.iter().copied().filter(is_away).collect();
    if status.code() != Code::NotFound || (away.is_empty() && !infras.is_empty()) {
        return status;
    }
    let why = match away.is_empty() {
        true => "no infra actuator has reported yet".to_owned(),
        false => format!(
            "the actuator of {} is away",
            list(away.iter().map(|infra| infra.as_str()), CHOICES)
        ),
    };
    Status::unavailable(format!(
        "{why}, so it is not known whether there is a {:?}; see `decant agents`",
        text::line(typed)
    ))
}

/// Like [`host`] for each, without going through all the hosts for each.
pub fn hosts(core: &Core, typed: &[String]) -> Result<BTreeSet<HostId>, Status> {
    let all = core.hosts();
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for host in &all {
        by_name.entry(host.name.as_str()).or_default().push(host);
    }
    let find = |typed: &String| {
        let name = typed.rsplit('/').next().unwrap_or_default();
        let namesakes = by_name.get(name).into_iter().flatten();
        let paths = namesakes.map(|&host| (host.to_string(), host.clone()));
        // The error suggests names from among all the hosts.
        pick("host", typed, paths).or_else(|_| host(core, typed))
    };
    typed.iter().map(find).collect()
}

pub fn infra(core: &Core, typed: &str) -> Result<InfraName, Status> {
    let infras = core.infras();
    match (typed, infras.first()) {
        ("", Some(only)) if infras.len() == 1 => Ok(InfraName::clone(only)),
        ("", Some(_)) => Err(Status::invalid_argument(format!(
            "name one of the infra clusters: {}",
            list(infras.iter().map(|infra| infra.as_str()), CHOICES)
        ))),
        _ => pick(
            "infra cluster",
            typed,
            infras
                .into_iter()
                .map(|infra| (infra.to_string(), infra.clone())),
        ),
    }
}

/// Replaces the typed names of a spec by those of the hosts that they mean, all of one infra cluster.
pub fn resolve_hosts(core: &Core, spec: &mut Spec) -> Result<(), Status> {
    if let Some(typed) = &spec.infra {
        spec.infra =
            Some(infra(core, typed.as_str()).map_err(|status| unless_unseen(core, "", status))?);
    }
    let Some(names) = &mut spec.hosts else {
        return Ok(());
    };
    let qualify = |name: &decant_core::HostName| match &spec.infra {
        Some(infra) if !name.as_str().contains('/') => format!("{infra}/{name}"),
        _ => name.to_string(),
    };
    let found = hosts(core, &names.iter().map(qualify).collect::<Vec<_>>())?;
    let infras: BTreeSet<_> = found
        .iter()
        .map(|it| &it.infra)
        .chain(&spec.infra)
        .collect();
    if infras.len() > 1 {
        return Err(Status::invalid_argument(
            "the hosts of a maintenance must be of one infra cluster",
        ));
    }
    spec.infra = infras.first().map(|it| InfraName::clone(it));
    *names = found.into_iter().map(|it| it.name).collect();
    Ok(())
}

/// Without a name, it is the only one that `is_meant` picks.
pub fn maintenance(
    core: &Core,
    typed: &str,
    is_meant: impl Fn(&Maintenance) -> bool,
) -> Result<Arc<Maintenance>, Status> {
    let meant: Vec<_> = core.maintenances().filter(|it| is_meant(it)).collect();
    match (typed, &meant[..]) {
        _ if core.maintenances().next().is_none() => {
            Err(Status::not_found("there is no maintenance"))
        }
        ("", []) => Err(Status::not_found(
            "no maintenance that is under way fits; see `decant maintenance status`",
        )),
        ("", [only]) => Ok(Arc::clone(only)),
        ("", _) => Err(Status::invalid_argument(format!(
            "name one of the maintenances: {}",
            list(meant.iter().map(|it| it.name.as_str()), CHOICES)
        ))),
        _ => pick(
            "maintenance",
            typed,
            core.maintenances()
                .map(|it| (it.name.to_string(), it.clone())),
        ),
    }
}

pub fn guest(core: &Core, typed: &str) -> Result<GuestId, Status> {
    let guests = core.known_guests().into_iter();
    pick(
        "guest",
        typed,
        guests.map(|it| (it.to_string(), it.clone())),
    )
}

/// An evacuation by its name, or the latest of a VM, one that has not ended before any that has.
pub fn evacuation<'a>(core: &'a Core, typed: &str) -> Result<&'a Record, Status> {
    if let Some(record) = core.record(&typed.into()) {
        return Ok(record);
    }
    let vms: BTreeSet<VmId> = core
        .vms()
        .cloned()
        .chain(core.records().map(|record| record.spec.vm()))
        .collect();
    let vm = pick(
        "VM",
        typed,
        vms.into_iter().map(|vm| (format!("{}/{vm}", vm.infra), vm)),
    )
    .map_err(|status| unless_unseen(core, typed, status))?;
    let records = core.records().filter(|record| record.spec.vm() == vm);
    let latest = records.max_by_key(|record| (record.is_active(), record.spec.attempt));
    latest.ok_or_else(|| {
        Status::not_found(format!(
            "VM {vm} has no evacuation on record: it has not been marked, or is not Decant's"
        ))
    })
}

/// The one whose path ends in the parts of `typed`.
fn pick<T>(what: &str, typed: &str, paths: impl Iterator<Item = (String, T)>) -> Result<T, Status> {
    let typed = text::clean(typed, 600);
    let parts = typed.matches('/').count();
    let tail = |path: &str| {
        path.rmatch_indices('/')
            .nth(parts)
            .map_or(path, |(at, _)| &path[at + 1..])
            .to_owned()
    };
    let (mut fitting, others): (Vec<_>, Vec<_>) = paths.partition(|(path, _)| tail(path) == typed);
    if fitting.len() > 1 {
        let choices = list(fitting.iter().map(|(path, _)| path.as_str()), CHOICES);
        return Err(Status::invalid_argument(format!(
            "{typed:?} fits more than one {what}; name one of {choices}"
        )));
    }
    fitting.pop().map(|(_, found)| found).ok_or_else(|| {
        let names: BTreeSet<_> = others.iter().map(|(path, _)| tail(path)).collect();
        let mut near: Vec<_> = names
            .iter()
            .map(|name| (strsim::jaro_winkler(name, &typed), name.as_str()))
            .filter(|(likeness, _)| *likeness > LIKENESS)
            .collect();
        near.sort_by(|a, b| b.0.total_cmp(&a.0));
        let hint = match (near.is_empty(), names.is_empty()) {
            (false, _) => format!(
                "the nearest are {}",
                list(
                    near.iter().take(SUGGESTIONS).map(|(_, name)| *name),
                    SUGGESTIONS
                )
            ),
            (true, false) => format!(
                "there are {}",
                list(names.iter().map(String::as_str), CHOICES)
            ),
            (true, true) => "no infra actuator has reported any".to_owned(),
        };
        Status::not_found(format!("there is no {what} {typed:?}; {hint}"))
    })
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a str>, most: usize) -> String {
    let more = names.len().saturating_sub(most);
    let shown = names.take(most).collect::<Vec<_>>().join(", ");
    if more > 0 {
        format!("{shown} and {more} more")
    } else {
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(typed: &str) -> Result<&'static str, (Code, String)> {
        let hosts = ["east/host-1", "east/host-2", "west/host-2", "west/storage"];
        pick(
            "host",
            typed,
            hosts.into_iter().map(|path| (path.to_owned(), path)),
        )
        .map_err(|status| (status.code(), status.message().to_owned()))
    }

    #[test]
    fn a_name_in_two_infra_clusters_is_never_guessed() {
        assert_eq!(host("host-1"), Ok("east/host-1"));
        assert_eq!(host("west/host-2"), Ok("west/host-2"));
        let expected = r#""host-2" fits more than one host; name one of east/host-2, west/host-2"#;
        assert_eq!(
            host("host-2"),
            Err((Code::InvalidArgument, expected.to_owned()))
        );
    }

    #[test]
    fn an_unknown_name_gets_the_nearest() {
        let (code, message) = host("storge").unwrap_err();
        assert_eq!(code, Code::NotFound);
        assert!(message.contains("the nearest are storage"), "{message}");
        assert_eq!(host("ost-1").unwrap_err().0, Code::NotFound);
    }
}
