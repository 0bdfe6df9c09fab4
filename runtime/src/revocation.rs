//! Revoked identities, kept one to a line in the ConfigMap `decant-revoked` beside the decider.
//!
//! `guest/a/b` refuses every certificate of that identity. `guest/a/b before TIME` refuses those
//! that start before TIME: it is what remains once the identity has been enrolled again, so that a
//! stolen certificate stays dead.

use std::{collections::BTreeMap, fmt};

use anyhow::anyhow;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use tokio::sync::watch;

use crate::{
    http::Condition,
    identity::Identity,
    k8s::{self, Event, Watch},
    pki::Certificate,
};

const CONFIG_MAP: &str = "decant-revoked";
const KEY: &str = "identities";

/// For each identity, the start of its first good certificate, if it has any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Revoked(BTreeMap<Identity, Option<Timestamp>>);

impl Revoked {
    pub fn refuses(&self, certificate: &Certificate) -> bool {
        let entry = self.0.get(&certificate.identity);
        entry.is_some_and(|before| before.is_none_or(|before| certificate.not_before < before))
    }

    /// Whether every certificate of `identity` is refused.
    pub fn bars(&self, identity: &Identity) -> bool {
        self.0.get(identity) == Some(&None)
    }

    pub fn revoke(&mut self, identity: Identity) {
        self.0.insert(identity, None);
    }

    /// Admits `certificate` and later ones of its identity, if that was revoked.
    pub fn admit(&mut self, certificate: &Certificate) {
        if self.refuses(certificate) {
            self.0
                .insert(certificate.identity.clone(), Some(certificate.not_before));
        }
    }

    /// A line with an unreadable time revokes its identity outright.
    fn parse(text: &str) -> Self {
        let mut revoked = Self::default();
        for line in text
            .lines()
            .map(str::trim)
            .filter(|l| !l.is_empty() && !l.starts_with('#'))
        {
            let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            let before = rest
                .trim()
                .strip_prefix("before")
                .and_then(|t| t.trim().parse().ok());
            match Identity::from_uri(name).unwrap_or_else(|| name.parse()) {
                Ok(identity) => {
                    // Of two lines for one identity, the stricter holds.
                    let entry = revoked.0.entry(identity).or_insert(before);
                    *entry = entry.zip(before).map(|(a, b)| a.max(b));
                }
                Err(error) => tracing::warn!(%error, "skipping a line of {CONFIG_MAP}"),
            }
        }
        revoked
    }

    fn of(map: &ConfigMap) -> Self {
        Self::parse(
            map.data
                .as_ref()
                .and_then(|data| data.get(KEY))
                .map_or("", String::as_str),
        )
    }
}

impl fmt::Display for Revoked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|(identity, before)| match before {
                Some(time) => writeln!(f, "{identity} before {time}"),
                None => writeln!(f, "{identity}"),
            })
    }
}

/// The stored list.
pub async fn read(client: &Client, namespace: &str) -> kube::Result<Revoked> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let map = k8s::call(api.get_opt(CONFIG_MAP)).await?;
    Ok(Revoked::of(&map.unwrap_or_default()))
}

/// Changes the stored list by compare-and-swap, and says whether that made a difference.
pub async fn update(
    client: &Client,
    namespace: &str,
    change: impl Fn(&mut Revoked),
) -> anyhow::Result<bool> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let failed = |error| {
        anyhow!(
            "cannot update the ConfigMap {namespace}/{CONFIG_MAP}: {}",
            k8s::describe(&error)
        )
    };
    loop {
        let mut map = k8s::call(api.get_opt(CONFIG_MAP))
            .await
            .map_err(failed)?
            .unwrap_or_default();
        let before = Revoked::of(&map);
        let mut after = before.clone();
        change(&mut after);
        if after == before {
            return Ok(false);
        }
        map.metadata.name = Some(CONFIG_MAP.into());
        map.data
            .get_or_insert_default()
            .insert(KEY.into(), after.to_string());
        let written = match map.metadata.resource_version {
            Some(_) => k8s::call(api.replace(CONFIG_MAP, &PostParams::default(), &map)).await,
            None => k8s::call(api.create(&PostParams::default(), &map)).await,
        };
        match written {
            Ok(_) => return Ok(true),
            Err(error) if k8s::code(&error) == Some(409) => {}
            Err(error) => return Err(failed(error)),
        }
    }
}

/// Follows the stored list. Returns once it has been read, so nobody is admitted on a guess.
pub async fn follow(client: Client, namespace: &str, ready: Condition) -> watch::Receiver<Revoked> {
    let watch = Watch::of::<ConfigMap>(client, Some(namespace)).named(CONFIG_MAP);
    let mut events = watch.reporting(ready).stream::<ConfigMap>();
    let (sender, receiver) = watch::channel(Revoked::default());
    let apply = move |event| match event {
        Event::Applied(_, map) => drop(sender.send_replace(Revoked::of(&map))),
        Event::Deleted(_) => drop(sender.send_replace(Revoked::default())),
        _ => {}
    };
    while let Some(event) = events
        .next()
        .await
        .filter(|event| *event != Event::Complete)
    {
        apply(event);
    }
    tokio::spawn(events.map(apply).collect::<()>());
    receiver
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn certificate(identity: &str, start: i64) -> Certificate {
        Certificate {
            identity: identity.parse().unwrap(),
            not_before: Timestamp::from_second(start).unwrap(),
            not_after: Timestamp::MAX,
            built_in: true,
        }
    }

    #[test]
    fn enrolling_again_does_not_revive_a_stolen_certificate() {
        let (stolen, fresh) = (certificate("guest/a/b", 10), certificate("guest/a/b", 20));
        let mut revoked = Revoked::parse("guest/a/b");
        assert!(revoked.refuses(&stolen) && revoked.refuses(&fresh));
        assert!(!revoked.refuses(&certificate("guest/a/c", 10)));
        revoked.admit(&fresh);
        assert!(revoked.refuses(&stolen) && !revoked.refuses(&fresh));
    }

    #[test]
    fn a_damaged_line_never_lifts_a_revocation() {
        let text = "nonsense\nviewer/a before soon\nviewer/b\nviewer/b before 1970-01-01T00:00:00Z";
        assert_eq!(Revoked::parse(text).to_string(), "viewer/a\nviewer/b\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_list_means_the_same_once_it_is_written_back(
            text in "((viewer/[ab]|guests/\\*/a|.{0,5})( before 202[0-9]-[01][0-9]-01T00:00:00Z| .{0,5})?\n){0,6}",
        ) {
            let revoked = Revoked::parse(&text);
            prop_assert_eq!(Revoked::parse(&revoked.to_string()), revoked);
        }
    }
}
