//! What is wrong with valid policies: a pattern that matches nobody, and a tie that a name decides.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{GuestPattern, Policy, Rules, matching};
use crate::GuestId;

/// Enough to find a typo in a list, and few enough for a status.
const MOST_NAMED: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub guests: usize,
    /// Whom it covers, in words.
    pub covers: String,
    pub warnings: Vec<String>,
}

/// A review of each policy, among the guests that there are.
pub fn review(policies: &[Policy], guests: &[GuestId]) -> Vec<Review> {
    let mut ties = ties(policies, guests);
    let of = |policy: &Policy| {
        let matched = guests.iter().filter(|it| policy.specificity(it).is_some());
        let count = matched.count();
        let mut warnings = policy.warnings.clone();
        let unmatched: Vec<_> = policy
            .guests
            .iter()
            .filter(|pattern| **pattern != GuestPattern::any())
            .filter(|pattern| guests.iter().all(|guest| pattern.matches(guest).is_none()))
            .take(MOST_NAMED)
            .map(|pattern| pattern.example().to_string())
            .collect();
        if !unmatched.is_empty() {
            warnings.push(format!("no guest matches {}", unmatched.join(", ")));
        }
        warnings.extend(ties.remove(policy.name.as_str()).unwrap_or_default());
        let covers = match count {
            _ if policy.covers_all() => format!("all guests ({count})"),
            0 => "no guest".to_owned(),
            1 => "1 guest".to_owned(),
            _ => format!("{count} guests"),
        };
        Review {
            guests: count,
            covers,
            warnings,
        }
    };
    policies.iter().map(of).collect()
}

/// The warnings of each policy that can be given without knowing the guests.
pub fn review_alone(policies: &[Policy]) -> Vec<Vec<String>> {
    let patterns = policies.iter().flat_map(|policy| &policy.guests);
    let examples: Vec<_> = patterns.map(GuestPattern::example).collect();
    let reviews = review(policies, &examples).into_iter();
    reviews.map(|review| review.warnings).collect()
}

/// For each policy, the fields in which it and an equally specific one disagree about some guest.
fn ties<'a>(policies: &'a [Policy], guests: &[GuestId]) -> BTreeMap<&'a str, Vec<String>> {
    let fields: BTreeMap<_, _> = policies
        .iter()
        .map(|policy| (policy.name.as_str(), policy.spec.fields()))
        .collect();
    let mut found = BTreeMap::<_, (&GuestId, BTreeSet<&str>)>::new();
    for guest in guests {
        let mut winners = BTreeMap::new();
        for (specificity, policy) in matching(policies, guest) {
            let name = policy.name.as_str();
            for (path, value) in &fields[name] {
                let (of_winner, winner, wins) =
                    *winners.entry(path).or_insert((specificity, name, value));
                if of_winner == specificity && wins != value && differ(path, wins, value) {
                    let pair = found.entry((winner, name));
                    pair.or_insert((guest, BTreeSet::new())).1.insert(path);
                }
            }
        }
    }
    let mut ties = BTreeMap::<_, Vec<_>>::new();
    for ((winner, loser), (guest, paths)) in found {
        let paths = Vec::from_iter(paths).join(", ");
        for name in [winner, loser] {
            let warnings = ties.entry(name).or_default();
            if warnings.len() < MOST_NAMED {
                warnings.push(format!(
                    "{winner} and {loser} match {guest} equally and disagree on {paths}: {winner} wins by its name"
                ));
            }
        }
    }
    ties
}

/// Whether two values of a field mean different things, which `1h` and `60m` do not.
fn differ(path: &str, one: &Value, other: &Value) -> bool {
    let meaning = |value: &Value| {
        let spec = path
            .rsplit('.')
            .fold(value.clone(), |inner, key| json!({key: inner}));
        let mut rules = Rules::default();
        rules.overlay(&serde_json::from_value(spec).unwrap_or_default());
        rules
    };
    meaning(one) != meaning(other)
}
