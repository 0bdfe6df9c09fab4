//! What earlier releases stored, and what the docs show, on a real API server with today's CRDs.

use std::fs;

use decant_tests::{Object, harness::Install, kind, kubevirt::Infra, repository, run};
use serde_json::Value;

/// A server-side dry run goes through validation and pruning, and leaves no policy behind.
async fn as_stored(install: &Install, object: &Value) -> anyhow::Result<Value> {
    let path = match object.text("/kind") {
        "Evacuation" => kind::EVACUATION.path(&install.namespace, ""),
        _ => kind::POLICY.path("", ""),
    };
    let path = format!(
        "{}?dryRun=All&fieldValidation=Strict",
        path.trim_end_matches('/')
    );
    install.management.call("POST", &path, object).await
}

#[test]
fn the_crds_take_whole_what_earlier_releases_stored_and_the_docs_show() {
    run(async {
        let infra = Infra::shared().await?;
        let install = Install::new(&infra, "stored").await?;
        let mut objects = Vec::new();
        for release in fs::read_dir(repository().join("decider/stored"))? {
            let release = release?.path();
            for file in ["evacuations.yaml", "policies.yaml"] {
                let list: Value = serde_saphyr::from_str(&fs::read_to_string(release.join(file))?)?;
                objects.extend(list["items"].as_array().unwrap().clone());
            }
        }
        let page = fs::read_to_string(repository().join("docs/policy.md"))?;
        for block in page.split("```yaml\n").skip(1) {
            objects.push(serde_saphyr::from_str(block.split("```").next().unwrap())?);
        }
        assert!(objects.len() >= 10);
        for object in objects {
            let stored = as_stored(&install, &object).await?;
            assert_eq!(
                (&stored["spec"], &stored["status"]),
                (&object["spec"], &object["status"])
            );
        }
        Ok(())
    });
}
