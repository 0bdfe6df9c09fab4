//! Nodes: what is reported of them, their cordons and notices, and when the agent may act.

use decant_tests::{harness::Collector, process::Output, run, tools::Tool};

use super::*;

#[test]
fn the_decider_is_sent_changes_to_nodes_but_no_heartbeats() {
    run(async {
        let rig = Rig::start().await?;
        let uuid = json!({"status": {"nodeInfo": {"systemUUID": "uuid"}}});
        rig.patch(kind::NODE, "", "node/status", uuid).await?;
        let before = rig
            .until(|received| received.nodes[NODE].system_uuid == "uuid")
            .await?;
        let beat = |node: &mut Value| {
            node["status"]["conditions"][0]["lastHeartbeatTime"] = "2001-01-01T00:00:00Z".into();
        };
        rig.update(kind::NODE, "", "node/status", beat).await?;
        let labels = json!({
            "node-role.kubernetes.io/control-plane": "", "node.kubernetes.io/instance-id": "vm",
            "node-role.kubernetes.io/etcd": "true",
        });
        let metadata = json!({"labels": labels, "annotations": {"decant.dev/hold": "backup"}});
        let patch = json!({"metadata": metadata, "spec": {"providerID": "kubevirt://vm"}});
        let object = rig.patch(kind::NODE, "", NODE, patch).await?;

        let received = rig.until(|received| received.nodes[NODE].held).await?;
        let expected = decant_proto::v1::Node {
            name: NODE.into(),
            provider_id: "kubevirt://vm".into(),
            instance_id: "vm".into(),
            hostname: NODE.into(),
            ready: true,
            boot_id: object.text("/status/nodeInfo/bootID").into(),
            addresses: vec!["192.0.2.1".into()],
            control_plane: true,
            etcd: true,
            system_uuid: "uuid".into(),
            held: true,
            ..<_>::default()
        };
        assert_eq!(
            (&received.nodes[NODE], received.updates),
            (&expected, before.updates + 1)
        );
        rig.delete(kind::NODE, "", NODE).await?;
        rig.until(|received| received.nodes.is_empty()).await?;
        assert!(rig.writes(0, |_| true).await?.is_empty());
        Ok(())
    });
}

#[test]
fn a_cordon_is_one_write_with_its_mark_and_is_kept_until_it_is_released() {
    run(async {
        let rig = Rig::start().await?;
        rig.pod("web", json!({})).await?;
        let marked = async || {
            rig.wait(kind::NODE, "", NODE, |node| {
                node["spec"]["unschedulable"] == true
            })
            .await?;
            let ours = |node: &decant_proto::v1::Node| node.cordoned && node.cordon == Some(mark());
            rig.until(|received| received.nodes.get(NODE).is_some_and(ours))
                .await
        };
        rig.give(command(NodeIntent::Cordon));
        marked().await?;
        rig.done().await?;
        assert_eq!(
            rig.writes(1, |write| write.resource == "nodes")
                .await?
                .len(),
            1
        );
        rig.event("Cordoned").await?;

        rig.set_cordon(NODE, false).await?;
        marked().await?;
        rig.delete(kind::NODE, "", NODE).await?;
        rig.until(|received| received.nodes.is_empty()).await?;
        rig.add_node(NODE).await?;
        marked().await?;

        rig.give(command(NodeIntent::Release));
        rig.done().await?;
        let node = rig.get(kind::NODE, "", NODE).await?;
        assert_eq!(node["spec"]["unschedulable"], Value::Null);
        assert_eq!(
            node["metadata"]["annotations"]["decant.dev/cordon"],
            Value::Null
        );
        rig.event("Uncordoned").await?;
        assert_eq!(rig.apps().await?, ["web"]);
        Ok(())
    });
}

#[test]
fn a_cordon_that_was_there_first_stays_unless_it_is_adopted() {
    run(async {
        let rig = Rig::start().await?;
        rig.set_cordon(NODE, true).await?;
        for intent in [NodeIntent::Drain, NodeIntent::Cordon, NodeIntent::Release] {
            rig.give(command(intent));
            rig.done().await?;
        }
        assert!(rig.is_cordoned(NODE).await?);
        assert_eq!(
            rig.until(|received| received.nodes[NODE].cordoned)
                .await?
                .nodes[NODE]
                .cordon,
            None
        );

        for intent in [NodeIntent::Adopt, NodeIntent::Release] {
            rig.give(command(intent));
            rig.done().await?;
        }
        assert!(!rig.is_cordoned(NODE).await?);
        Ok(())
    });
}

