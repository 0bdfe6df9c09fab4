//! Races that a real API server cannot be made to run in a chosen order. The test answers each call.

use decant_proto::v1::VmIntent::{self, *};
use decant_runtime::http::Metrics;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::{
    feed::Change,
    objects::fixtures::{key, launcher, migration, migration_json, vm, vm_json, vmi, vmi_json},
    view,
};

const VMI: &str = "virtualmachineinstances/w";
const VM: &str = "virtualmachines/w";
const VMIM: &str = "virtualmachineinstancemigrations/ours";
const CREATE: &str = "POST virtualmachineinstancemigrations";

struct Call {
    line: String,
    body: Value,
    answer: oneshot::Sender<(u16, Value)>,
}

impl Call {
    fn ok(self, object: Value) -> Value {
        self.answer.send((200, object)).unwrap();
        self.body
    }

    fn fail(self, code: u16, message: &str) {
        let status =
            json!({"kind": "Status", "status": "Failure", "code": code, "message": message});
        self.answer.send((code, status)).unwrap();
    }
}

struct Rig {
    view: View,
    commands: Commands,
    calls: mpsc::UnboundedReceiver<Call>,
    session: CancellationToken,
    report: Report,
}

impl Rig {
    /// A marked VMI whose VM has this run strategy.
    fn new(strategy: &str) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let sender = sender.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
                let line = format!(
                    "{} {}",
                    head.method,
                    head.uri.path().split_once("/ns/").unwrap().1
                );
                let (answer, answered) = oneshot::channel();
                sender.send(Call { line, body, answer }).unwrap();
                let (code, body) = answered.await?;
                let body = Body::from(body.to_string().into_bytes());
                Ok::<_, tower::BoxError>(http::Response::builder().status(code).body(body)?)
            }
        });
        let mut commands = Commands::new(Api::new(
            kube::Client::new(server, "ns"),
            &Metrics::default(),
        ));
        let session = CancellationToken::new();
        commands.resume(session.clone());
        let mut rig = Self {
            view: View::with_hosts(&["h2"]),
            commands,
            calls,
            session,
            report: Report::default(),
        };
        rig.see(Change::Vm(
            key("w"),
            Some(vm(json!({"spec": {"runStrategy": strategy}})).into()),
        ));
        rig.see_vmi(json!({}));
        rig
    }

    fn see(&mut self, change: Change) {
        self.view.apply(change);
        self.commands.wake(&key("w"));
    }

    fn see_vmi(&mut self, change: Value) {
        self.see(Change::Vmi(key("w"), Some(vmi(change).into())));
    }

    fn command(&mut self, intent: VmIntent, migration: &str) {
        let action = VmCommand {
            vm: Some(view::name(&key("w"))),
            intent: intent.into(),
            vmi_uid: "vmi-1".into(),
            host: "h1".into(),
            migration: migration.into(),
            mark: "h1".into(),
            forced: false,
            needs_room: true,
        };
        let command = Command {
            action: Some(Action::Vm(action)),
            ..Command::default()
        };
        self.report = Report::default();
        self.commands.set(&key("w"), Some(command));
    }

    /// Runs until the next call, or until no attempt or retry is left.
    async fn run(&mut self) -> Option<Call> {
        loop {
            self.commands.start(&mut self.view);
            if self.commands.attempts.is_empty() && self.commands.timers.is_empty() {
                return None;
            }
            tokio::select! {
                call = self.calls.recv() => return call,
                report = self.commands.next(&mut self.view) => self.report = report.unwrap_or(self.report.clone()),
            }
        }
    }

    async fn expect(&mut self, line: &str) -> Call {
        let call = self
            .run()
            .await
            .unwrap_or_else(|| panic!("no {line}: {:?}", self.report));
        assert_eq!(call.line, line);
        call
    }

    async fn get(&mut self, what: &str, object: Value) {
        self.expect(&format!("GET {what}")).await.ok(object);
    }

    async fn ends(&mut self, outcome: Outcome, message: &str) {
        assert_eq!(self.run().await.map(|call| call.line), None);
        assert_eq!(self.report.outcome(), outcome, "{:?}", self.report);
        assert!(self.report.message.contains(message), "{:?}", self.report);
    }

    /// Answers the reads before a delete with a sound VM and this VMI.
    async fn restart(&mut self, fresh: Value) {
        self.command(Restart, "");
        self.get(VM, vm_json(json!({}))).await;
        self.get(VMI, vmi_json(fresh)).await;
    }
}

