//! Who may say what to the real programs.

use anyhow::{Context, Result, ensure};
use decant_proto::v1::{
    GuestUpdate, Hello, InfraUpdate, LinkRequest, ListAgentsRequest, Node, Partial, Synced,
    agent_service_client::AgentServiceClient, hello::Subject, link_request::Message,
};
use decant_runtime::{pki::Bundle, revocation};
use decant_tests::{
    Object,
    cluster::unique,
    eventually,
    harness::{INFRA, Install, Program, Scenario, Service},
    kubevirt::{Infra, Pool, Vm},
    patience, run, secs, stays,
};
use futures::{StreamExt, stream};
use prost::Message as _;
use serde_json::json;
use tonic::{Code, Status, transport::Channel};

const IDENTITIES: [&str; 6] = [
    "decider",
    "infra/i",
    "guest/a/b",
    "guests/*/*",
    "operator/o",
    "viewer/v",
];

/// An installation with a decider and nothing else.
pub async fn lone_decider(args: &[&str]) -> Result<(Install, Service)> {
    let install = Install::new(&*Infra::shared().await?, &unique("decant-")).await?;
    let mut decider = install.decider().await?.args(args).start()?;
    decider.ready().await?;
    Ok((install, decider))
}

/// Every method of the API whose service's name starts with `prefix`, so that none is forgotten.
fn methods(prefix: &str) -> Result<Vec<String>> {
    let files = prost_types::FileDescriptorSet::decode(decant_proto::DESCRIPTOR)?.file;
    let services = files
        .iter()
        .flat_map(|file| &file.service)
        .filter(|s| s.name().starts_with(prefix));
    Ok(services
        .flat_map(|s| {
            s.method
                .iter()
                .map(|m| format!("/decant.v1.{}/{}", s.name(), m.name()))
        })
        .collect())
}

/// The names of those `methods` that get past authorisation with an empty request.
async fn allowed(channel: Channel, methods: &[String]) -> Result<String> {
    let mut grpc = tonic::client::Grpc::new(channel);
    let mut names = vec![];
    for method in methods {
        grpc.ready().await?;
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let answer = grpc
            .server_streaming(tonic::Request::new(()), method.parse()?, codec)
            .await;
        if !answer.is_err_and(|status| status.code() == Code::PermissionDenied) {
            names.extend(method.rsplit('/').next());
        }
    }
    Ok(names.join(" "))
}

#[test]
fn each_identity_may_make_its_own_calls_and_no_others() {
    run(async {
        let s = Scenario::setup().start().await?;
        let reads = "ListEvacuations GetEvacuation WatchEvacuations ListAgents ListHosts Plan Diagnose GetEffectivePolicy";
        let of_decider = [methods("Agent")?, methods("Decider")?].concat();
        for identity in IDENTITIES {
            let expected = match identity {
                "decider" => String::new(),
                "viewer/v" => format!("Renew {reads} PlanRoll ListMaintenances"),
                "operator/o" => format!(
                    "Renew {reads} Cancel Force Release Pause Resume PlanRoll StartMaintenance ListMaintenances PauseMaintenance ReleaseHost CancelMaintenance"
                ),
                _ => "Link Renew".to_owned(),
            };
            let channel = s.install.channel(identity, s.decider.addr()).await?;
            assert_eq!(allowed(channel, &of_decider).await?, expected, "{identity}");

            for (service, actuator) in [("Infra", &s.infra_agent), ("Guest", &s.guest_agents[0])] {
                let channel = s
                    .install
                    .actuator_channel(identity, actuator.addr())
                    .await?;
                let may_look = !allowed(channel, &methods(service)?).await?.is_empty();
                assert_eq!(
                    may_look,
                    matches!(identity, "operator/o" | "viewer/v"),
                    "{identity} at {service}"
                );
            }
        }
        Ok(())
    });
}

fn hello(subject: Subject) -> Message {
    Message::Hello(Hello {
        subject: Some(subject),
        ..Hello::default()
    })
}

pub fn guest(name: &str) -> Message {
    hello(Subject::Guest(name.into()))
}

pub fn partial(reason: &str) -> Message {
    Message::Partial(Partial {
        reason: reason.into(),
    })
}

/// Opens a link that sends `messages` and then stays open.
pub async fn link(
    channel: Channel,
    messages: Vec<Message>,
) -> Result<tonic::Streaming<decant_proto::v1::LinkResponse>, Status> {
    let requests = stream::iter(messages).map(|message| LinkRequest {
        message: Some(message),
    });
    Ok(AgentServiceClient::new(channel)
        .link(requests.chain(stream::pending()))
        .await?
        .into_inner())
}

/// How the decider ends a link that sends `messages`.
pub async fn refusal(channel: Channel, messages: Vec<Message>) -> Result<Status> {
    let listen = async {
        let mut responses = link(channel, messages).await?;
        while responses.message().await?.is_some() {}
        Ok(())
    };
    tokio::time::timeout(patience(), listen)
        .await
        .context("it was accepted")?
        .err()
        .context("no reason was given")
}

