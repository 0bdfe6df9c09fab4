//! Which of an agent's streams the decider listens to, and how much it takes from one.

use anyhow::{Context, ensure};
use decant_proto::v1::{
    GuestUpdate, Hello, LinkRequest, Node, Synced,
    agent_service_client::AgentServiceClient,
    hello::Subject,
    link_request::Message,
    link_response::Message::{Standby, Welcome},
};
use decant_tests::{eventually, patience, run};
use tokio::sync::mpsc;
use tonic::Code;

use crate::identities::{guest, link, lone_decider, partial, refusal};

fn hello(process: u64) -> Message {
    Message::Hello(Hello {
        subject: Some(Subject::Guest("a/b".into())),
        process,
        ..Hello::default()
    })
}

fn nodes(names: impl Iterator<Item = usize>) -> Message {
    let node = |name: usize| Node {
        name: name.to_string(),
        ..Node::default()
    };
    Message::Guest(GuestUpdate {
        nodes: names.map(node).collect(),
        removed_nodes: vec![],
    })
}

#[test]
fn a_stream_takes_the_place_of_its_own_process_and_stands_by_for_another() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let connect = async |process| {
            let channel = install.channel("guest/a/b", decider.addr()).await?;
            let mut stream = link(channel, vec![hello(process)]).await?;
            let greeting = stream.message().await?.and_then(|it| it.message);
            anyhow::Ok((stream, greeting))
        };
        let (mut first, _) = connect(1).await?;
        let (_second, greeting) = connect(1).await?;
        assert!(matches!(greeting, Some(Welcome(_))), "{greeting:?}");
        assert_eq!(first.message().await.unwrap_err().code(), Code::Aborted);
        assert!(matches!(connect(2).await?.1, Some(Standby(_))));
        Ok(())
    });
}

#[test]
fn a_stream_that_the_decider_has_ended_is_no_longer_read() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let channel = install.channel("guest/a/b", decider.addr()).await?;
        let (requests, mut outgoing) = mpsc::channel(1);
        let message = Some(hello(1));
        requests.send(LinkRequest { message }).await?;
        let outgoing = futures::stream::poll_fn(move |cx| outgoing.poll_recv(cx));
        let mut client = AgentServiceClient::new(channel.clone());
        let mut first = client.link(outgoing).await?.into_inner();
        first.message().await?;

        let _second = link(channel, vec![hello(1)]).await?;
        assert_eq!(first.message().await.unwrap_err().code(), Code::Aborted);
        tokio::time::timeout(patience(), requests.closed())
            .await
            .context("the stream is still open towards the decider")
    });
}

#[test]
fn nothing_is_gathered_from_a_standby() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let channel = install.channel("guest/a/b", decider.addr()).await?;
        let mut acting = link(channel.clone(), vec![hello(1)]).await?;
        acting.message().await?;

        // Gathered, the two parts would be over the limit before the second Hello is read.
        let (one, two) = (nodes(0..3000), nodes(3000..6000));
        let status = refusal(channel, vec![hello(2), partial(""), one, two, hello(2)]).await?;
        assert_eq!(status.message(), "Hello comes only once");
        Ok(())
    });
}

#[test]
fn an_update_with_more_entries_than_a_guest_has_nodes_is_refused() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let channel = install.channel("guest/a/b", decider.addr()).await?;
        let (synced, same) = (Message::Synced(Synced {}), std::iter::repeat_n(0, 20_000));
        let messages = vec![hello(1), partial(""), synced, nodes(same), hello(1)];
        let status = refusal(channel, messages).await?;
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        Ok(())
    });
}

#[test]
fn a_refused_hello_is_counted() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let channel = install.channel("guest/a/b", decider.addr()).await?;
        refusal(channel, vec![guest("a/c")]).await?;
        let series = r#"decant_grpc_refusals_total{cause="PermissionDenied"}"#;
        eventually(series, async || {
            ensure!(decider.metric(series).await? == 1.0);
            Ok(())
        })
        .await
    });
}
