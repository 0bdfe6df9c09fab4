//! The developer's commands behind `make`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use decant_tests::{
    bench::{self, Benchmark},
    block_on, demo, log_dir,
    tools::Tool,
    upgrade,
};

#[derive(Parser)]
#[command(about = "The developer's commands behind `make`")]
enum Command {
    /// Drain a host of the sandbox, and show what Decant does
    Demo {
        /// Where to draw the timeline
        #[arg(long, default_value = "target/demo.svg")]
        svg: std::path::PathBuf,
    },
    /// Start the demo's clusters and programs, and leave them running until Ctrl-C
    Sandbox,
    /// Run benchmarks, all by default, and print a table
    Bench { names: Vec<Benchmark> },
    /// Upgrade from the last release while evacuations are in every phase
    Upgrade,
    /// Fetch outside programs, all by default, where they are missing, and print their paths
    Tools { names: Vec<Tool> },
}

fn main() -> ExitCode {
    match block_on(run(Command::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            if log_dir().exists() {
                eprintln!("The logs are in {}", log_dir().display());
            }
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo { svg } => demo::play(&svg).await?,
        Command::Sandbox => demo::leave_running().await?,
        Command::Bench { names } => {
            let mut rows = vec![];
            for benchmark in or_all(&names) {
                eprintln!("Running {benchmark:?}");
                rows.extend(benchmark.run().await?);
            }
            print!("{}", bench::table(&rows));
        }
        Command::Upgrade => upgrade::run().await?,
        Command::Tools { names } => {
            for tool in or_all(&names) {
                println!("{}", tool.path()?.display());
            }
        }
    }
    Ok(())
}

fn or_all<T: ValueEnum>(named: &[T]) -> &[T] {
    if named.is_empty() {
        T::value_variants()
    } else {
        named
    }
}