fn post_copy() -> Value {
    json!({"status": {"migrationState": {"migrationUid": "m-1", "mode": "PostCopy"}}})
}

#[tokio::test]
async fn a_vmim_is_created_with_no_read_and_not_again_once_someone_has_removed_it() {
    let mut rig = Rig::new("Always");
    rig.command(Migrate, "ours");
    assert_eq!(
        rig.expect(CREATE).await.ok(json!({}))["spec"],
        json!({"vmiName": "w"})
    );
    rig.ends(Outcome::Done, "").await;

    rig.commands.clear();
    rig.commands.resume(CancellationToken::new());
    rig.command(Migrate, "ours");
    rig.expect(&format!("GET {VMIM}")).await.fail(404, "");
    rig.get(VMI, vmi_json(json!({}))).await;
    rig.ends(Outcome::Refused, "someone removed").await;
}

#[tokio::test]
async fn a_passing_error_is_retried_and_a_refusal_for_good_is_not() {
    let mut rig = Rig::new("Always");
    rig.command(Migrate, "ours");
    rig.expect(CREATE)
        .await
        .fail(400, "denied the request: connection refused");
    rig.expect(CREATE)
        .await
        .fail(400, "denied the request: in-flight migration detected.");
    rig.expect(CREATE)
        .await
        .fail(400, "denied the request: Cannot migrate VMI, Reason: X");
    rig.ends(Outcome::Refused, "Cannot migrate").await;
    rig.see_vmi(json!({}));
    rig.ends(Outcome::Refused, "Cannot migrate").await;
}

#[tokio::test]
async fn a_create_is_not_retried_against_the_replacement() {
    let mut rig = Rig::new("Always");
    rig.command(Migrate, "ours");
    let create = rig.expect(CREATE).await;
    rig.see_vmi(json!({"metadata": {"uid": "vmi-2"}}));
    create.fail(500, "");
    rig.ends(Outcome::Working, "").await;
}

#[tokio::test]
async fn a_create_waits_for_someone_elses_migration() {
    let mut rig = Rig::new("Always");
    rig.see(Change::Migration(key("theirs"), Some(migration(json!({})))));
    rig.command(Migrate, "ours");
    rig.ends(Outcome::Working, "").await;
    rig.see(Change::Migration(
        key("theirs"),
        Some(migration(json!({"status": {"phase": "Failed"}}))),
    ));
    rig.expect(CREATE).await;
}

#[tokio::test]
async fn a_withdrawal_waits_for_the_create_and_finds_a_vmim_that_the_watch_has_not_shown() {
    let mut rig = Rig::new("Always");
    rig.command(Migrate, "ours");
    let create = rig.expect(CREATE).await;
    rig.command(Withdraw, "ours");
    rig.commands.start(&mut rig.view);
    assert_eq!(rig.commands.attempts.len(), 1);
    create.ok(json!({}));
    rig.get(VMIM, migration_json(json!({}))).await;
    rig.get(VMI, vmi_json(json!({}))).await;
    let options = rig.expect(&format!("DELETE {VMIM}")).await.ok(json!({}));
    assert_eq!(options["preconditions"], json!({"uid": "m-1"}));
    rig.ends(Outcome::Done, "").await;
}

#[tokio::test]
async fn a_migration_in_post_copy_is_not_withdrawn() {
    let mut rig = Rig::new("Always");
    rig.command(Withdraw, "ours");
    rig.get(VMIM, migration_json(json!({}))).await;
    rig.get(VMI, vmi_json(post_copy())).await;
    rig.ends(Outcome::Refused, "post-copy").await;
}

