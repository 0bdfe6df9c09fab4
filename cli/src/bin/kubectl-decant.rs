//! Lets kubectl run `decant` as a plugin: `kubectl decant ...`.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

fn main() -> ExitCode {
    let beside = env::current_exe().map(|path| path.with_file_name("decant"));
    let program = beside
        .ok()
        .filter(|path| path.exists())
        .unwrap_or("decant".into());
    let error = Command::new(program)
        .arg0("kubectl decant")
        .args(env::args_os().skip(1))
        .exec();
    eprintln!("kubectl decant: cannot run decant: {error}; put it on PATH");
    ExitCode::FAILURE
}
