//! Whom the server admits, and for how long.

use tonic::Code;

use super::*;
use crate::grpc::limits::Limits;

#[tokio::test]
async fn each_way_of_failing_to_connect_names_its_cause() {
    let rig = Rig::start().await;
    let foreign = bundle(&new_ca(), "guest/a/b", Duration::ZERO);
    rig.assert_refuses(&tls(foreign.clone()), "not from a CA in ca.crt")
        .await;
    rig.assert_refuses(
        &tls(Bundle {
            ca: rig.ca.trusted(),
            ..foreign
        }),
        "does not trust",
    )
    .await;
    let expired = bundle(&rig.ca, "guest/a/b", pki::DEFAULT_LIFETIME * 2);
    rig.assert_refuses(&tls(expired), "has expired").await;
    rig.assert_refuses(&Security::Plaintext, "use --tls-dir")
        .await;

    let guest = rig.security("guest/a/b");
    let impostor = Rig::serve(rig.security("guest/x/y"), new_ca(), None).await;
    impostor
        .assert_refuses(&guest, "is guest/x/y, not the decider")
        .await;
    let plain = Rig::serve(Security::Plaintext, new_ca(), None).await;
    plain.assert_refuses(&guest, "does not speak TLS").await;
}

#[tokio::test]
async fn a_method_is_refused_unless_a_rule_names_the_callers_role() {
    let rig = Rig::start().await;
    assert!(rig.caller("guest/a/b").await.idle_stream().await.is_ok());
    let refusal = rig
        .caller("viewer/v")
        .await
        .idle_stream()
        .await
        .unwrap_err();
    assert_eq!(
        refusal.message(),
        "viewer/v may not call /decant.v1.AgentService/Link"
    );

    let operator = connect::open(
        std::slice::from_ref(&rig.address),
        &rig.security("operator/o"),
    )
    .await;
    let mut unlisted = decant_proto::v1::decider_service_client::DeciderServiceClient::new(
        operator.unwrap().channel,
    );
    let refusal = unlisted
        .list_agents(Request::new(Default::default()))
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
}

#[tokio::test]
async fn revoking_an_identity_ends_its_stream_at_both_ends_and_no_other() {
    let mut rig = Rig::start().await;
    let mut doomed = rig.caller("guest/a/b").await.idle_stream().await.unwrap();
    let mut ours = rig.stream().await;
    let mut spared = rig.caller("guest/a/c").await.idle_stream().await.unwrap();
    rig.revoked
        .send_modify(|list| list.revoke("guest/a/b".parse().unwrap()));

    assert!(
        soon(doomed.message())
            .await
            .unwrap_err()
            .message()
            .contains("revoked")
    );
    assert!(soon(ours.up.message()).await.is_err());
    rig.assert_refuses(&rig.security("guest/a/b"), "revoked")
        .await;
    rig.stream().await.command(1, 1).await;
    assert!(soon(spared.message()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_stream_ends_when_its_certificate_expires() {
    let rig = Rig::start().await;
    let dying = bundle(
        &rig.ca,
        "guest/a/b",
        pki::DEFAULT_LIFETIME - Duration::from_secs(3),
    );
    let ended = async {
        let mut stream = rig
            .open(&tls(dying))
            .await?
            .idle_stream()
            .await
            .map_err(|s| s.to_string())?;
        stream.message().await.map_err(|status| status.to_string())
    };
    assert!(soon(ended).await.unwrap_err().contains("expired"));
}

#[tokio::test]
async fn a_guest_past_a_limit_is_told_which_and_another_guest_is_served() {
    let mut rig = Rig::start().await;
    let mut greedy = rig.caller("guest/a/b").await;
    let csr = "x".repeat(limits::MESSAGE_BYTES);
    let refusal = greedy.0.renew(RenewRequest { csr }).await.unwrap_err();
    assert!(
        refusal.message().contains("bytes is over the limit"),
        "{refusal}"
    );

    let reason = "x".repeat(limits::MESSAGE_BYTES / 2);
    let message = Some(link::Message::Partial(decant_proto::v1::Partial { reason }));
    let flood = futures::stream::repeat(LinkRequest { message });
    let mut answers = rig
        .caller("guest/a/flood")
        .await
        .0
        .link(flood)
        .await
        .unwrap()
        .into_inner();
    let mut ours = rig.stream().await;
    soon(async { while ours.up.message().await.is_ok() {} }).await;
    let refusal = soon(answers.message()).await.unwrap_err();
    assert_eq!(refusal.message(), "over the limit of 500 messages a second");

    let mut open = Vec::new();
    for _ in 0..Limits::GUEST.calls {
        open.push(greedy.idle_stream().await.unwrap());
    }
    let refusal = greedy.idle_stream().await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "guest/a/b is at its limit of 16 open calls"
    );
    assert!(rig.caller("guest/a/c").await.idle_stream().await.is_ok());
}

#[tokio::test]
async fn new_files_are_used_without_a_restart_once_they_fit_together() {
    let (dir, old, new) = (tempfile::tempdir().unwrap(), new_ca(), new_ca());
    bundle(&old, "decider", Duration::ZERO)
        .write_dir(dir.path())
        .unwrap();
    let security = Security::Tls(Credentials::from_dir(dir.path()).unwrap());
    let rig = Rig::serve(security, old, None).await;
    let renewed = bundle(&new, "decider", Duration::ZERO);
    std::fs::write(dir.path().join("tls.key"), &renewed.key).unwrap();
    rig.caller("guest/a/b").await;

    renewed.write_dir(dir.path()).unwrap();
    assert!(
        rig.open(&tls(bundle(&new, "guest/a/b", Duration::ZERO)))
            .await
            .is_ok()
    );
    rig.assert_refuses(&rig.security("guest/a/b"), "not from a CA")
        .await;
}

#[tokio::test]
async fn a_follower_passes_a_caller_on_until_the_leader_changes() {
    let mut leader = Rig::start().await;
    let (state, following) = watch::channel(State::Following(Some(leader.address.clone())));
    let follower = Rig::serve(
        leader.security("decider"),
        leader.ca.clone(),
        Some(following),
    )
    .await;
    let mut stream = follower
        .caller("guest/a/b")
        .await
        .idle_stream()
        .await
        .unwrap();
    let _at_the_leader = leader.stream().await;

    state.send_replace(State::Vacant);
    assert!(soon(stream.message()).await.is_err());
    follower
        .assert_refuses(
            &leader.security("guest/a/b"),
            "no replica of the decider leads",
        )
        .await;
}
