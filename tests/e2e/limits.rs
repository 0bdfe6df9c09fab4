//! Requests that would cost the decider too much are refused, and it serves on.

use decant_proto::v1::{GuestUpdate, Node, PlanRequest, link_request::Message};
use decant_tests::{Scenario, run};
use tonic::Code;

use crate::identities::{guest, lone_decider, partial, refusal};

#[test]
fn a_message_of_empty_entries_is_refused_before_it_is_decoded() {
    run(async {
        let (install, decider) = lone_decider(&[]).await?;
        let channel = install.channel("guest/a/b", decider.addr()).await?;
        // The decider would cut these addresses short and take the node, had it decoded them.
        let node = Node {
            addresses: vec![String::new(); 100_000],
            ..Node::default()
        };
        let update = Message::Guest(GuestUpdate {
            nodes: vec![node],
            ..GuestUpdate::default()
        });
        let status = refusal(channel, vec![guest("a/b"), partial(""), update]).await?;
        assert_eq!(
            (status.code(), status.message()),
            (
                Code::ResourceExhausted,
                "a message's lists are over the limit of 8192 entries"
            )
        );
        Ok(())
    });
}

#[test]
fn a_plan_may_name_a_thousand_hosts_and_no_more() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        s.add([s.vm("a")]).await?;
        let plan = async |count| {
            let hosts = vec![s.hosts[0].clone(); count];
            anyhow::Ok(s.api().await?.plan(PlanRequest { hosts }).await)
        };
        assert_eq!(plan(1000).await??.into_inner().vms.len(), 1);
        let status = plan(1001).await?.unwrap_err();
        assert_eq!(
            (status.code(), status.message()),
            (
                Code::InvalidArgument,
                "a plan may name 1000 hosts at most, and this one names 1001"
            )
        );
        Ok(())
    });
}
