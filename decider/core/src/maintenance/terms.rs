//! Reading a maintenance's spec, and fixing its set of hosts.

use std::collections::BTreeSet;

use imbl::OrdMap;
use jiff::SignedDuration;

use super::{MOST_HOSTS, Spec};
use crate::{
    HostName,
    policy::{Budget, parse_duration},
    view::Host,
};

impl Spec {
    /// What is wrong with it, naming the field.
    pub fn problem(&self) -> Option<String> {
        let hosts = match (&self.hosts, &self.host_selector) {
            (Some(_), Some(_)) | (None, None) => Some("give either hosts or hostSelector".into()),
            (None, Some(selector)) => selector.problem(),
            (Some(_), None) => None,
        };
        hosts.or(self.places(1).err()).or(self.time_limit().err())
    }

    /// How many of so many hosts may be out of service.
    pub fn places(&self, hosts: usize) -> Result<usize, String> {
        let Some(text) = &self.max_parallel else {
            return Ok(1);
        };
        let budget = Budget::parse(&text.0.to_string());
        Ok(budget.map_err(|it| format!("maxParallel: {it}"))?.of(hosts))
    }

    pub fn time_limit(&self) -> Result<Option<SignedDuration>, String> {
        let Some(text) = &self.within else {
            return Ok(None);
        };
        match parse_duration(&text.0.to_string()) {
            Ok(SignedDuration::ZERO) => Err("within: it cannot be zero".to_owned()),
            Ok(limit) => Ok(Some(limit)),
            Err(problem) => Err(format!("within: {problem}")),
        }
    }

    /// A name that fits no host is a typo, so nothing starts on the rest either.
    pub(crate) fn select(
        &self,
        hosts: &OrdMap<HostName, Host>,
    ) -> Result<BTreeSet<HostName>, String> {
        let named = self.hosts.iter().flatten();
        if let Some(unknown) = named.clone().find(|it| !hosts.contains_key(*it)) {
            return Err(format!("there is no host {unknown}"));
        }
        let fits = |host: &Host| self.host_selector.iter().any(|it| it.fits(&host.labels));
        let selected = hosts.iter().filter(|(_, host)| fits(host));
        let all: BTreeSet<_> = named
            .chain(selected.map(|(name, _)| name))
            .cloned()
            .collect();
        match all.len() {
            0 => Err("hostSelector fits no host".to_owned()),
            1..=MOST_HOSTS => Ok(all),
            count => Err(format!(
                "hostSelector fits {count} hosts, and the limit is {MOST_HOSTS}"
            )),
        }
    }
}
