//! Real processes under faults. Whatever happens: no wrong delete, no doubled migration, and no
//! node left cordoned.

mod downtime;
mod failover;
mod outages;
mod store;

use anyhow::{Result, ensure};
use decant_tests::{
    eventually,
    harness::{Scenario, Service, Setup},
};

/// A killed decider is replaced after this long.
const SHORT_LEASE: &str = "--lease-duration=4s";

/// Waits until the phase's command has been carried out, so that a fault can make it happen twice.
async fn takes_effect(s: &Scenario, phase: &str) -> Result<()> {
    eventually(&format!("{phase} has taken effect"), async || {
        ensure!(match phase {
            "Submitted" => s.journal().migrations.len() >= 2,
            "Draining" => s.guest().is_cordoned("vm").await?,
            "Restarting" => !s.deleted().is_empty(),
            _ => true,
        });
        Ok(())
    })
    .await
}

/// A VM that cannot migrate, in a drain that is blocked by a PDB.
async fn blocked_drain(setup: Setup) -> Result<Scenario> {
    let s = setup.start().await?;
    s.add([s.vm("vm").not_migratable()]).await?;
    s.guest().block_drain("vm").await?;
    s.mark_host(0).await?;
    takes_effect(&s, "Draining").await?;
    Ok(s)
}

async fn restarted_once(s: &Scenario) -> Result<()> {
    s.reaches("vm", "Restarted").await?;
    s.guest().wait_in_service("vm").await?;
    assert_eq!(s.deleted(), ["vm"]);
    assert!(s.journal().deletions[0].cordoned);
    Ok(())
}

/// Waits until a metric is above zero.
async fn counts(service: &Service, series: &str) -> Result<()> {
    eventually(series, async || {
        ensure!(service.metric(series).await? > 0.0);
        Ok(())
    })
    .await
}
