//! Which watches can be trusted, and what their absence costs.

use std::collections::BTreeMap;

use decant_runtime::k8s::{Gap, Key};

use crate::feed::{Kind, Source};

/// The gap of each watch, if it has one.
pub struct Coverage(BTreeMap<Source, Option<Gap>>);

/// Whether the kinds that a check needs can be seen.
#[derive(Debug, PartialEq, Eq)]
pub enum Sight {
    Clear,
    /// The gap will pass, so the check waits.
    Awaited(String),
    /// A right is missing, so the check is left out.
    Denied(String),
}

impl Coverage {
    pub fn new(sources: Vec<Source>) -> Self {
        Self(
            sources
                .into_iter()
                .map(|source| (source, Some(Gap::Listing)))
                .collect(),
        )
    }

    pub fn set(&mut self, source: Source, gap: Option<Gap>) {
        self.0.insert(source, gap);
    }

    /// The gap in the watch that covers an object, or `None` if no watch does.
    pub fn of(&self, kind: Kind, key: &Key) -> Option<Option<&Gap>> {
        let gap = |namespace| self.0.get(&Source { kind, namespace });
        gap(None)
            .or_else(|| gap(Some(key.namespace.clone())))
            .map(Option::as_ref)
    }

    pub fn watches_vm(&self, key: &Key) -> bool {
        self.of(Kind::Vmi, key).is_some()
    }

    pub fn room(&self) -> Sight {
        let gaps = self
            .gaps()
            .filter(|(source, _)| source.kind == Kind::Host || source.kind.is_for_room());
        match gaps.min_by_key(|(_, gap)| !gap.is_absent()) {
            None => Sight::Clear,
            Some((source, gap)) if gap.is_absent() => {
                Sight::Denied(format!("no right to list and watch {source}"))
            }
            Some((source, gap)) => Sight::Awaited(format!("{source}: {gap}")),
        }
    }

    pub fn has_hosts(&self) -> bool {
        self.of(Kind::Host, &Key::default()) == Some(None)
    }

    fn gaps(&self) -> impl Iterator<Item = (&Source, &Gap)> {
        self.0
            .iter()
            .filter_map(|(source, gap)| Some((source, gap.as_ref()?)))
    }

    /// The gaps that have to be waited out.
    fn awaited(&self) -> impl Iterator<Item = (&Source, &Gap)> {
        self.gaps()
            .filter(|(source, gap)| !(source.kind.is_optional() && gap.is_absent()))
    }

    /// Why nothing may be decided. Storage and pods do not count, since a migration needs neither.
    pub fn partial(&self) -> Option<String> {
        let awaited = self
            .awaited()
            .filter(|(source, _)| !source.kind.is_storage() && !source.kind.is_for_room());
        let (source, gap) = awaited.min_by_key(|(_, gap)| **gap == Gap::Listing)?;
        let fix = match gap {
            Gap::NotInstalled => "; install KubeVirt, or point --kubeconfig at the infra cluster",
            Gap::Forbidden(_) => {
                "; grant list and watch, or name namespaces with --watch-namespace"
            }
            _ => "",
        };
        Some(format!("{source}: {gap}{fix}"))
    }

    pub fn has_storage(&self) -> bool {
        !self.awaited().any(|(source, _)| source.kind.is_storage())
    }

    /// One sentence for each feature that is off.
    pub fn limitations(&self, has_kubevirt: bool) -> Vec<String> {
        let mut lines = Vec::new();
        for (source, gap) in self.gaps() {
            let cost = match source.kind {
                Kind::Host => {
                    "cordons are not seen, so an uncordon cancels nothing and an old mark restarts \
                     nothing, and placement is checked only for a VM that names its host"
                }
                Kind::KubeVirt if !has_kubevirt => {
                    "migration limits come from the flags, and KubeVirt's version is unknown"
                }
                Kind::Claim => "a missing disk is not noticed before the drain",
                Kind::DataVolume => "golden images are judged by their PVCs alone",
                Kind::DataSource => {
                    "a golden image named by sourceRef is not checked before the drain"
                }
                Kind::Volume => "a VM that a local volume pins to its host is not recognised",
                Kind::Pod | Kind::Namespace => {
                    "room on other hosts is unchecked before a VM is taken down"
                }
                _ => continue,
            };
            match gap {
                Gap::NotInstalled => lines.push(format!("{source} are not installed: {cost}")),
                Gap::Forbidden(_) => {
                    lines.push(format!("no right to list and watch {source}: {cost}"))
                }
                Gap::Listing | Gap::Unreachable(_) => {}
            }
        }
        lines
    }
}
