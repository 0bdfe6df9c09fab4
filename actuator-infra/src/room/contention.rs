//! Whether a VM that is down finds a host wherever the scheduler puts the others on their way.
//!
//! That a placement exists for all is not enough. If A fits on two hosts and B on only one of
//! them, the scheduler may well give that one to A. The answer here errs on the side of waiting,
//! which lasts only until the others have hosts.

use super::{Board, Demand};
use crate::objects::PeerTerm;

const HOSTNAME: &str = "kubernetes.io/hostname";

/// A pod on its way, and the hosts that could take it now, in order.
pub struct Traveller {
    pub demand: Demand,
    pub hosts: Vec<usize>,
    /// It is down, or about to be. A migration that finds no host harms nobody.
    pub down: bool,
}

/// Who would be at risk if `new` set out now: itself because of another, or another because of it.
/// Returns the other.
pub fn rival<'a>(board: &Board, new: &Traveller, others: &'a [Traveller]) -> Option<&'a Traveller> {
    let affected = |other: &&Traveller| influence(board, new, other) != Influence::None;
    if new.down && !is_safe(board, new, others.iter()) {
        return others
            .iter()
            .find(|other| influence(board, other, new) != Influence::None);
    }
    others
        .iter()
        .filter(|other| other.down)
        .filter(affected)
        .find(|other| {
            let rest = others.iter().filter(|rest| !std::ptr::eq(*rest, *other));
            !is_safe(board, other, rest.chain([new]))
        })
}

/// What the placement of one pod can do to the choices of another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Influence {
    None,
    TakesResources,
    TakesOneHost,
    /// It can close a whole zone, or move what the other must be near.
    Unbounded,
}

fn influence(board: &Board, of: &Traveller, on: &Traveller) -> Influence {
    let (their, our) = (&of.demand.pod, &on.demand.pod);
    let rules = &our.shape.placement.peers;
    let about_them = |term: &&PeerTerm| board.pods.matches(term, their);
    let about_us = |term: &&PeerTerm| board.pods.matches(term, our);
    let mut together = rules
        .affinity
        .iter()
        .chain(rules.spread.iter().map(|spread| &spread.term));
    let theirs = their
        .shape
        .placement
        .peers
        .anti_affinity
        .iter()
        .filter(about_us);
    let apart: Vec<_> = rules
        .anti_affinity
        .iter()
        .filter(about_them)
        .chain(theirs)
        .collect();
    if together.any(|term| about_them(&term))
        || apart.iter().any(|term| term.topology_key != HOSTNAME)
    {
        Influence::Unbounded
    } else if !of
        .hosts
        .iter()
        .any(|host| on.hosts.binary_search(host).is_ok())
    {
        Influence::None
    } else if apart.is_empty() {
        Influence::TakesResources
    } else {
        Influence::TakesOneHost
    }
}

/// Each rival lands on one host, so the VM is safe if it would take more rivals than there are to
/// close all of its hosts.
fn is_safe<'a>(board: &Board, vm: &Traveller, others: impl Iterator<Item = &'a Traveller>) -> bool {
    let (mut rivals, mut worst) = (Vec::new(), Influence::None);
    for other in others {
        let influence = influence(board, other, vm);
        worst = worst.max(influence);
        if influence != Influence::None {
            rivals.push(&other.demand.pod.shape.requests);
        }
    }
    if worst == Influence::Unbounded {
        return false;
    }
    if worst == Influence::TakesOneHost || vm.hosts.len() > rivals.len() {
        return vm.hosts.len() > rivals.len();
    }
    // For each host, the fewest rivals that could leave too little of some resource.
    let mut to_close = vec![usize::MAX; vm.hosts.len()];
    for (resource, needed) in vm.demand.pod.shape.requests.iter() {
        let mut taken: Vec<_> = rivals
            .iter()
            .map(|requests| requests.get(resource))
            .collect();
        taken.sort_unstable_by(|a, b| b.cmp(a));
        for index in 1..taken.len() {
            taken[index] = taken[index].saturating_add(taken[index - 1]);
        }
        for (host, fewest) in vm.hosts.iter().zip(&mut to_close) {
            let spare = board.free(*host, resource).saturating_sub(needed);
            *fewest = (*fewest).min(taken.partition_point(|sum| *sum <= spare) + 1);
        }
    }
    to_close.into_iter().fold(0, usize::saturating_add) > rivals.len()
}
