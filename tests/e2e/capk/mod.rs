//! Living beside CAPK and Cluster API.

mod drain_rules;
mod fence;
mod members;
mod pools;
mod remediation;
mod replace;
mod side_by_side;
mod surge;
mod take_over;

use anyhow::{Context, Result};
use decant_proto::v1::{PlanRequest, PlannedAction, PlannedVm};
use decant_tests::{
    Scenario,
    capk::{Capk, Release, fenced_infra},
    eventually, kind,
    kubevirt::{Infra, Pool, Vm},
};
use serde_json::{Value, json};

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

fn ephemeral(name: &str) -> Vm {
    let volumes = json!([{"name": "root", "containerDisk": {"image": "none"}}]);
    Vm::new(name)
        .not_migratable()
        .with_vmi(json!({"spec": {"volumes": volumes}}))
}

/// Checks that the node was drained first, and that a new Machine's node took its place.
async fn is_replaced(s: &Scenario, vm: &str) -> Result<()> {
    s.reaches(vm, "Replaced/Recovered").await?;
    let deletions = s.journal().deletions;
    let deletion = deletions.iter().find(|deletion| deletion.vm == vm).unwrap();
    assert!(
        deletion.cordoned && deletion.pods.is_empty() && !deletion.by.contains("decant"),
        "{deletion:?}"
    );
    s.infra.wait_gone(kind::VM, &s.namespace, vm).await?;
    s.guest()
        .wait_in_service(&format!("{vm}-next"))
        .await
        .map(drop)
}

/// What the plan for the first host says of its only VM.
async fn planned(s: &Scenario) -> Result<PlannedVm> {
    let hosts = vec![s.hosts[0].clone()];
    let plan = s.api().await?.plan(PlanRequest { hosts }).await?;
    plan.into_inner().vms.pop().context("the plan is empty")
}

/// As a launcher pod that is slow to go, this keeps a finished VMI in CAPK's sight.
async fn hold_vmi(s: &Scenario, vm: &str, held: bool) -> Result<()> {
    let edit = |vmi: &mut Value| {
        let finalizers = vmi["metadata"]["finalizers"].as_array_mut().unwrap();
        finalizers.retain(|it| it != "test.decant.dev/slow");
        finalizers.extend(held.then(|| "test.decant.dev/slow".into()));
    };
    s.infra.update(kind::VMI, &s.namespace, vm, edit).await
}
