//! The scheduler's plugins InterPodAffinity and PodTopologySpread, as filters. See
//! <https://github.com/kubernetes/kubernetes/tree/master/pkg/scheduler/framework/plugins>.

use std::collections::{HashMap, HashSet};

use super::{
    Board, Demand, Pods,
    board::{Place, Unfit},
    pods::{Counts, count},
};
use crate::objects::{PeerTerm, Pod, Spread};

/// The pods that match all of some terms.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Group {
    terms: Vec<PeerTerm>,
    with_terminating: bool,
}

impl Group {
    fn has(&self, pods: &Pods, pod: &Pod) -> bool {
        (self.with_terminating || !pod.terminating)
            && self.terms.iter().all(|term| pods.matches(term, pod))
    }
}

/// Where the pods of each group are. The VMs of a pool share their terms, so each group is counted
/// once and then kept up to date.
#[derive(Default)]
pub struct Groups(HashMap<Group, Counts>);

impl Groups {
    fn counts(&mut self, pods: &Pods, terms: &[PeerTerm], with_terminating: bool) -> &Counts {
        let group = Group {
            terms: terms.to_vec(),
            with_terminating,
        };
        self.0.entry(group).or_insert_with_key(|group| {
            let mut counts = Counts::new();
            let reached = terms.iter().take(1).flat_map(|term| pods.in_reach_of(term));
            for host in reached
                .filter(|pod| group.has(pods, pod))
                .filter_map(|pod| pod.host)
            {
                count(&mut counts, host, 1);
            }
            counts
        })
    }

    /// Gives `other` the counts of the groups that a demand's own rules ask about.
    pub fn share(&mut self, pods: &Pods, demand: &Demand, other: &mut Self) {
        let rules = &demand.pod.shape.placement.peers;
        let together = (!rules.affinity.is_empty()).then_some((&rules.affinity[..], true));
        let apart = rules.anti_affinity.chunks(1).map(|term| (term, true));
        let spread = (rules.spread.iter()).map(|it| (std::slice::from_ref(&it.term), false));
        for (terms, with_terminating) in together.into_iter().chain(apart).chain(spread) {
            let group = Group {
                terms: terms.to_vec(),
                with_terminating,
            };
            let count = || self.counts(pods, terms, with_terminating).clone();
            other.0.entry(group).or_insert_with(count);
        }
    }

    pub fn recount(&mut self, pods: &Pods, pod: &Pod, change: i64) {
        let Some(host) = pod.host else { return };
        for (_, counts) in self.0.iter_mut().filter(|(group, _)| group.has(pods, pod)) {
            count(counts, host, change);
        }
    }
}

/// For each topology key, the domain of each place, as the number of the first place in it.
#[derive(Default)]
pub struct Domains(HashMap<String, Vec<Option<usize>>>);

impl Domains {
    fn of(&mut self, places: &[Place], term: &PeerTerm) -> &[Option<usize>] {
        self.0.entry(term.topology_key.clone()).or_insert_with(|| {
            let mut first = HashMap::new();
            let number = |(index, place): (usize, _)| {
                Some(*first.entry(Place::domain(place, term)?).or_insert(index))
            };
            places.iter().enumerate().map(number).collect()
        })
    }
}

impl Place {
    /// The zone, rack or the like that a term puts it in.
    fn domain(&self, term: &PeerTerm) -> Option<&String> {
        self.host.labels.get(&term.topology_key)
    }
}

impl Board {
    pub(super) fn apply_peer_rules(&mut self, demand: &Demand, unfit: &mut [Option<Unfit>]) {
        let Self {
            places,
            index,
            pods,
            groups,
            domains,
            ..
        } = self;
        let (places, rules) = (&*places, &demand.pod.shape.placement.peers);
        let selected: Vec<_> = unfit
            .iter()
            .map(|unfit| *unfit != Some(Unfit::Selector))
            .collect();
        let require =
            |unfit: &mut [Option<Unfit>], why: Unfit, allowed: &dyn Fn(&Place) -> bool| {
                for (place, unfit) in places.iter().zip(unfit) {
                    if unfit.is_none() && !allowed(place) {
                        *unfit = Some(why);
                    }
                }
            };
        let occupied = |term: &PeerTerm, counts: &Counts| -> HashSet<&String> {
            let hosts = counts.keys().filter_map(|host| index.get(host));
            hosts
                .filter_map(|place| places[*place].domain(term))
                .collect()
        };

        if !rules.affinity.is_empty() {
            let counts = groups.counts(pods, &rules.affinity, true);
            let domains: Vec<_> = rules
                .affinity
                .iter()
                .map(|term| occupied(term, counts))
                .collect();
            // The first of a group that wants to be together may go anywhere.
            let first = domains.iter().all(HashSet::is_empty)
                && rules
                    .affinity
                    .iter()
                    .all(|term| pods.matches(term, &demand.pod));
            for (term, domains) in rules.affinity.iter().zip(domains) {
                require(unfit, Unfit::Affinity, &|place| {
                    place
                        .domain(term)
                        .is_some_and(|it| first || domains.contains(it))
                });
            }
        }
        let mut avoid = |why, term: &PeerTerm, counts: &Counts| {
            let domains = domains.of(places, term);
            let mut taken = vec![false; domains.len()];
            for domain in counts.keys().filter_map(|host| domains[*index.get(host)?]) {
                taken[domain] = true;
            }
            for (domain, unfit) in domains.iter().zip(&mut *unfit) {
                if domain.is_some_and(|it| taken[it]) {
                    unfit.get_or_insert(why);
                }
            }
        };
        for term in &rules.anti_affinity {
            avoid(
                Unfit::AntiAffinity,
                term,
                groups.counts(pods, std::slice::from_ref(term), true),
            );
        }
        for (term, counts) in pods.repellers(&demand.pod) {
            avoid(Unfit::Repelled, term, counts);
        }
        for spread in &rules.spread {
            let term = &spread.term;
            let counts = groups.counts(pods, std::slice::from_ref(term), false);
            let sums = domain_sums(spread, demand, places, &selected, counts);
            let least = match sums.values().min() {
                Some(least) if sums.len() >= spread.min_domains => *least,
                _ => 0,
            };
            let own = i64::from(pods.matches(term, &demand.pod));
            let skew = |domain: &str| sums.get(domain).unwrap_or(&0) + own - least;
            require(unfit, Unfit::Spread, &|place| {
                place
                    .domain(term)
                    .is_some_and(|it| skew(it) <= spread.max_skew)
            });
        }
    }
}

/// The matching pods in each domain that counts. By default a cordoned host counts too, so a
/// drained host that is a domain of its own holds the minimum at zero.
fn domain_sums<'a>(
    spread: &Spread,
    demand: &Demand,
    places: &'a [Place],
    selected: &[bool],
    counts: &Counts,
) -> HashMap<&'a str, i64> {
    let all = &demand.pod.shape.placement.peers.spread;
    // Unlike everywhere else, an empty selector counts no pod here.
    let counts_none = spread
        .term
        .label_selector
        .iter()
        .any(|selector| selector.is_empty());
    let mut sums = HashMap::new();
    for (place, selected) in places.iter().zip(selected) {
        if let Some(domain) = place.domain(&spread.term)
            && all.iter().all(|other| place.domain(&other.term).is_some())
            && (*selected || spread.node_affinity_policy == "Ignore")
            && (spread.node_taints_policy != "Honor" || place.is_tolerated(demand))
        {
            let here = if counts_none {
                None
            } else {
                counts.get(&place.id)
            };
            *sums.entry(domain.as_str()).or_default() += here.unwrap_or(&0);
        }
    }
    sums
}