#[test]
fn an_agent_speaks_only_for_what_its_certificate_names() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let infra = |name: &str| hello(Subject::Infra(name.into()));
        let (nodes, vms) = (
            Message::Guest(GuestUpdate::default()),
            Message::Infra(InfraUpdate::default()),
        );
        for (identity, messages) in [
            ("guest/a/b", vec![guest("a/c")]),
            ("guest/a/b", vec![guest("c/b")]),
            ("guest/a/b", vec![infra("b")]),
            ("guests/a/*", vec![guest("c/b")]),
            ("guests/*/*", vec![infra("i")]),
            ("infra/i", vec![infra("j")]),
            ("infra/i", vec![guest("i/i")]),
        ] {
            let status =
                refusal(install.channel(identity, decider.addr()).await?, messages).await?;
            assert_eq!(
                status.code(),
                Code::PermissionDenied,
                "{identity}: {status}"
            );
        }
        for (identity, messages) in [
            ("guest/a/b", vec![nodes.clone()]),
            ("guest/a/c", vec![guest("a/c"), partial(""), vms]),
            ("guest/a/d", vec![guest("a/d"), guest("a/e")]),
            ("infra/i", vec![infra("i"), partial(""), nodes]),
        ] {
            let status =
                refusal(install.channel(identity, decider.addr()).await?, messages).await?;
            assert!(
                matches!(
                    status.code(),
                    Code::PermissionDenied | Code::InvalidArgument
                ),
                "{identity}: {status}"
            );
        }
        let mut own = link(
            install.channel("guests/a/*", decider.addr()).await?,
            vec![guest("a/z")],
        )
        .await?;
        assert!(own.message().await?.is_some());
        Ok(())
    });
}

#[test]
fn a_guest_with_too_many_nodes_is_refused_and_its_text_stays_text() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let nodes = (0..20_000)
            .map(|n| Node {
                name: n.to_string(),
                ..Node::default()
            })
            .collect();
        let nodes = Message::Guest(GuestUpdate {
            nodes,
            removed_nodes: vec![],
        });
        let snapshot = vec![
            guest("a/big"),
            partial(""),
            nodes,
            Message::Synced(Synced {}),
        ];
        let status = refusal(
            install.channel("guest/a/big", decider.addr()).await?,
            snapshot,
        )
        .await?;
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");

        let hostile = format!("marker\x1b[2J\nFORGED {}", "x".repeat(100_000));
        let subject = Some(Subject::Guest("a/loud".into()));
        let hello = Message::Hello(Hello {
            subject,
            replica: hostile.clone(),
            version: hostile.clone(),
            process: 0,
        });
        let _open = link(
            install.channel("guest/a/loud", decider.addr()).await?,
            vec![hello, partial(&hostile)],
        )
        .await?;
        let mut api = install.api(decider.addr()).await?;
        let shown = eventually("its reason is shown", async || {
            let agents = api
                .list_agents(ListAgentsRequest {})
                .await?
                .into_inner()
                .agents;
            agents
                .into_iter()
                .find(|agent| agent.message.contains("marker"))
                .context("not yet")
        })
        .await?;
        for text in [shown.message, shown.replica, shown.version] {
            assert!(
                text.len() <= 1024 && !text.contains(char::is_control),
                "{text:.80?}"
            );
        }
        let log = decider.log();
        assert!(!log.contains('\x1b') && !log.contains("\nFORGED"));
        assert!(!decider.get("/metrics").await?.1.contains("marker"));
        Ok(())
    });
}

#[test]
fn a_vm_of_another_infra_cluster_reaches_a_guest_only_once_the_policy_grants_it() {
    run(async {
        let setup = Scenario::setup().args(Program::Decider, &["--home-infra=elsewhere"]);
        let s = setup.start().await?;
        s.add([Vm::new("vm").of(s.guest()).not_migratable()])
            .await?;
        s.mark_host(0).await?;
        s.rests_in("vm", "Waiting/NotGranted").await?;
        assert!(!s.guest().is_cordoned("vm").await? && s.deleted().is_empty());

        s.change_policy(json!({"allowVmsFrom": [{"infra": INFRA, "namespace": s.namespace}]}))
            .await?;
        assert_eq!(
            s.reaches("vm", "Restarted")
                .await?
                .text("/status/node/name"),
            "vm"
        );
        Ok(())
    });
}

#[test]
fn a_revoked_agent_is_cut_off_until_it_is_given_a_new_certificate() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let pool = Pool::new(&Infra::shared().await?, 1).await?;
        let (client, identity) = (install.management.client(), "infra/i");
        let dir = install.tls_dir(identity)?;
        let stolen = Bundle::read_dir(&dir)?;
        let mut agent = install
            .infra_actuator("i", &pool, decider.addr())
            .await?
            .flag("--tls-dir", &dir)
            .start()?;
        agent.ready().await?;

        let revoked = stolen.certificate()?;
        revocation::update(&client, &install.namespace, |list| {
            list.revoke(revoked.identity.clone())
        })
        .await?;
        let told = async || {
            ensure!(agent.unready().await?.contains("revoked"));
            Ok(())
        };
        eventually("the agent says why it is out", told).await?;
        stays("it stays out", secs(1), async || {
            ensure!(agent.get("/readyz").await?.0 == 503);
            Ok(())
        })
        .await?;

        let fresh = Bundle::read_dir(&install.tls_dir(identity)?)?;
        let admitted = fresh.certificate()?;
        revocation::update(&client, &install.namespace, |list| list.admit(&admitted)).await?;
        fresh.write_dir(&dir)?;
        agent.ready().await?;
        let refusal = crate::certificates::connect(stolen, &decider)
            .await
            .err()
            .context("the old one works")?;
        assert!(refusal.to_string().contains("revoked"), "{refusal}");
        Ok(())
    });
}
