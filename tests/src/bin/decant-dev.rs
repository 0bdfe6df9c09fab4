//! The developer's commands behind `make`.

use anyhow::Result;
use clap::{Parser, ValueEnum};
use decant_tests::tools::Tool;

#[derive(Parser)]
#[command(about = "The developer's commands behind `make`")]
enum Command {
    /// Fetch outside programs where they are missing, and print their paths
    Tools {
        /// Which ones; all by default
        tools: Vec<Tool>,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Tools { tools } => {
            for tool in if tools.is_empty() {
                Tool::value_variants()
            } else {
                &tools
            } {
                println!("{}", tool.path()?.display());
            }
            Ok(())
        }
    }
}
