//! Budgets and quorum, across hosts and guests.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use decant_proto::v1::{ForceRequest, ReleaseRequest, ResumeRequest};
use decant_tests::{
    Guest, Object, Scenario,
    harness::Program,
    kind,
    kubevirt::{Infra, Migration, Pool, Vm},
    run,
};
use futures::StreamExt;
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use crate::support::*;

/// Does `work`, and returns the most objects of a kind that `counts` at any one moment meanwhile,
/// and the fewest.
async fn extremes(
    guest: &Guest,
    kind: kind::Kind,
    counts: impl Fn(&Value) -> bool,
    work: impl Future<Output = Result<()>>,
) -> Result<(usize, usize)> {
    let mut events = guest.watch(kind, "");
    let mut objects = HashMap::new();
    let mut tally = |event| {
        match event {
            Event::InitApply(object) | Event::Apply(object) => {
                objects.insert(Object::uid(&object).to_owned(), counts(&object))
            }
            Event::Delete(object) => objects.remove(object.uid()),
            Event::Init | Event::InitDone => None,
        };
        objects.values().filter(|counted| **counted).count()
    };
    let mut seen = vec![];
    while let Some(event) = events.next().await {
        let listed = matches!(event, Event::InitDone);
        seen = vec![tally(event)];
        if listed {
            break;
        }
    }
    let follow = events.for_each(|event| {
        seen.push(tally(event));
        async {}
    });
    tokio::select! {
        () = follow => {}
        done = work => done?,
    }
    seen.sort_unstable();
    Ok((seen[seen.len() - 1], seen[0]))
}

/// Does `work`, and returns the most nodes that were cordoned or not Ready at once.
async fn most_down(guest: &Guest, work: impl Future<Output = Result<()>>) -> Result<usize> {
    let down = |node: &Value| !node.is("Ready") || node["spec"]["unschedulable"] == true;
    Ok(extremes(guest, kind::NODE, down, work).await?.0)
}

async fn all_restart(s: &Scenario, vms: &[&str]) -> Result<()> {
    vms.iter().for_each(|vm| let_boot(s, vm));
    for vm in vms {
        s.reaches(vm, "Restarted/Recovered").await?;
        assert_drained_first(s, vm);
    }
    Ok(())
}

const MEMBERS: [&str; 3] = ["a", "b", "c"];

/// Three members on three of four hosts, with no budget and no timer to hold them back.
async fn control_plane() -> Result<Scenario> {
    let policy = json!({"maxUnavailable": "100%", "timeouts": {"stall": "1s"}});
    let s = Scenario::setup().hosts(4).policy(policy).start().await?;
    s.add((0..3).map(|host| slow_to_return(&s, MEMBERS[host]).control_plane().on(host)))
        .await?;
    Ok(s)
}

#[test]
fn three_control_plane_vms_on_three_hosts_drained_at_once_go_one_at_a_time() {
    run(async {
        let s = control_plane().await?;
        let down = most_down(s.guest(), async {
            for host in &s.hosts[..3] {
                s.infra.set_cordon(host, true).await?;
            }
            let drains = [s.drain(0)?, s.drain(1)?, s.drain(2)?];
            let first = s.first_to_reach(&MEMBERS, "Restarting").await?;
            for other in MEMBERS.iter().filter(|vm| **vm != first) {
                s.rests_in(other, "Waiting/Quorum").await?;
            }
            all_restart(&s, &MEMBERS).await?;
            for mut drain in drains {
                drain.succeeds().await?;
            }
            Ok(())
        });
        assert_eq!(down.await?, 1);
        Ok(())
    });
}

#[test]
fn with_one_member_already_down_that_one_goes_first_and_the_others_wait_for_it() {
    run(async {
        let s = control_plane().await?;
        s.guest().halt_node("c").await?;
        // Nodes are reported in order, so once the decider counts this one it knows of the halt.
        s.add([s.vm("worker").on(3)]).await?;
        let down = most_down(s.guest(), async {
            s.infra.set_cordon(&s.hosts[2], true).await?;
            for host in [0, 1] {
                s.mark_host(host).await?;
                s.rests_in(MEMBERS[host], "Waiting/Quorum").await?;
            }
            s.mark_host(2).await?;
            s.rests_in("c", "Restarting").await?;
            assert_eq!(s.deleted(), ["c"]);
            all_restart(&s, &MEMBERS).await
        });
        assert_eq!(down.await?, 1);
        Ok(())
    });
}

#[test]
fn three_quarters_of_a_guest_marked_at_once_go_within_its_budget() {
    run(async {
        let s = Scenario::setup()
            .hosts(3)
            .policy(json!({"maxUnavailable": "25%"}))
            .start()
            .await?;
        let marked = ["a", "b", "c", "d", "e", "f"];
        s.add((0..6).map(|index| slow_to_return(&s, marked[index]).on(index % 2)))
            .await?;
        s.add([s.vm("g").on(2), s.vm("h").on(2)]).await?;
        let down = most_down(s.guest(), async {
            s.infra.set_cordon(&s.hosts[1], true).await?;
            s.mark_host(0).await?;
            s.mark_host(1).await?;
            s.rests_in("f", "Waiting/Budget").await?;
            all_restart(&s, &marked).await
        });
        assert_eq!(down.await?, 2);
        Ok(())
    });
}

