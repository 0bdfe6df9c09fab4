//! From the signal that ends the leader to the first command of the next one, as the real infra
//! actuator reports it. The lease has its default length, and the actuator has both addresses.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{
    GetInfraStateRequest, infra_actuator_service_client::InfraActuatorServiceClient,
};
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;

use super::{Row, percentile};
use crate::{
    harness::{INFRA, Install},
    kubevirt::{Infra, Migration, Pool, Vm},
    patience,
    process::Signal,
    secs,
};

const ROUNDS: usize = 5;
const LEASE: Duration = secs(10);

/// Waits until the actuator holds a command from an epoch after `epoch`, and returns that epoch.
async fn commanded(actuator: &mut InfraActuatorServiceClient<Channel>, epoch: u64) -> Result<u64> {
    let start = Instant::now();
    loop {
        let state = actuator
            .get_infra_state(GetInfraStateRequest::default())
            .await?
            .into_inner();
        let link = state.link.context("no link")?;
        if link.acting && link.epoch > epoch && !state.tasks.is_empty() {
            return Ok(link.epoch);
        }
        ensure!(start.elapsed() < patience(), "no command came: {link:?}");
        sleep(Duration::from_millis(2)).await;
    }
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let pool = Pool::new(&Infra::shared().await?, 2).await?;
    let install = Install::new(&pool.infra, &format!("{}-decant", pool.namespace)).await?;
    pool.add_vm(
        Vm::new("vm")
            .labelled("guest")
            .migration(Migration::NEVER_STARTS),
    )
    .await?;

    let (first, second) = (install.decider().await?, install.decider().await?);
    let agent = install.infra_actuator(INFRA, &pool, first.addr()).await?;
    let agent = agent.flag("--decider", format!("{},{}", first.addr(), second.addr()));
    let (mut leader, mut agent) = (first.start()?, agent.start()?);
    agent.ready().await?;
    let mut follower = second.start()?;
    let mut actuator = InfraActuatorServiceClient::new(
        install
            .actuator_channel("viewer/bench", agent.addr())
            .await?,
    );
    pool.mark_host(0).await?;
    let mut epoch = commanded(&mut actuator, 0).await?;

    let mut rows = vec![];
    for (name, signal, target) in [
        ("SIGTERM", Signal::TERM, secs(1)),
        ("SIGKILL", Signal::KILL, LEASE + secs(2)),
    ] {
        let mut times = vec![];
        for _ in 0..ROUNDS {
            follower.ready().await?;
            let start = Instant::now();
            leader.signal(signal)?;
            epoch = commanded(&mut actuator, epoch).await?;
            times.push(start.elapsed());
            leader.wait().await?;
            leader.restart().await?;
            std::mem::swap(&mut leader, &mut follower);
        }
        let (median, worst) = (percentile(&times, 0.5), percentile(&times, 1.0));
        rows.push(Row::new(
            format!("{name} of the leader to the next leader's first command"),
            format!("median {median:.2?}, worst of {ROUNDS} {worst:.2?}"),
            format!("under {target:?}"),
            worst < target,
        ));
    }
    ensure!(pool.journal().migrations.len() == 1, "{:?}", pool.journal());
    Ok(rows)
}
