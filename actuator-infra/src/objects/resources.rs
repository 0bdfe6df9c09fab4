//! Amounts of CPU, memory, huge pages, devices and pods.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Bytes, quantity};

/// CPU is in thousandths of a core, as the scheduler counts it. No amount is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<Box<str>, Value>")]
pub struct Resources(Vec<(Box<str>, i64)>);

impl From<BTreeMap<Box<str>, Value>> for Resources {
    fn from(quantities: BTreeMap<Box<str>, Value>) -> Self {
        let mut all = Self::default();
        for (name, value) in quantities {
            let scale = if &*name == "cpu" { 1000.0 } else { 1.0 };
            all.set(&name, quantity::whole(&value, scale) as i64);
        }
        all
    }
}

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        let found = self.iter().find(|(known, _)| *known == name);
        found.map_or(0, |(_, amount)| amount)
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match self.0.binary_search_by(|(known, _)| (**known).cmp(name)) {
            Ok(index) if amount == 0 => drop(self.0.remove(index)),
            Ok(index) => self.0[index].1 = amount,
            Err(_) if amount == 0 => {}
            Err(index) => self.0.insert(index, (name.into(), amount)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, amount)| (&**name, *amount))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sets each amount that `other` has to a function of the two.
    pub fn combine(&mut self, other: &Self, function: impl Fn(i64, i64) -> i64) {
        for (name, amount) in other.iter() {
            self.set(name, function(self.get(name), amount));
        }
    }

    /// One amount, for people.
    pub fn describe(&self, name: &str) -> String {
        let amount = self.get(name);
        match name {
            "cpu" => format!("{amount}m"),
            _ if matches!(name, "memory" | "ephemeral-storage")
                || name.starts_with("hugepages-") =>
            {
                Bytes(amount.unsigned_abs().next_multiple_of(1 << 20)).to_string()
            }
            _ => amount.to_string(),
        }
    }
}