#[test]
fn a_cordon_that_the_tenant_sets_just_before_ours_lands_gets_no_mark() {
    run(async {
        let rig = Rig::start().await?;
        let (cluster, agent) = (rig.guest.clone(), format!(":{}:", rig.namespace));
        let tenant_first = move |request: Value| {
            let (cluster, ours) = (
                cluster.clone(),
                request.text("/userInfo/username").contains(&agent),
            );
            async move {
                if ours {
                    cluster.set_cordon(NODE, true).await.unwrap();
                }
                None
            }
        };
        rig.webhook("UPDATE", "nodes", tenant_first).await?;
        rig.give(command(NodeIntent::Cordon));
        rig.done().await?;
        let node = rig.get(kind::NODE, "", NODE).await?;
        assert_eq!(node["spec"]["unschedulable"], true);
        assert_eq!(
            node["metadata"]["annotations"]["decant.dev/cordon"],
            Value::Null
        );
        assert_eq!(
            rig.writes(1, |write| write.resource == "nodes").await?[0].code,
            409
        );
        Ok(())
    });
}

#[test]
fn a_notice_is_a_condition_and_an_event_until_it_is_taken_back() {
    run(async {
        let rig = Rig::start().await?;
        for notice in ["restarts by 12:00", "restarts by 13:00"] {
            rig.give(NodeCommand {
                notice: notice.into(),
                ..command(NodeIntent::Announce)
            });
            rig.done().await?;
            let node = rig.get(kind::NODE, "", NODE).await?;
            assert!(node.is("Ready") && node.is("DecantRestartPending"));
            assert_eq!(
                node.condition("DecantRestartPending").unwrap()["message"],
                notice
            );
            assert!(rig.decider.received(GUEST).nodes[NODE].announced);
            assert_eq!(rig.event("RestartPending").await?, "restarts by 12:00");
        }
        assert!(!rig.is_cordoned(NODE).await?);
        rig.give(command(NodeIntent::Announce));
        rig.done().await?;
        let node = rig.get(kind::NODE, "", NODE).await?;
        assert!(node.is("Ready") && node.condition("DecantRestartPending").is_none());
        Ok(())
    });
}

#[test]
fn a_node_that_does_not_exist_is_not_drained() {
    run(async {
        let rig = Rig::start().await?;
        rig.delete(kind::NODE, "", NODE).await?;
        rig.until(|received| received.nodes.is_empty()).await?;
        rig.drain();
        assert_eq!(
            rig.reports(Outcome::Refused).await?.message,
            "the guest has no Node node"
        );
        rig.add_node(NODE).await?;
        rig.done().await?;
        assert!(rig.is_cordoned(NODE).await?);
        Ok(())
    });
}

#[test]
fn a_gap_in_the_view_is_reported_and_the_drain_goes_on_after_it() {
    run(async {
        let mut rig = Rig::start().await?;
        rig.pod("first", json!({})).await?;
        rig.protected_pod("second", json!({})).await?;
        rig.drain();
        rig.progress(|progress| progress.pods_done == 1).await?;
        rig.api.cut();
        rig.until(|received| !received.synced && received.partial.contains("unreachable"))
            .await?;
        assert!(rig.agent.unready().await?.contains("nodes: not ready"));
        rig.open_pdb("second").await?;
        rig.api.restore();
        rig.agent.ready().await?;
        let progress = rig.done().await?;
        assert_eq!((progress.pods_done, progress.pods_lost), (2, 2));
        Ok(())
    });
}

#[test]
fn a_drain_shows_in_the_agents_state_metrics_and_spans() {
    run(async {
        let collector = Collector::start().await?;
        let rig = Rig::with(Guest::lease().await?, |launch| {
            launch.tracing_to(collector.addr)
        })
        .await?;
        rig.pod("web", json!({})).await?;
        rig.drain();
        rig.done().await?;

        let method = "decant.v1.GuestActuatorService/GetGuestState";
        let mut grpcurl = Tool::Grpcurl.command()?;
        grpcurl.args(["-plaintext", &rig.agent.addr().to_string(), method]);
        let state: Value = serde_json::from_str(&Output::of(&mut grpcurl).await?.success()?)?;
        let state = &state["guests"][0];
        assert_eq!(
            (&state["guest"], &state["link"]["acting"]),
            (&json!(GUEST), &json!(true))
        );
        assert_eq!(state["nodes"][0]["cordoned"], true);
        assert_eq!(state["tasks"][0]["report"]["outcome"], "OUTCOME_DONE");
        for series in [
            "decant_guest_drains ",
            "decant_guest_views{state=\"complete\"",
            "decant_guest_node_writes_total",
        ] {
            assert_eq!(rig.agent.metric(series).await?, 1.0, "{series}");
        }

        rig.decider.command(GUEST, NODE, None);
        eventually("the calls are beneath the command's span", async || {
            ensure!(
                rig.agent
                    .metric("decant_guest_pod_calls_total{call=\"evict\"")
                    .await?
                    == 1.0
            );
            let spans = collector.spans();
            let drain = spans
                .iter()
                .find(|span| span.name == "drain" && span.parent == FakeDecider::SPAN);
            for call in ["cordon node", "evict pod", "list pods"] {
                let mut beneath = spans
                    .iter()
                    .filter(|s| drain.is_some_and(|d| s.parent == d.id));
                ensure!(
                    beneath.any(|s| s.name == call && s.trace == FakeDecider::TRACE),
                    "{spans:#?}"
                );
            }
            Ok(())
        })
        .await
    });
}

