//! A copy of the cluster on which to try placements.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{
    Demand, Pods,
    peers::{Domains, Groups},
};
use crate::{
    objects::{Host, Pod, Resources, Symbol, Taint},
    preflight::Hosts,
};

/// Why a host cannot take a pod. The first that applies is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unfit {
    Selector,
    Volumes,
    Drained,
    Taint,
    Affinity,
    AntiAffinity,
    Repelled,
    Spread,
}

/// A host on the board.
#[derive(Clone)]
pub struct Place {
    pub id: Symbol,
    pub host: Arc<Host>,
    /// A plan supposes that it is being drained.
    leaving: bool,
    /// The share of its CPU plus the share of its memory that is free.
    emptiness: f64,
    /// Something has been placed on it that is not there yet.
    booked: bool,
}

pub struct Board {
    pub(super) places: Vec<Place>,
    pub(super) index: Arc<HashMap<Symbol, usize>>,
    pub(super) pods: Pods,
    pub(super) groups: Groups,
    pub(super) domains: Domains,
    /// What selectors, volumes, drains and taints say of each host, for each set of such rules.
    by_host_rules: HashMap<Symbol, Vec<Option<Unfit>>>,
    /// Which hosts have each set of requests free, until something is placed.
    by_requests: HashMap<Resources, Vec<bool>>,
}

impl Place {
    /// Includes the taint that a cordon is about to bring.
    pub fn is_tolerated(&self, demand: &Demand) -> bool {
        let placement = &demand.pod.shape.placement;
        (!self.leaving || placement.tolerates(&Taint::cordon()))
            && self
                .host
                .taints
                .iter()
                .all(|taint| placement.tolerates(taint))
    }

    fn unfit(&self, demand: &Demand) -> Option<Unfit> {
        let (host, placement) = (&self.host, &demand.pod.shape.placement);
        let mut selectors = (placement.selector.iter())
            .chain(&placement.affinity)
            .chain(&demand.selectors);
        if !selectors.all(|selector| selector.allows(&host.name, host)) {
            Some(Unfit::Selector)
        } else if !demand
            .volumes
            .iter()
            .all(|volume| volume.allows(&host.name, host))
        {
            Some(Unfit::Volumes)
        } else if self.leaving || host.is_drained() {
            Some(Unfit::Drained)
        } else if !self.is_tolerated(demand) {
            Some(Unfit::Taint)
        } else {
            None
        }
    }
}

impl Board {
    pub fn new(hosts: &Hosts, pods: Pods, leaving: impl Fn(&str) -> bool) -> Self {
        let place = |host: &Arc<Host>| Place {
            id: Symbol::of(&host.name),
            host: host.clone(),
            leaving: leaving(&host.name),
            emptiness: 0.0,
            booked: false,
        };
        let places: Vec<_> = hosts.values().map(place).collect();
        let mut board = Self {
            index: Arc::new(places.iter().map(|place| place.id).zip(0..).collect()),
            places,
            pods,
            groups: Groups::default(),
            domains: Domains::default(),
            by_host_rules: HashMap::new(),
            by_requests: HashMap::new(),
        };
        (0..board.places.len()).for_each(|place| board.measure(place));
        board
    }

