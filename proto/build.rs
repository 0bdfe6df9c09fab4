//! Compiles the protos with `protox`, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const FILES: [&str; 2] = ["decant/v1/agent.proto", "decant/v1/decider.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=decant");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_imports(true)
        .include_source_info(true)
        .open_files(FILES)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(
        out.join("descriptor.bin"),
        compiler.encode_file_descriptor_set(),
    )?;
    tonic_prost_build::configure()
        .codec_path("crate::codec::SmallBuffers")
        // Most commands have none, and it would make each a third larger.
        .boxed(".decant.v1.NodeCommand.recorded")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
