//! A new leader knows no host until the infra actuator is back, and must not deny that one exists.

use anyhow::Result;
use decant_tests::{Scenario, run, secs};
use futures::future::try_join_all;

use super::shows;

async fn restart_without_the_actuator(s: &mut Scenario) -> Result<()> {
    s.infra_link.cut();
    s.decider.terminate().await?;
    s.decider.restart().await?;
    s.decider.ready().await
}

#[test]
fn a_host_is_unknown_while_its_actuator_is_away_and_found_as_soon_as_it_is_back() {
    run(async {
        let mut s = Scenario::setup().guests(0).start().await?;
        let host = s.hosts[0].clone();
        restart_without_the_actuator(&mut s).await?;
        let ask = async |command| s.decant(&[command, &host]).await;
        let (answers, ()) =
            tokio::try_join!(try_join_all(["status", "plan", "wait"].map(&ask)), async {
                // The questions should be waiting by then. If they come later, they pass all the same.
                tokio::time::sleep(secs(2)).await;
                s.infra_link.restore();
                Ok(())
            })?;
        for output in answers {
            shows(output, 0, &[])?;
        }
        shows(
            s.decant(&["status", "no-such-host"]).await?,
            4,
            &["there is no host"],
        )?;

        restart_without_the_actuator(&mut s).await?;
        let output = s.decant(&["status", &host]).await?;
        shows(output, 5, &["not known whether there is"]).map(drop)
    })
}