#[test]
fn wrong_flags_get_one_line_with_the_cause() {
    run(async {
        for (args, cause) in [
            ("--log-format=text", "--guest <NAMESPACE/NAME>|--discover"),
            ("--guest=prod", "expected NAMESPACE/NAME"),
            ("--guest=a/b --discover", "cannot be used with"),
            ("--guest=a/b --discover-namespace=a", "cannot be used with"),
            ("--discover --own-pod=a/b", "--guest"),
            ("--discover --stuck-pod-timeout=60", "with a unit"),
            ("--discover", "cannot use the kubeconfig missing"),
        ] {
            let launch = FakeDecider::start().await?.actuator("missing".as_ref())?;
            let Output { code, stderr, .. } = launch.args(args.split(' ')).output().await?;
            assert!(
                code > Some(0) && stderr.lines().count() == 1 && stderr.contains(cause),
                "{stderr}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_variable_that_turns_discovery_off_does_not_turn_it_on() {
    run(async {
        for (arg, cause) in [
            ("--log-format=text", "pass --guest"),
            ("--guest=a/b", "cannot use the kubeconfig missing"),
        ] {
            let launch = FakeDecider::start().await?.actuator("missing".as_ref())?;
            let launch = launch.env("DECANT_DISCOVER", "false").args([arg]);
            let stderr = launch.output().await?.stderr;
            assert!(stderr.contains(cause), "{stderr}");
        }
        Ok(())
    });
}

#[test]
fn a_cordon_and_a_notice_of_release_0_1_are_lifted() {
    run(async {
        let rig = Rig::start().await?;
        let mut cordon = annotated(
            "decant.dev/cordon",
            r#"{"bootId":"boot","evacuation":"evacuation","vmiUid":"vmi"}"#,
        );
        cordon["spec"]["unschedulable"] = true.into();
        rig.patch(kind::NODE, "", NODE, cordon).await?;
        let notice = json!({"type": "DecantRestartPending", "status": "True", "message": "soon"});
        rig.update(kind::NODE, "", "node/status", |node| {
            node["status"]["conditions"]
                .as_array_mut()
                .unwrap()
                .push(notice.clone());
        })
        .await?;
        let received = rig.until(|received| received.nodes[NODE].announced).await?;
        assert_eq!(received.nodes[NODE].cordon, Some(mark()));
        rig.give(command(NodeIntent::Release));
        rig.done().await?;
        let node = rig.wait_in_service(NODE).await?;
        assert!(node.condition("DecantRestartPending").is_none());
        Ok(())
    });
}

#[test]
fn a_cordoned_node_leaves_its_load_balancers_unless_it_is_their_last() {
    const LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    run(async {
        let rig = Rig::start().await?;
        let after = async |intent| {
            rig.give(command(intent));
            rig.done().await?;
            anyhow::Ok(rig.get(kind::NODE, "", NODE).await?["metadata"]["labels"][LABEL].take())
        };
        assert_eq!(after(NodeIntent::Cordon).await?, Value::Null);
        after(NodeIntent::Release).await?;
        rig.add_node("other").await?;
        rig.until(|received| received.nodes.get("other").is_some_and(|node| node.ready))
            .await?;
        assert_eq!(after(NodeIntent::Cordon).await?, "decant");
        assert_eq!(after(NodeIntent::Release).await?, Value::Null);

        // The tenant makes the cordon their own.
        after(NodeIntent::Cordon).await?;
        let unmark = json!({"metadata": {"annotations": {"decant.dev/cordon": null}}});
        rig.patch(kind::NODE, "", NODE, unmark).await?;
        rig.wait(kind::NODE, "", NODE, |node| {
            node["metadata"]["labels"][LABEL].is_null()
        })
        .await?;
        after(NodeIntent::Release).await?;

        let own = json!({"metadata": {"labels": {LABEL: ""}}, "spec": {"unschedulable": null}});
        rig.patch(kind::NODE, "", NODE, own).await?;
        rig.until(|received| !received.nodes[NODE].cordoned).await?;
        assert_eq!(after(NodeIntent::Cordon).await?, "");
        assert_eq!(after(NodeIntent::Release).await?, "");
        Ok(())
    });
}
