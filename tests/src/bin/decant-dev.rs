//! The developer's commands behind `make`.

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use decant_tests::{
    bench::{self, Benchmark},
    block_on, demo, log_dir,
    nodes::{self, Stage},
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
    /// Fetch outside programs, by default those of `make test` and `make lint`, where they are missing, and print their paths
    Tools { names: Vec<Tool> },
    /// Run a test of real kubelets in namespaces of its own; needs root
    Isolate {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    #[command(subcommand, hide = true)]
    Stage(Stage),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        // A process that enters a cgroup or a namespace must have no other thread.
        Command::Stage(stage) => stage.run(),
        command => block_on(run(command)),
    };
    match result {
        Ok(code) => code,
        Err(error) => {
            eprintln!("{error:#}");
            if log_dir().exists() {
                eprintln!("The logs are in {}", log_dir().display());
            }
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Demo { svg } => demo::play(&svg).await?,
        Command::Sandbox => demo::leave_running().await?,
        Command::Bench { names } => {
            println!("{}", bench::HEADING);
            for benchmark in or_all(&names) {
                eprintln!("Running {benchmark:?}");
                for row in benchmark.run().await? {
                    println!("{row}");
                }
            }
        }
        Command::Upgrade => upgrade::run().await?,
        Command::Tools { names } => {
            for tool in or_all(&names) {
                if !(names.is_empty() && tool.is_only_for_nodes()) {
                    println!("{}", tool.path()?.display());
                }
            }
        }
        Command::Isolate { command } => return nodes::isolate(&command).await,
        Command::Stage(_) => unreachable!("main runs it"),
    }
    Ok(ExitCode::SUCCESS)
}

fn or_all<T: ValueEnum>(named: &[T]) -> &[T] {
    if named.is_empty() {
        T::value_variants()
    } else {
        named
    }
}
