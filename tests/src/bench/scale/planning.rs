//! `plan --all` for the whole fleet, and what it does to a mark's way to its VMIM meanwhile.

use std::time::Duration;

use anyhow::{Result, ensure};
use decant_proto::v1::PlanRollRequest;
use tokio::time::Instant;

use super::{
    fleet::{HOSTS, VMS},
    latency,
};
use crate::{
    Cluster,
    bench::{Row, percentile},
    harness::{Install, Service},
    secs,
};

/// Enough for a median.
const SAMPLES: usize = 100;

/// Plans follow each other for as long as the latency is measured.
pub(super) async fn measure(
    cluster: &Cluster,
    install: &Install,
    decider: &Service,
    usual: Duration,
) -> Result<Row> {
    let mut api = install.api(decider.addr()).await?;
    let mut plan = async || {
        let (start, request) = (
            Instant::now(),
            PlanRollRequest {
                max_parallel: "4".to_owned(),
                ..PlanRollRequest::default()
            },
        );
        let plan = api.plan_roll(request).await?.into_inner();
        let hosts = plan.rounds.iter().map(|it| it.hosts.len()).sum::<usize>();
        ensure!(
            hosts >= HOSTS && !plan.warnings.iter().any(|it| it.contains("not checked")),
            "{hosts} hosts: {:?}",
            plan.warnings.last()
        );
        Ok(start.elapsed())
    };
    let took = percentile(&[plan().await?, plan().await?, plan().await?], 0.5);
    let planning = async {
        loop {
            plan().await?;
        }
    };
    let beside = tokio::select! {
        failed = planning => return failed,
        latency = latency::measure_while(cluster, |samples| samples < SAMPLES) => latency?,
    };
    let slowing = beside.decant.0.div_duration_f64(usual);
    Ok(Row::new(
        format!("`plan --all` for {HOSTS} hosts with {VMS} VMs; mark to VMIM meanwhile"),
        format!(
            "{took:.2?}; median {:.1?}, {slowing:.2}× of the figure without it (the bare watcher: {:.1?})",
            beside.decant.0, beside.bare.0
        ),
        "2 s and 1.5×",
        took <= secs(2) && slowing <= 1.5,
    ))
}
