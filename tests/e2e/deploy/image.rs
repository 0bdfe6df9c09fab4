//! The pin of the image. A script stands in for the container engine.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use decant_tests::{
    Object,
    process::{Output, command},
    repository, run,
};

use super::{CHARTS, copy_of_deploy, of_kind, render};
use crate::cli::shows;

const REPOSITORY: &str = "registry.example:5000/decant";

/// Fails at the subcommand `$FAIL`, after it has reported `$DIGEST` as each engine does.
const ENGINE: &str = r#"#!/bin/sh
for word; do
    case ${last:-} in
        --digestfile) printf %s "$DIGEST" >"$word" ;;
        --metadata-file) printf '{\n  "containerimage.digest": "%s"\n}\n' "$DIGEST" >"$word" ;;
    esac
    last=$word
done
[ "$1" != "$FAIL" ] && [ "$2" != "$FAIL" ]
"#;

async fn publish(
    root: &Path,
    engine: &str,
    repository: &str,
    fail: &str,
    digest: &str,
) -> Result<Output> {
    // A shell writes it: a file that this process had open could be busy in another test's fork.
    let mut write = command("sh");
    write
        .args(["-c", r#"printf %s "$0" >"$1" && chmod +x "$1""#, ENGINE])
        .arg(root.join(engine));
    Output::of(&mut write).await?.success()?;
    let mut script = command(root.join("deploy/image/publish.sh"));
    script
        .arg(repository)
        .env("ENGINE", root.join(engine))
        .env("FAIL", fail)
        .env("DIGEST", digest);
    Output::of(&mut script).await
}

#[test]
fn only_a_pushed_image_with_a_digest_changes_the_pin_that_every_chart_reads() {
    run(async {
        let copy = copy_of_deploy().await?;
        let (root, pin) = (
            copy.path(),
            copy.path().join("deploy/charts/common/image.yaml"),
        );
        for (engine, digit, push) in [("buildah", "a", "push"), ("docker", "b", "buildx")] {
            let (before, digest) = (fs::read(&pin)?, format!("sha256:{}", digit.repeat(64)));
            for (repository, fail, digest, cause) in [
                (REPOSITORY, "build", &*digest, "failed"),
                (REPOSITORY, push, &digest, "push failed"),
                (REPOSITORY, "", "", "no digest"),
                (REPOSITORY, "", "sha256:abc", "no digest"),
                ("", "", &digest, "IMAGE="),
                (
                    "registry.example/decant:latest",
                    "",
                    &digest,
                    "without a tag",
                ),
            ] {
                shows(
                    publish(root, engine, repository, fail, digest).await?,
                    1,
                    &[cause, "unchanged"],
                )?;
                ensure!(
                    fs::read(&pin)? == before,
                    "{engine}: the pin changed after {cause}"
                );
            }
            publish(root, engine, REPOSITORY, "", &digest)
                .await?
                .success()?;
            for name in CHARTS {
                let objects = render(&root.join("deploy/charts").join(name), "").await?;
                let mut images: Vec<_> = of_kind(&objects, "Deployment")
                    .map(|d| d.text("/spec/template/spec/containers/0/image"))
                    .collect();
                images.dedup();
                ensure!(
                    images == [format!("{REPOSITORY}@{digest}")],
                    "{name}: {images:?}"
                );
            }
        }
        Ok(())
    })
}

/// `make test-nodes` runs a whole release, into a registry of its own.
#[test]
fn a_release_is_refused_under_a_tag_that_is_not_the_version() {
    run(async {
        let copy = copy_of_deploy().await?;
        fs::copy(
            repository().join("Cargo.toml"),
            copy.path().join("Cargo.toml"),
        )?;
        let release = async |tag: &str| {
            let mut script = command(copy.path().join("deploy/release.sh"));
            script
                .args([tag, "registry.example/Owner"])
                .arg(copy.path().join("out"));
            Output::of(script.env("ENGINE", "false")).await
        };
        shows(
            release("v99.0.0").await?,
            1,
            &["v99.0.0 is not the version"],
        )?;
        let tag = concat!("v", env!("CARGO_PKG_VERSION"));
        shows(release(tag).await?, 1, &["the build failed"]).map(drop)
    })
}
