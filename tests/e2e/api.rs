//! What the three services show: gRPC as grpcurl sees it, `kubectl get`, and the trace.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{
    ListEvacuationsRequest, Phase, WatchEvacuationsRequest, watch_evacuations_response::Event,
};
use decant_tests::{
    Cluster, Object, Scenario, eventually, harness::Collector, kind, kubevirt::Migration, patience,
    run,
};
use serde_json::{Value, json};

#[test]
fn grpcurl_can_ask_each_service_over_plaintext_by_reflection() {
    run(async {
        let s = Scenario::setup().plaintext().start().await?;
        s.add([
            s.vm("a").migration(Migration::NEVER_STARTS),
            s.vm("b").not_migratable(),
        ])
        .await?;
        s.guest().block_drain("b").await?;
        s.mark_host(0).await?;
        s.reaches("a", "Submitted").await?;
        s.reaches("b", "Draining/PodsBlocked").await?;

        let (decider, infra, guest) = (
            s.decider.addr(),
            s.infra_agent.addr(),
            s.guest_agents[0].addr(),
        );
        for addr in [decider, infra, guest] {
            assert_eq!(
                s.install
                    .ask(addr, "grpc.health.v1.Health/Check", json!({}))
                    .await?["status"],
                "SERVING"
            );
        }
        let ask = async |method, request| {
            s.install
                .ask(
                    decider,
                    &format!("decant.v1.DeciderService/{method}"),
                    request,
                )
                .await
        };
        assert_eq!(
            ask("ListEvacuations", json!({}))
                .await?
                .items("/evacuations")
                .len(),
            2
        );
        assert_eq!(
            ask("GetEvacuation", json!({"target": "a"})).await?["evacuation"]["phase"],
            "PHASE_SUBMITTED"
        );
        assert_eq!(
            ask("ListAgents", json!({})).await?.items("/agents").len(),
            2
        );

        let host = json!({"host": s.hosts[0]});
        let seen = s
            .install
            .ask(infra, "decant.v1.InfraActuatorService/GetInfraState", host)
            .await?;
        assert!(
            seen.items("/vms").len() == 2 && !seen.items("/tasks").is_empty(),
            "{seen}"
        );
        let seen = s
            .install
            .ask(
                guest,
                "decant.v1.GuestActuatorService/GetGuestState",
                json!({}),
            )
            .await?;
        assert!(
            seen.items("/guests/0/nodes").len() == 2 && !seen.items("/guests/0/tasks").is_empty(),
            "{seen}"
        );

        let table = s
            .infra
            .kubectl(&["get", "evacuations", "-n", &s.install.namespace])
            .await?
            .success()?;
        for word in [&s.hosts[0], "Submitted", "Draining", "PodsBlocked"] {
            assert!(table.contains(word), "{table}");
        }
        Ok(())
    });
}

#[test]
fn a_watch_streams_each_phase_in_order() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a").migration(Migration::NEVER_STARTS)])
            .await?;
        let mut stream = s
            .api()
            .await?
            .watch_evacuations(WatchEvacuationsRequest::default())
            .await?
            .into_inner();
        let mut next = async || -> Result<Event> {
            tokio::time::timeout(patience(), stream.message())
                .await??
                .and_then(|m| m.event)
                .context("the watch ended")
        };
        assert_eq!(next().await?, Event::Synced(true));
        s.mark_host(0).await?;
        for (phase, then) in [
            (Phase::Submitted, Migration::HANGS),
            (Phase::Migrating, Migration::QUICK),
            (Phase::Migrated, Migration::QUICK),
        ] {
            while !matches!(next().await?, Event::Evacuation(e) if e.phase() == phase) {}
            s.change("a", |vm| vm.migration = then);
        }
        Ok(())
    });
}

