//! An agent's links, and the renewal of its certificate.

use decant_proto::v1::Standby;

use super::*;

#[tokio::test]
async fn a_link_refuses_older_generations_and_epochs_and_drops_what_was_queued() {
    let mut rig = Rig::start().await;
    let mut link = rig
        .dialer(&rig.security("guest/a/b"))
        .link(Subject::Guest("a/b".into()));
    let stream = rig.welcome(&mut link, 5).await;
    for generation in [2, 1, 3] {
        stream.command(5, generation).await;
    }
    for expected in [2, 3] {
        assert!(matches!(soon(link.next()).await, Event::Command(c) if c.generation == expected));
    }

    stream.command(5, 4).await;
    stream.send(5, Down::Standby(Standby {})).await;
    soon(link.state().wait_for(|state| !state.acting))
        .await
        .unwrap();
    assert!(matches!(link.next().await, Event::Disconnected));

    drop(stream);
    let deposed = rig.stream().await;
    deposed.send(4, Down::Welcome(Welcome::default())).await;
    soon(
        link.state()
            .wait_for(|state| state.message.contains("epoch 4")),
    )
    .await
    .unwrap();
    assert!(rig.process.readiness.report().1.contains("epoch 4"));
    let _current = rig.welcome(&mut link, 6).await;
    assert!(rig.process.readiness.report().0);
}

#[tokio::test]
async fn a_thousand_links_share_one_connection_and_end_when_dropped() {
    let mut rig = Rig::start().await;
    let dialer = rig.dialer(&rig.security("guests/*/*"));
    let links: Vec<_> = (0..1000)
        .map(|n| dialer.link(Subject::Guest(format!("a/{n}"))))
        .collect();
    let mut streams = Vec::new();
    for _ in &links {
        streams.push(rig.stream().await);
    }
    drop(links);
    for stream in streams {
        soon(stream.down.closed()).await;
    }
}

#[tokio::test]
async fn an_ageing_certificate_renews_itself_and_is_saved() {
    let rig = Rig::start().await;
    let dir = tempfile::tempdir().unwrap();
    let old = bundle(&rig.ca, "guest/a/b", pki::DEFAULT_LIFETIME.mul_f64(0.7));
    old.write_dir(dir.path()).unwrap();
    let _dialer = rig.dialer(&Security::Tls(Credentials::from_dir(dir.path()).unwrap()));
    let saved = || Bundle::read_dir(dir.path()).unwrap();
    soon(async {
        while saved() == old {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    assert!(saved().certificate().unwrap().not_after > old.certificate().unwrap().not_after);
    assert!(rig.open(&tls(saved())).await.is_ok());
}