#[test]
fn a_cordon_that_the_tenant_set_first_needs_no_slot_and_stays() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("a").not_migratable(), s.vm("b").on(1)]).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        // The other node fills the budget.
        s.guest().set_cordon("b", true).await?;
        s.guest().set_cordon("a", true).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarted/Recovered").await?;
        assert_drained_first(&s, "a");
        s.rests_in("a", "Restarted").await?;
        assert_eq!(s.guest().cordoned().await?, ["a", "b"]);
        Ok(())
    });
}

#[test]
fn an_unreachable_guest_does_not_delay_a_healthy_one_on_the_same_host() {
    run(async {
        let s = Scenario::setup().guests(2).start().await?;
        let vms = ["healthy", "lost"].into_iter().zip(&s.guests);
        s.add(vms.map(|(name, guest)| Vm::new(name).of(guest).not_migratable()))
            .await?;
        s.guest_links[1].black_hole();
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("lost").await?;
        s.evict("healthy").await?;
        s.reaches("healthy", "Restarted/Recovered").await?;
        assert_eq!(s.deleted(), ["healthy"]);

        s.guest_links[1].restore();
        s.reaches("lost", "Restarted/Recovered").await?;
        assert_drained_first(&s, "lost");
        Ok(())
    });
}

#[test]
fn a_rolling_drain_of_every_host_keeps_a_deployment_at_its_minimum() {
    run(async {
        let s = Scenario::setup()
            .hosts(3)
            .policy(json!({"maxUnavailable": 2}))
            .start()
            .await?;
        s.add([
            s.vm("a").not_migratable(),
            s.vm("b").migration(Migration::FAILS),
            s.vm("c").not_migratable().on(1),
            s.vm("d").on(2),
        ])
        .await?;
        s.guest().add_deployment("web", 4).await?;
        s.guest().add_pdb("web", 3).await?;
        let serving = |pod: &Value| pod.is("Ready") && !pod.terminating();
        let rolling = async {
            for host in 0..3 {
                s.drain(host)?.succeeds().await?;
                s.decant(&["wait", &s.hosts[host], "--for=finished"])
                    .await?
                    .success()?;
                s.infra.set_cordon(&s.hosts[host], false).await?;
            }
            Ok(())
        };
        assert_eq!(
            extremes(s.guest(), kind::POD, serving, rolling).await?,
            (4, 3)
        );
        ensure!(s.deleted().len() >= 3 && s.journal().deletions.iter().all(|d| d.pods.is_empty()));
        assert_eq!(s.guest().cordoned().await?, NONE);
        Ok(())
    });
}

#[test]
fn a_node_that_never_rejoins_keeps_its_slot_until_an_operator_releases_it() {
    run(async {
        let policy = json!({"timeouts": {"return": "1s", "stall": "1s"}});
        let s = Scenario::setup().policy(policy).start().await?;
        s.add([slow_to_return(&s, "a"), s.vm("b").not_migratable()])
            .await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        s.reaches("a", "Restarting/Overdue").await?;
        s.evict("b").await?;
        s.rests_in("b", "Waiting/Budget").await?;

        s.api()
            .await?
            .release(ReleaseRequest {
                target: "a".into(),
                reason: "it is dead".into(),
            })
            .await?;
        s.reaches("a", "Restarted/Released").await?;
        s.reaches("b", "Restarted/Recovered").await.map(drop)
    });
}

#[test]
fn two_vms_pinned_to_one_host_deadlock_until_one_is_forced() {
    run(async {
        let s = Scenario::setup().start().await?;
        let pin = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": s.hosts[0]}}});
        let names = ["a", "b"];
        s.add(names.map(|name| s.vm(name).not_migratable().with_vmi(pin.clone())))
            .await?;
        s.mark_host(0).await?;
        s.first_to_reach(&names, "Restarting/AwaitingHost").await?;
        let stuck = s.first_to_reach(&names, "Waiting/Deadlock").await?;
        assert_eq!(s.evacuation(stuck).await?["status"]["alert"], true);

        let force = ForceRequest {
            target: stuck.into(),
            reason: "firmware".into(),
            skip_drain: false,
        };
        s.api().await?.force(force).await?;
        s.wait_empty(0).await?;
        s.infra.set_cordon(&s.hosts[0], false).await?;
        all_restart(&s, &names).await
    });
}

#[test]
fn a_run_of_failed_migrations_stops_fallbacks_until_an_operator_resumes() {
    run(async {
        let pool = Pool::new(&Infra::shared().await?, 2).await?;
        let second = format!("{}-second", pool.namespace);
        pool.add_namespace(&second).await?;
        let breaker = [
            "--breaker-failures=2",
            "--breaker-namespaces=2",
            "--agent-grace=1s",
        ];
        let setup = Scenario::setup()
            .guests(0)
            .with_pool(pool)
            .args(Program::Decider, &breaker);
        let s = setup
            .policy(json!({"timeouts": {"drain": "1s"}}))
            .start()
            .await?;
        let failing = |name| s.vm(name).migration(Migration::FAILS);
        s.add([failing("a"), failing("b").in_namespace(&second)])
            .await?;
        s.infra.set_cordon(&s.hosts[0], true).await?;
        s.evict("a").await?;
        s.reaches("a", "Restarted").await?;
        s.evict("b").await?;
        assert_eq!(
            s.rests_in("b", "Waiting/BreakerOpen").await?["status"]["alert"],
            true
        );

        s.api()
            .await?
            .resume(ResumeRequest {
                reason: "it is only these".into(),
                ..<_>::default()
            })
            .await?;
        s.reaches("b", "Restarted").await.map(drop)
    });
}