#[test]
fn one_trace_spans_the_three_programs() {
    run(async {
        let collector = Collector::start().await?;
        let s = Scenario::setup().tracing_to(collector.addr).start().await?;
        s.add([s.vm("a").migration(Migration::FAILS)]).await?;
        s.guest().add_pod("web", "a", json!({})).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarted/Recovered").await?;
        let trace = s
            .install
            .ask(
                s.decider.addr(),
                "decant.v1.DeciderService/GetEvacuation",
                json!({"target": "a"}),
            )
            .await?;

        eventually("the whole trace has arrived", async || {
            let mut spans = collector.spans();
            spans.retain(|span| span.trace == trace.text("/evacuation/traceId"));
            let services: BTreeSet<_> = spans.iter().map(|span| &*span.service).collect();
            ensure!(
                services
                    == [
                        "decant-actuator-guest",
                        "decant-actuator-infra",
                        "decant-decider"
                    ]
                    .into(),
                "{spans:#?}"
            );
            let roots = spans
                .iter()
                .filter(|span| spans.iter().all(|other| other.id != span.parent));
            ensure!(roots.count() == 1, "{spans:#?}");
            let failed = |name| {
                spans
                    .iter()
                    .any(|it| it.name == name && !it.error.is_empty())
            };
            ensure!(!failed("Restarting"), "{spans:#?}");
            ensure!(failed("Migrating") || failed("Submitted"), "{spans:#?}");
            ensure!(spans.iter().all(|span| span.nanoseconds > 0), "{spans:#?}");
            Ok(())
        })
        .await
    });
}

#[test]
fn the_management_cluster_may_be_apart_from_the_infra_cluster_and_have_no_kubevirt() {
    run(async {
        let management = Cluster::start("management").await?;
        let s = Scenario::setup()
            .with_management(&management)
            .start()
            .await?;
        s.add([s.vm("a"), s.vm("b").not_migratable()]).await?;
        s.drain(0)?.succeeds().await?;
        s.reaches("a", "Migrated").await?;
        s.reaches("b", "Restarted/Recovered").await?;
        assert_eq!(management.list(kind::EVACUATION, "").await?.len(), 2);
        let on_infra = s.infra.requests(&s.install.namespace)?;
        assert!(
            on_infra
                .iter()
                .all(|request| request.user.contains("infra")),
            "{on_infra:?}"
        );
        Ok(())
    });
}

#[test]
fn pages_follow_their_tokens_and_a_made_up_token_is_refused() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a"), s.vm("b")]).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Migrated").await?;
        s.reaches("b", "Migrated").await?;
        let mut api = s.api().await?;
        let page = |token: &str| ListEvacuationsRequest {
            filter: None,
            page_size: 1,
            page_token: token.to_owned(),
        };
        let first = api.list_evacuations(page("")).await?.into_inner();
        let second = api.list_evacuations(page(&first.next_page_token)).await?;
        let second = second.into_inner();
        assert_ne!(first.evacuations[0].name, second.evacuations[0].name);
        assert_eq!(second.next_page_token, "");

        let refusal = api.list_evacuations(page("2")).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
        Ok(())
    });
}

#[test]
fn a_verdict_on_an_earlier_generation_of_a_policy_is_written_again() {
    run(async {
        // On a shared cluster another test's decider would write it.
        let management = Cluster::start("management").await?;
        let setup = Scenario::setup().guests(0).with_management(&management);
        let s = setup.start().await?;
        s.change_policy(json!({"timeouts": {"drain": "7m"}}))
            .await?;
        let current = |policy: &Value| {
            let judged = &policy["status"]["conditions"][0]["observedGeneration"];
            *judged == policy["metadata"]["generation"]
        };
        let mut policy = management
            .wait(kind::POLICY, "", &s.namespace, current)
            .await?;

        // As a write that was held up would leave it.
        policy["status"]["conditions"][0]["observedGeneration"] = json!(1);
        let (status, late) = (
            format!("{}/status", s.namespace),
            json!({"status": policy["status"]}),
        );
        assert!(!current(
            &management.patch(kind::POLICY, "", &status, late).await?
        ));
        management
            .wait(kind::POLICY, "", &s.namespace, current)
            .await
            .map(drop)
    });
}