    /// A copy on which to place `demands`, with one more host leaving. What they need worked out
    /// is kept here too, for the next fork.
    pub fn fork<'a>(&mut self, leaving: Symbol, demands: impl Iterator<Item = &'a Demand>) -> Self {
        let mut fork = Self {
            places: self.places.clone(),
            index: self.index.clone(),
            pods: self.pods.clone(),
            groups: Groups::default(),
            domains: Domains::default(),
            by_host_rules: HashMap::new(),
            by_requests: HashMap::new(),
        };
        let leaving = self.index.get(&leaving).copied();
        if let Some(place) = leaving {
            fork.places[place].leaving = true;
        }
        for demand in demands {
            fork.by_host_rules
                .entry(host_rules(demand))
                .or_insert_with(|| {
                    let mut unfit = self.by_host_rules(demand);
                    if let Some(place) = leaving {
                        unfit[place] = fork.places[place].unfit(demand);
                    }
                    unfit
                });
            self.groups.share(&self.pods, demand, &mut fork.groups);
        }
        fork
    }

    /// Moves a VM to a host, or says what is lacking. Like the scheduler it takes the emptiest,
    /// unless `preferred` will do.
    pub fn place(&mut self, demand: &Demand, preferred: Option<Symbol>) -> Result<Symbol, String> {
        let replaced = self.take(demand);
        let unfit = self.survey(demand);
        let fits = |place: usize| self.fits(demand, &unfit, place);
        let emptiest = || {
            let mut best = None::<usize>;
            for (index, place) in self.places.iter().enumerate() {
                if best.is_none_or(|best| place.emptiness > self.places[best].emptiness)
                    && fits(index)
                {
                    best = Some(index);
                }
            }
            best
        };
        let preferred = preferred.and_then(|host| self.index.get(&host).copied());
        let Some(chosen) = preferred.filter(|place| fits(*place)).or_else(emptiest) else {
            let lack = self.explain(demand, &unfit);
            replaced.into_iter().for_each(|pod| self.put(pod));
            return Err(lack);
        };
        self.by_requests.clear();
        self.places[chosen].booked = true;
        let host = self.places[chosen].id;
        self.put(Arc::new(Pod {
            host: Some(host),
            ..demand.pod.clone()
        }));
        Ok(host)
    }

    /// Every host that could take it now, or what is lacking. Nothing moves.
    pub fn candidates(&mut self, demand: &Demand) -> Result<Vec<usize>, String> {
        let requests = &demand.pod.shape.requests;
        if !self.by_requests.contains_key(requests) {
            let has_all = |place| self.short_of(demand, place).next().is_none();
            let roomy = (0..self.places.len()).map(has_all).collect();
            self.by_requests.insert(requests.clone(), roomy);
        }
        let replaced = self.take(demand);
        let unfit = self.survey(demand);
        let roomy = self.large_enough(demand, &replaced);
        let fits = |place: &usize| {
            roomy[*place]
                && unfit[*place].is_none()
                && demand.leaves != Some(self.places[*place].id)
        };
        let all: Vec<_> = (0..self.places.len()).filter(fits).collect();
        let result = if all.is_empty() {
            Err(self.explain(demand, &unfit))
        } else {
            Ok(all)
        };
        replaced.into_iter().for_each(|pod| self.put(pod));
        result
    }

    /// Whether each host has all that it requests. Hundreds of VMs may be on their way, in a few
    /// sizes, so each size is measured once, and again only where the VM's own pods have made room.
    fn large_enough(&self, demand: &Demand, replaced: &[Arc<Pod>]) -> Vec<bool> {
        let requests = &demand.pod.shape.requests;
        let has_all = |place| self.short_of(demand, place).next().is_none();
        let freed = replaced.iter().filter_map(|pod| self.index.get(&pod.host?));
        let mut roomy = self.by_requests[requests].clone();
        freed.for_each(|place| roomy[*place] = has_all(*place));
        roomy
    }

    /// The pods that wait for the scheduler, but for those that no host is large enough for. A full
    /// cluster may have thousands of those, in a few shapes.
    pub fn waiting_pods(&mut self) -> Vec<Demand> {
        let mut hopeful = HashMap::new();
        let pods = self.pods.clone();
        let waiting = pods.wanting_room().filter(|pod| {
            *hopeful.entry(Arc::as_ptr(&pod.shape)).or_insert_with(|| {
                let demand = Demand::of_pod(pod);
                let unfit = self.by_host_rules(&demand);
                (0..unfit.len()).any(|place| self.fits(&demand, &unfit, place))
            })
        });
        waiting.map(|pod| Demand::of_pod(pod)).collect()
    }

    pub(super) fn free(&self, place: usize, resource: &str) -> i64 {
        let Place { id, host, .. } = &self.places[place];
        (host.allocatable.get(resource)).saturating_sub(self.pods.requested(*id, resource))
    }

    fn short_of<'a>(&self, demand: &'a Demand, place: usize) -> impl Iterator<Item = &'a str> {
        let requests = demand.pod.shape.requests.iter();
        requests
            .filter(move |(name, amount)| *amount > self.free(place, name))
            .map(|(name, _)| name)
    }

    fn fits(&self, demand: &Demand, unfit: &[Option<Unfit>], place: usize) -> bool {
        unfit[place].is_none()
            && demand.leaves != Some(self.places[place].id)
            && self.short_of(demand, place).next().is_none()
    }

    fn by_host_rules(&mut self, demand: &Demand) -> Vec<Option<Unfit>> {
        let judge = || {
            self.places
                .iter()
                .map(|place| place.unfit(demand))
                .collect()
        };
        self.by_host_rules
            .entry(host_rules(demand))
            .or_insert_with(judge)
            .clone()
    }

    /// What every rule but the requests says of each host.
    fn survey(&mut self, demand: &Demand) -> Vec<Option<Unfit>> {
        let mut unfit = self.by_host_rules(demand);
        self.apply_peer_rules(demand, &mut unfit);
        unfit
    }

    fn take(&mut self, demand: &Demand) -> Vec<Arc<Pod>> {
        let pods: Vec<_> = demand
            .replaces
            .iter()
            .filter_map(|key| self.pods.remove(key))
            .collect();
        pods.iter().for_each(|pod| self.recount(pod, -1));
        pods
    }

    fn put(&mut self, pod: Arc<Pod>) {
        self.pods.insert(pod.clone());
        self.recount(&pod, 1);
    }

    fn recount(&mut self, pod: &Pod, change: i64) {
        self.groups.recount(&self.pods, pod, change);
        if let Some(place) = pod.host.and_then(|host| self.index.get(&host)) {
            self.measure(*place);
        }
    }

    fn measure(&mut self, place: usize) {
        let all = &self.places[place].host.allocatable;
        let share = |name| self.free(place, name) as f64 / all.get(name).max(1) as f64;
        self.places[place].emptiness = share("cpu") + share("memory");
    }

    fn explain(&self, demand: &Demand, unfit: &[Option<Unfit>]) -> String {
        let (mut ruled_out, mut short) = (BTreeMap::new(), BTreeMap::new());
        let mut booked = false;
        for (index, place) in self.places.iter().enumerate() {
            if demand.leaves == Some(place.id) {
                continue;
            }
            match unfit[index] {
                Some(unfit) => *ruled_out.entry(unfit).or_insert(0) += 1,
                None => self
                    .short_of(demand, index)
                    .for_each(|name| *short.entry(name).or_insert(0) += 1),
            }
            booked |= place.booked && unfit[index].is_none_or(|unfit| unfit > Unfit::Taint);
        }
        // Hosts that were never meant for it are no news, unless there are no others.
        if ruled_out.len() + short.len() > 1 {
            ruled_out.remove(&Unfit::Selector);
        }
        let requests = &demand.pod.shape.requests;
        let short = short.into_iter().map(|(name, hosts)| match name {
            "pods" => format!("{hosts} at the limit of pods"),
            _ => format!(
                "{hosts} short of {name} (it needs {})",
                requests.describe(name)
            ),
        });
        let ruled_out = ruled_out
            .into_iter()
            .map(|(unfit, hosts)| format!("{hosts} {}", unfit.words()));
        let causes = short.chain(ruled_out).collect::<Vec<_>>().join(", ");
        if causes.is_empty() {
            "there is no other host".to_owned()
        } else if booked {
            format!("no other host can take it after those that go before it: {causes}")
        } else {
            format!("no other host can take it: {causes}")
        }
    }
}

/// Stands for all of a demand that [`Place::unfit`] goes by.
fn host_rules(demand: &Demand) -> Symbol {
    let own = &demand.pod.shape.placement;
    Symbol::of((
        &own.selector,
        &own.affinity,
        &own.tolerations,
        &demand.selectors,
        &demand.volumes,
    ))
}

impl Unfit {
    fn words(self) -> &'static str {
        match self {
            Self::Selector => "ruled out by its node selector or affinity",
            Self::Volumes => "out of reach of its volumes",
            Self::Drained => "cordoned or being drained",
            Self::Taint => "with a taint that it does not tolerate",
            Self::Affinity => "ruled out by its pod affinity",
            Self::AntiAffinity => "ruled out by its pod anti-affinity",
            Self::Repelled => "ruled out by another pod's anti-affinity",
            Self::Spread => "ruled out by its topology spread",
        }
    }
}
