//! A selector of hosts: what it fits, and its form on kubectl's command line.

use std::{collections::BTreeMap, fmt, str::FromStr};

use super::{HostSelector, Operator, Requirement};

/// KubeVirt puts hundreds of labels under this domain on each host, which actuators do not pass on.
const UNSEEN_LABELS: &str = ".node.kubevirt.io/";

impl HostSelector {
    pub(super) fn problem(&self) -> Option<String> {
        let expressions = self.match_expressions.iter();
        let mut keys = self
            .match_labels
            .keys()
            .chain(expressions.clone().map(|it| &it.key))
            .peekable();
        if keys.peek().is_none() {
            return Some(
                "hostSelector is empty: for every host, ask that kubevirt.io/schedulable exists"
                    .into(),
            );
        }
        if let Some(key) = keys.find(|key| key.contains(UNSEEN_LABELS)) {
            return Some(format!(
                "hostSelector: {key} is one of KubeVirt's CPU labels, which cannot be selected on"
            ));
        }
        let takes_values = |operator| matches!(operator, Operator::In | Operator::NotIn);
        let mut odd = expressions.filter(|it| takes_values(it.operator) == it.values.is_empty());
        odd.next().map(|it| {
            format!(
                "hostSelector: {}: In and NotIn need values, and the others take none",
                it.key
            )
        })
    }

    pub(super) fn fits(&self, labels: &BTreeMap<String, String>) -> bool {
        let equal = self
            .match_labels
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value));
        equal
            && self.match_expressions.iter().all(|it| {
                let value = labels.get(&it.key);
                let listed = value.is_some_and(|value| it.values.contains(value));
                match it.operator {
                    Operator::In => listed,
                    Operator::NotIn => !listed,
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                }
            })
    }
}

impl FromStr for HostSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_list = false;
        let terms = text.split(|c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        });
        let read = |term: &str| {
            requirement(term.trim()).ok_or_else(|| format!("{term:?} is not a selector: write KEY=VALUE, KEY!=VALUE, KEY, !KEY or KEY in (A,B)"))
        };
        Ok(Self {
            match_labels: BTreeMap::new(),
            match_expressions: terms.map(read).collect::<Result<_, _>>()?,
        })
    }
}

fn requirement(term: &str) -> Option<Requirement> {
    let list = |word| {
        let (key, values) = term.strip_suffix(')')?.split_once('(')?;
        Some((key.trim_end().strip_suffix(word)?, values))
    };
    let (key, operator, values) =
        if let Some((key, values)) = list(" notin").or(term.split_once("!=")) {
            (key, Operator::NotIn, Some(values))
        } else if let Some((key, values)) = list(" in")
            .or(term.split_once("=="))
            .or(term.split_once('='))
        {
            (key, Operator::In, Some(values))
        } else if let Some(key) = term.strip_prefix('!') {
            (key, Operator::DoesNotExist, None)
        } else {
            (term, Operator::Exists, None)
        };
    let key = key.trim().to_owned();
    let values: Vec<_> = values
        .iter()
        .flat_map(|it| it.split(','))
        .map(|it| it.trim().to_owned())
        .collect();
    let is_word = |text: &String| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    (!key.is_empty() && is_word(&key) && values.iter().all(is_word)).then_some(Requirement {
        key,
        operator,
        values,
    })
}

impl fmt::Display for HostSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self
            .match_labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"));
        let expressions = self.match_expressions.iter().map(
            |Requirement {
                 key,
                 operator,
                 values,
             }| match (operator, &values[..]) {
                (Operator::In, [one]) => format!("{key}={one}"),
                (Operator::NotIn, [one]) => format!("{key}!={one}"),
                (Operator::In, _) => format!("{key} in ({})", values.join(",")),
                (Operator::NotIn, _) => format!("{key} notin ({})", values.join(",")),
                (Operator::Exists, _) => key.clone(),
                (Operator::DoesNotExist, _) => format!("!{key}"),
            },
        );
        f.write_str(&labels.chain(expressions).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_is_read_as_kubectl_reads_it() {
        let selector: HostSelector = "rack in (a, b), role != storage,gpu,!spare,zone==x"
            .parse()
            .unwrap();
        assert_eq!(
            selector.to_string(),
            "rack in (a,b),role!=storage,gpu,!spare,zone=x"
        );
        let fits = |labels: &[(&str, &str)]| {
            selector.fits(
                &labels
                    .iter()
                    .map(|(key, value)| (key.to_string(), value.to_string()))
                    .collect(),
            )
        };
        let good = [("rack", "b"), ("gpu", ""), ("zone", "x")];
        assert!(fits(&good));
        for bad in [("rack", "c"), ("role", "storage"), ("spare", "no")] {
            assert!(!fits(&[&good[..], &[bad]].concat()), "{bad:?}");
        }
        for typo in ["rack=a,", "rack in a", "rack: a", "=a"] {
            assert!(typo.parse::<HostSelector>().is_err(), "{typo}");
        }
    }
}
