//! Decant's command line. The decider works out every answer; this program asks and presents.

mod agents;
mod args;
mod decider;
mod doctor;
mod enrol;
mod explain;
mod failure;
mod feed;
mod impact;
mod maintenance;
mod orders;
mod plan;
mod pods;
mod policy;
mod progress;
mod remembered;
mod report;
#[cfg(test)]
mod samples;
mod screen;
mod status;
mod timeline;
mod tunnel;
mod wait;
mod watch;
mod words;

use std::process::ExitCode;

use crate::{
    args::{Args, Command},
    decider::Decider,
    failure::Failure,
    screen::{Format, Screen},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    decant_runtime::tls::install_provider();
    match run(decant_runtime::flags::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

async fn run(Args { global, command }: Args) -> failure::Result {
    if global.output == Format::Csv && !matches!(command, Command::Report(_)) {
        return Err(Failure::Usage("only `decant report` prints CSV".into()));
    }
    let screen = &Screen::detect(global.output);
    let decider = || Decider::new(&global);
    match command {
        Command::Plan(args) => plan::run(&decider()?, screen, args).await,
        Command::Maintenance(command) => maintenance::run(&decider()?, screen, command).await,
        Command::Status { host, only } => status::run(&decider()?, screen, host, only).await,
        Command::Watch(args) => watch::run(&decider()?, screen, args).await,
        Command::Wait(args) => wait::run(&decider()?, screen, args).await,
        Command::Explain { vm } => explain::run(&decider()?, screen, vm).await,
        Command::Timeline(args) => timeline::run(&decider()?, screen, args).await,
        Command::Report(args) => report::run(&decider()?, screen, args).await,
        Command::Policy(args) => policy::run(&global, screen, args).await,
        Command::Agents => agents::run(&decider()?, screen).await,
        Command::Cancel(args) => orders::cancel(&decider()?, screen, args).await,
        Command::Force(args) => orders::force(&decider()?, screen, args).await,
        Command::Release(args) => orders::release(&decider()?, screen, args).await,
        Command::Pause(args) => orders::pause(&decider()?, screen, args).await,
        Command::Resume(args) => orders::resume(&decider()?, screen, args).await,
        Command::Doctor => doctor::run(&global, screen).await,
        Command::Enrol(args) => enrol::enrol(&global, screen, args).await,
        Command::Revoke { identity } => enrol::revoke(&global, screen, identity).await,
        Command::Completion { shell } => screen::write(&args::completion(shell)),
    }
}
