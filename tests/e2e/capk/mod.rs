//! Living beside CAPK and Cluster API.

mod drain_rules;
mod fence;
mod remediation;
mod replace;
mod take_over;

use anyhow::Result;
use decant_tests::{
    Scenario,
    capk::{Capk, Release, fenced_infra},
    kubevirt::{Infra, Pool},
};
use serde_json::Value;

async fn scenario(policy: Value) -> Result<Scenario> {
    scenario_on(&fenced_infra().await?, policy).await
}

async fn scenario_on(infra: &Infra, policy: Value) -> Result<Scenario> {
    Scenario::setup()
        .with_pool(Pool::new(infra, 2).await?)
        .policy(policy)
        .start()
        .await
}

/// CAPK in a managed namespace, once the API server refuses it there.
async fn fenced(s: &Scenario, release: Release) -> Result<Capk<'_>> {
    let capk = Capk::new(s, s.guest(), release).await?;
    capk.fence_off().await.map(|()| capk)
}

/// Who has deleted a VMI, by the last part of the user name.
fn deleters(s: &Scenario) -> Vec<String> {
    let deletions = s.journal().deletions.into_iter();
    deletions
        .map(|deletion| deletion.by.rsplit(':').next().unwrap().to_owned())
        .collect()
}
