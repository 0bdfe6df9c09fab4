//! Many runs, on every core.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    panic::catch_unwind,
    sync::Mutex,
    thread::{available_parallelism, scope},
};

use crate::{
    check::{Rule, Violation},
    coverage::Coverage,
    sim::{self, Setup},
};

/// How many seeds are shown for each rule, and how many things that were not reached.
const SHOWN: usize = 10;

#[derive(Default)]
pub struct Summary {
    runs: u64,
    coverage: Coverage,
    /// For each rule, what was wrong in each seed that broke it.
    pub broken: BTreeMap<Rule, BTreeMap<u64, String>>,
}

pub fn soak(seeds: Range<u64>, setup: Setup) -> Summary {
    let (seeds, summary) = (Mutex::new(seeds), Mutex::new(Summary::default()));
    let next = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next() {
            let run = catch_unwind(|| sim::run(seed, setup));
            let (violation, coverage) = match run {
                Ok(run) => (run.violation, run.coverage),
                Err(_) => {
                    let panic = Violation::new(Rule::Ends, "it panicked".to_owned());
                    (Some(panic), Coverage::default())
                }
            };
            let mut summary = summary.lock().unwrap();
            summary.runs += 1;
            summary.coverage.merge(coverage);
            if let Some(Violation { rule, message }) = violation {
                summary
                    .broken
                    .entry(rule)
                    .or_default()
                    .insert(seed, message);
            }
        }
    };
    scope(|scope| {
        for _ in 0..available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    summary.into_inner().unwrap()
}

impl Summary {
    pub fn passed(&self) -> bool {
        self.broken.is_empty() && self.coverage.missing().is_empty()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Of {} runs, this many reached:{}",
            self.runs, self.coverage
        )?;
        let missing = self.coverage.missing();
        if !missing.is_empty() {
            writeln!(
                f,
                "Never reached, which takes a few thousand runs: {} things, such as {:?}",
                missing.len(),
                &missing[..missing.len().min(SHOWN)]
            )?;
        }
        for (rule, seeds) in &self.broken {
            writeln!(f, "Broken in {} runs: {rule}", seeds.len())?;
            for (seed, message) in seeds.iter().take(SHOWN) {
                writeln!(f, "  --seed {seed}: {message}")?;
            }
        }
        let verdict = match self.broken.len() {
            0 => "No rule was broken.",
            _ => "For a trace, run: cargo run -p decant-sim -- --seed N",
        };
        f.write_str(verdict)
    }
}
