//! The election by itself. `faults` has it under real processes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use decant_runtime::{
    Process, k8s,
    lease::{Election, Leadership, State, Term},
};
use decant_tests::{cluster::unique, harness::Proxy, kind, kubevirt::Infra, patience, run, secs};
use serde_json::json;

/// Longer than any test waits, so that a take-over cannot come from the lease running out.
const FOR_EVER: Duration = secs(36_000);

struct Candidate {
    leadership: Leadership,
    process: Process,
}

impl Candidate {
    fn start(infra: &Infra, lease: &str, port: u16) -> Self {
        Self::through(infra.client(), lease, port, FOR_EVER)
    }

    fn through(client: kube::Client, lease: &str, port: u16, duration: Duration) -> Self {
        let election = Election {
            namespace: "default".into(),
            name: lease.into(),
            duration,
            advertise: format!("localhost:{port}").parse().ok(),
        };
        let process = Process::default();
        Self {
            leadership: election.start(client, &process),
            process,
        }
    }

    async fn leads(&self) -> Result<Term> {
        soon(self.leadership.acquired()).await
    }

    async fn follows(&self, port: u16) -> Result<()> {
        let leader = State::Following(format!("localhost:{port}").parse().ok());
        soon(self.leadership.state().wait_for(|state| *state == leader)).await??;
        Ok(())
    }
}

impl Drop for Candidate {
    fn drop(&mut self) {
        self.process.shutdown.cancel();
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(patience(), future)
        .await
        .context("gave up waiting")
}

#[test]
fn a_leader_that_shuts_down_hands_over_without_waiting_for_its_lease() {
    run(async {
        let (infra, lease) = (Infra::shared().await?, unique("lease-"));
        let first = Candidate::start(&infra, &lease, 1);
        let old = first.leads().await?;
        let second = Candidate::start(&infra, &lease, 2);
        second.follows(1).await?;
        drop(first);
        let new = second.leads().await?;
        assert!(!old.still_leader() && new.epoch() > old.epoch());
        Ok(())
    });
}

#[test]
fn epochs_grow_even_when_the_lease_is_deleted_and_nobody_remembers() {
    run(async {
        let (infra, lease) = (Infra::shared().await?, unique("lease-"));
        let first = Candidate::start(&infra, &lease, 1);
        let before = first.leads().await?;
        infra.delete(kind::LEASE, "default", &lease).await?;
        soon(before.lost()).await?;
        let after = first.leads().await?;
        assert!(after.epoch() > before.epoch());

        drop(first);
        infra
            .wait(kind::LEASE, "default", &lease, |l| {
                l["spec"]["holderIdentity"].is_null()
            })
            .await?;
        infra.delete(kind::LEASE, "default", &lease).await?;
        let newcomer = Candidate::start(&infra, &lease, 2);
        let term = newcomer.leads().await?;
        assert!(term.epoch() > after.epoch());

        newcomer.leadership.exceed(1 << 40);
        soon(term.lost()).await?;
        assert!(newcomer.leads().await?.epoch() > 1 << 40);
        Ok(())
    });
}

#[test]
fn a_silent_holder_gets_its_whole_lease_whatever_its_clock_said_and_even_if_it_is_deleted() {
    run(async {
        let infra = Infra::shared().await?;
        for (renewed, deleted) in [("2001", true), ("2901", false)] {
            let (lease, start) = (unique("lease-"), Instant::now());
            let held = json!({
                "metadata": {"name": lease, "annotations": {"decant.dev/address": "localhost:1"}},
                "spec": {
                    "holderIdentity": "silent", "leaseDurationSeconds": 3,
                    "renewTime": format!("{renewed}-01-01T00:00:00.000000Z"),
                },
            });
            infra.create(kind::LEASE, "default", held).await?;
            let candidate = Candidate::start(&infra, &lease, 2);
            soon(
                candidate
                    .leadership
                    .state()
                    .wait_for(|state| *state != State::Vacant),
            )
            .await??;
            if deleted {
                infra.delete(kind::LEASE, "default", &lease).await?;
            }
            candidate.leads().await?;
            assert!(start.elapsed() >= secs(3));
        }
        Ok(())
    });
}

#[test]
fn a_leader_that_cannot_reach_the_api_server_has_stepped_down_before_another_leads() {
    run(async {
        let (infra, lease) = (Infra::shared().await?, unique("lease-"));
        let proxy = Proxy::to(infra.addr()).await?;
        let client = k8s::client(Some(&proxy.kubeconfig(&infra.kubeconfig())?)).await?;
        let first = Candidate::through(client, &lease, 1, secs(4));
        let old = first.leads().await?;
        proxy.black_hole();
        let second = Candidate::start(&infra, &lease, 2);
        second.leads().await?;
        assert!(!old.still_leader());
        soon(old.lost()).await?;

        proxy.restore();
        first.follows(2).await
    });
}
