//! One guest sends, on all the streams that it may open, the largest messages that it may send, made
//! of nothing but empty nodes. Decoded, each would take over 100 MiB.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, future::try_join_all, stream};
use prost::bytes::Bytes;
use tokio::time::{Instant, sleep};
use tonic::{Code, Request, Status, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::Row;
use crate::{Cluster, harness::Install, kind, secs};

const STREAMS: usize = 16;
/// Longer than the lease, so that a leader that could not renew it would lose it.
const LASTS: Duration = secs(12);
const EMPTY_NODE: [u8; 2] = [0x0a, 0];

/// A `LinkRequest` with its `GuestUpdate` encoded already.
#[derive(Clone, prost::Message)]
struct Encoded {
    #[prost(bytes = "bytes", tag = "4")]
    guest: Bytes,
}

pub(super) async fn run() -> Result<Vec<Row>> {
    let install = Install::new(&Cluster::start("flood").await?, "decant-system").await?;
    let mut decider = install.decider().await?.start()?;
    decider.ready().await?;
    let mut channels = vec![];
    for _ in 0..STREAMS {
        channels.push(install.channel("guest/a/flood", decider.addr()).await?);
    }
    let (idle, term_before) = (decider.peak_memory()?, term(&install).await?);

    let guest = Bytes::from(EMPTY_NODE.repeat((1 << 19) - 4));
    let floods = channels
        .into_iter()
        .map(|channel| flood(channel, guest.clone()));
    let refusals: Vec<_> = try_join_all(floods).await?.into_iter().flatten().collect();
    let uncounted = refusals
        .iter()
        .find(|it| it.code() != Code::ResourceExhausted);
    ensure!(uncounted.is_none(), "a message was decoded: {uncounted:?}");
    let for_entries = refusals
        .iter()
        .filter(|it| it.message().contains("entries"))
        .count();

    let more = decider.peak_memory()? - idle;
    let kept =
        term(&install).await? == term_before && decider.metric("decant_leader ").await? == 1.0;
    Ok(vec![Row::new(
        format!("one guest's {STREAMS} streams of 1 MiB messages of empty entries, for {LASTS:?}"),
        format!(
            "{for_entries} refused for their entries and the rest for their rate; {more:.0} MiB above the idle {idle:.0} MiB; the Lease {}",
            if kept { "kept" } else { "lost" }
        ),
        "refused before decoding, under 64 MiB more, the Lease kept",
        for_entries > 0 && more < 64.0 && kept,
    )])
}

/// Opens a stream anew whenever one is ended, and returns how they were.
async fn flood(channel: Channel, guest: Bytes) -> Result<Vec<Status>> {
    let (mut client, start) = (Grpc::new(channel), Instant::now());
    let mut refusals = vec![];
    while start.elapsed() < LASTS {
        client.ready().await?;
        let messages = stream::iter([Encoded {
            guest: guest.clone(),
        }])
        .chain(stream::pending());
        let path = "/decant.v1.AgentService/Link".parse()?;
        let call = async {
            let answer =
                client.streaming(Request::new(messages), path, ProstCodec::<_, ()>::default());
            answer.await?.into_inner().message().await
        };
        refusals.push(call.await.err().context("the stream was not refused")?);
        // Without a pause, opening streams would use up the rate, and no message would be read.
        sleep(secs(1)).await;
    }
    Ok(refusals)
}

/// What changes when a leader loses the Lease, even if it takes it again.
async fn term(install: &Install) -> Result<serde_json::Value> {
    let lease = install
        .management
        .get(kind::LEASE, &install.namespace, "decant-decider")
        .await?;
    let acquired = &lease["spec"]["acquireTime"];
    ensure!(acquired.is_string(), "nobody holds {lease}");
    Ok(acquired.clone())
}
