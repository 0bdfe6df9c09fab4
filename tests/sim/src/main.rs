//! A deterministic simulation of the decider's core, in a modelled world on a virtual clock.
//!
//! A seed fixes the fleet, its policies, every fault and every delay. `world` is the truth, `agents`
//! and `decider` are Decant around its real core, `faults` is what goes wrong, and `check` judges.

mod agenda;
mod agents;
mod capi;
mod check;
mod coverage;
mod decider;
mod fault_points;
mod faults;
mod maintenances;
mod plan;
mod sim;
mod soak;
mod store;
mod terms;
#[cfg(test)]
mod tests;
mod trace;
mod world;

use std::{
    io::{Write, stdout},
    process::ExitCode,
    time::Instant,
};

use clap::{Parser, builder::PossibleValuesParser};

use crate::{
    check::Rule,
    fault_points::{FAULT_POINTS, FaultPoint},
    sim::Setup,
};

/// Runs the decider's core through random faults, and checks its invariants after each step.
#[derive(Parser)]
struct Args {
    /// How many seeds to run.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// The first of them.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Check only these rules.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Rule>,
    /// Break the product at this fault point, among the faults that bring it out.
    #[arg(long, value_parser = PossibleValuesParser::new(FAULT_POINTS.iter().map(|it| it.name)))]
    inject: Option<String>,
    /// Break the product at each fault point in turn, and print the first seed that shows it.
    #[arg(long, conflicts_with_all = ["from", "inject", "only", "seed"])]
    fault_points: bool,
    /// Run this seed alone, and print its trace.
    #[arg(long, conflicts_with_all = ["runs", "from"])]
    seed: Option<u64>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let point = FAULT_POINTS
        .iter()
        .find(|it| Some(it.name) == args.inject.as_deref());
    let setup = Setup {
        trace: args.seed.is_some(),
        rules: &args.only,
        ..point.map(FaultPoint::setup).unwrap_or_default()
    };
    let seeds = args.from..args.from.saturating_add(args.runs);
    let (text, passed) = match args.seed {
        Some(seed) => {
            let run = sim::run(seed, setup);
            let verdict = run.violation.as_ref().map(ToString::to_string);
            let verdict = verdict.unwrap_or("No rule was broken.".to_owned());
            let text = format!("{}\n{verdict}", run.trace.join("\n"));
            (text, run.violation.is_none())
        }
        None if args.fault_points => {
            let mut passed = true;
            for point in FAULT_POINTS {
                let caught = point.catch(args.runs);
                passed &= caught.is_some();
                let caught = caught.map(|(seed, violation)| format!("--seed {seed}: {violation}"));
                let _ = writeln!(
                    stdout(),
                    "--inject {} {}",
                    point.name,
                    caught.unwrap_or("is NOT CAUGHT".to_owned())
                );
            }
            return ExitCode::from(u8::from(!passed));
        }
        None => {
            let started = Instant::now();
            let summary = soak::soak(seeds, setup);
            let text = format!("{summary}\nIt took {:.0?}.", started.elapsed());
            (text, summary.passed())
        }
    };
    // A trace is long, and its reader may be `head`.
    let _ = writeln!(stdout(), "{text}");
    ExitCode::from(u8::from(!passed))
}