#[tokio::test]
async fn a_delete_goes_by_the_fresh_read_and_not_by_the_watch() {
    let cases = [
        (
            json!({"status": {"nodeName": "h2"}}),
            Outcome::Refused,
            "has left h1",
        ),
        (
            json!({"status": {"evacuationNodeName": null}}),
            Outcome::Refused,
            "no longer marked",
        ),
        (post_copy(), Outcome::Refused, "post-copy"),
        (json!({"metadata": {"uid": "vmi-2"}}), Outcome::Working, ""),
    ];
    for (fresh, outcome, message) in cases {
        let mut rig = Rig::new("Always");
        rig.restart(fresh).await;
        rig.ends(outcome, message).await;
    }
    let mut rig = Rig::new("Always");
    rig.restart(json!({"metadata": {"resourceVersion": "9"}}))
        .await;
    let options = rig.expect(&format!("DELETE {VMI}")).await.ok(json!({}));
    assert_eq!(
        options["preconditions"],
        json!({"uid": "vmi-1", "resourceVersion": "9"})
    );
}

#[tokio::test]
async fn a_vmi_that_would_not_come_back_is_kept() {
    let volumes = json!([{"name": "a", "persistentVolumeClaim": {"claimName": "root"}}]);
    let mut rig = Rig::new("Always");
    rig.restart(json!({"metadata": {"ownerReferences": null}}))
        .await;
    let retry = rig.expect(&format!("GET {VM}")).await;
    assert!(rig.report.message.contains("for good"), "{:?}", rig.report);

    retry.ok(vm_json(
        json!({"spec": {"template": {"spec": {"volumes": volumes}}}}),
    ));
    rig.expect("GET datavolumes/root").await.fail(403, "");
    rig.expect("GET persistentvolumeclaims/root")
        .await
        .fail(404, "");
    rig.get(VMI, vmi_json(json!({}))).await;
    rig.expect(&format!("GET {VM}")).await;
    assert!(
        rig.report.message.starts_with("disk root"),
        "{:?}",
        rig.report
    );
}

#[tokio::test]
async fn no_delete_follows_a_withdrawal_a_lost_link_or_a_gap() {
    let stops: [fn(&mut Rig); 3] = [
        |rig| rig.commands.set(&key("w"), None),
        |rig| rig.session.cancel(),
        |rig| rig.commands.pause(),
    ];
    for stop in stops {
        let mut rig = Rig::new("Always");
        rig.command(Restart, "");
        rig.get(VM, vm_json(json!({}))).await;
        let read = rig.expect(&format!("GET {VMI}")).await;
        stop(&mut rig);
        read.ok(vmi_json(json!({})));
        rig.ends(Outcome::Unspecified, "").await;
    }
}

#[tokio::test]
async fn a_delete_without_a_clear_answer_holds_up_a_confirmation() {
    for (code, outcome) in [(429, Outcome::Done), (504, Outcome::Retrying)] {
        let mut rig = Rig::new("Always");
        rig.restart(json!({})).await;
        let delete = rig.expect(&format!("DELETE {VMI}")).await;
        rig.command(Confirm, "");
        delete.fail(code, "");
        rig.get(VMI, vmi_json(json!({}))).await;
        rig.run().await;
        assert_eq!(rig.report.outcome(), outcome);
    }
}

#[tokio::test]
async fn a_manual_vm_is_started_once_its_vmi_has_gone_and_only_once() {
    let manual = vm_json(json!({"spec": {"runStrategy": "Manual"}}));
    let mut rig = Rig::new("Manual");
    rig.see_vmi(json!({"metadata": {"deletionTimestamp": "now"}}));
    rig.command(Restart, "");
    rig.ends(Outcome::Working, "").await;
    rig.see(Change::Vmi(key("w"), None));
    rig.get(VM, manual).await;
    rig.expect(&format!("PUT {VM}/start")).await.ok(json!({}));
    rig.see_vmi(json!({"metadata": {"uid": "vmi-2"}}));
    rig.ends(Outcome::Done, "").await;
    rig.see(Change::Vmi(key("w"), None));
    rig.ends(Outcome::Done, "").await;
}

#[tokio::test]
async fn nothing_is_kept_of_a_vm_that_has_gone_while_its_vmim_lingers() {
    let mut rig = Rig::new("Always");
    rig.see(Change::Migration(key("ours"), Some(migration(json!({})))));
    rig.command(Migrate, "ours");
    rig.ends(Outcome::Done, "").await;
    rig.commands.set(&key("w"), None);
    rig.run().await;
    assert_eq!(rig.commands.vms.len(), 1);
    rig.see(Change::Vmi(key("w"), None));
    rig.see(Change::Vm(key("w"), None));
    rig.run().await;
    assert_eq!(rig.commands.vms.len(), 0);
}

#[tokio::test]
async fn a_vm_that_has_just_been_halted_is_not_started() {
    let mut rig = Rig::new("RerunOnFailure");
    rig.see(Change::Vmi(key("w"), None));
    rig.command(Restart, "");
    rig.get(VM, vm_json(json!({"spec": {"runStrategy": "Halted"}})))
        .await;
    rig.ends(Outcome::Refused, "being stopped").await;
}

#[tokio::test]
async fn only_the_named_mark_is_cleared_and_an_old_kubevirt_is_a_refusal() {
    let mut rig = Rig::new("Always");
    rig.command(ClearMark, "");
    let call = rig.expect(&format!("PUT {VMI}/evacuate/cancel")).await;
    assert_eq!(call.body, json!({"evacuationNodeName": "h1"}));
    call.fail(400, "has NodeDrainTaintKey");
    let again = rig.expect(&format!("PUT {VMI}/evacuate/cancel")).await;
    assert!(
        rig.report.message.contains("drain taint"),
        "{:?}",
        rig.report
    );
    again.fail(404, "");
    let report = rig.commands.next(&mut rig.view).await.unwrap();
    assert_eq!(report.outcome(), Outcome::Refused);
    assert!(report.message.contains("KubeVirt 1.7"), "{report:?}");

    rig.commands.wake_all(ClearMark);
    rig.expect(&format!("PUT {VMI}/evacuate/cancel"))
        .await
        .fail(404, "");
    rig.see_vmi(json!({"status": {"evacuationNodeName": "h2"}}));
    rig.ends(Outcome::Done, "").await;
}

/// A rig whose VM has a pod that needs this much of the 8Gi of `h2`.
fn needing(memory: &str) -> Rig {
    let mut rig = Rig::new("Always");
    let of_w = json!({"metadata": {"annotations": {"kubevirt.io/domain": "w"}}});
    rig.view.see_pod(launcher("vmi-1", memory, of_w));
    rig
}

#[tokio::test]
async fn neither_a_delete_nor_a_confirmation_goes_through_without_room() {
    let mut rig = needing("9Gi");
    rig.restart(json!({})).await;
    let retry = rig.expect(&format!("GET {VM}")).await;
    assert!(
        rig.report.message.contains("short of memory"),
        "{:?}",
        rig.report
    );
    rig.command(Confirm, "");
    retry.ok(vm_json(json!({})));
    rig.get(VMI, vmi_json(json!({}))).await;
    rig.expect(&format!("GET {VMI}")).await;
    assert_eq!(rig.report.outcome(), Outcome::Refused);
}

#[tokio::test]
async fn room_is_kept_only_for_a_vmi_that_may_have_been_deleted() {
    for (code, kept) in [(200, true), (504, true), (403, false)] {
        let mut rig = needing("5Gi");
        rig.restart(json!({})).await;
        rig.expect(&format!("DELETE {VMI}")).await.fail(code, "");
        rig.commands.next(&mut rig.view).await;
        let again = rig.view.admit(&key("w"), Departure::Restart);
        assert_eq!(again, Admission::Granted { reserved: !kept }, "{code}");
    }
}

#[tokio::test]
async fn a_delete_is_dropped_when_its_room_goes_during_the_reads() {
    let mut rig = needing("5Gi");
    rig.command(Restart, "");
    rig.get(VM, vm_json(json!({}))).await;
    let read = rig.expect(&format!("GET {VMI}")).await;
    rig.commands.lose_room(&key("w"));
    read.ok(vmi_json(json!({})));
    rig.ends(Outcome::Unspecified, "").await;
}

#[tokio::test]
async fn a_vmi_whose_volumes_are_being_changed_is_kept() {
    let mut rig = Rig::new("Always");
    let changing = json!([{"type": "VolumesChange", "status": "True"}]);
    rig.restart(json!({"status": {"conditions": changing}}))
        .await;
    rig.expect(&format!("GET {VM}")).await;
    assert!(
        rig.report.message.contains("changing its volumes"),
        "{:?}",
        rig.report
    );
}
