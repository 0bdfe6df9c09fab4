//! Load generators for guests. Each has a certificate and a TLS connection of its own, and uses
//! the agents' real link. Its ten nodes exist only in its messages.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use anyhow::Result;
use decant_proto::v1::{
    Answer, DrainProgress, GuestUpdate, Node, NodeIntent, Outcome, Report, answer, command::Action,
};
use decant_runtime::{
    Process,
    link::{self, Dialer, Event, Link, Message, Subject},
    tls::{Credentials, Security},
};
use tokio_util::sync::CancellationToken;

use super::fleet::{GUESTS, Member, NODES};
use crate::harness::Install;

/// Connects every guest until `process` is shut down. No drain ends before `drained` is cancelled.
pub fn connect(
    install: &Install,
    flags: &link::Flags,
    process: &Process,
    drained: &CancellationToken,
) -> Result<()> {
    for first in (0..GUESTS).map(|guest| guest * NODES) {
        let Member {
            namespace, guest, ..
        } = Member::number(first);
        let guest = format!("{namespace}/{guest}");
        let link = link(install, flags, process, guest)?;
        let nodes = (first..first + NODES).map(|index| node(&Member::number(index)));
        let drained = drained.clone();
        let drain = move || drained.clone().cancelled_owned();
        process.background(play(link, nodes.collect(), drain));
    }
    Ok(())
}

/// A VM's node, in service.
pub fn node(vm: &Member) -> Node {
    Node {
        name: vm.name.clone(),
        provider_id: format!("kubevirt://{}", vm.name),
        hostname: vm.name.clone(),
        ready: true,
        boot_id: format!("{:0>36}", vm.name),
        addresses: vec!["192.0.2.1".into()],
        ..Node::default()
    }
}

pub fn update(nodes: &[Node]) -> Message {
    Message::Guest(GuestUpdate {
        nodes: nodes.to_vec(),
        ..GuestUpdate::default()
    })
}

pub fn link(
    install: &Install,
    flags: &link::Flags,
    process: &Process,
    guest: String,
) -> Result<Link> {
    let security = Security::Tls(Credentials::from_bundle(
        install.bundle(&format!("guest/{guest}"))?,
    )?);
    let dialer = Dialer::start(flags, &security, &install.management.client(), process)?;
    Ok(dialer.link(Subject::Guest(guest)))
}

/// A guest that reports a thousand nodes as fast as it can, and dials again when it is cut off.
/// The counter shows how often that was.
pub fn flood(
    install: &Install,
    flags: &link::Flags,
    process: &Process,
) -> Result<Arc<AtomicUsize>> {
    let mut link = link(install, flags, process, "hostile/flood".into())?;
    let nodes = (0..1000).map(|index| Node {
        name: format!("node-{index}"),
        ..Node::default()
    });
    let update = Message::Guest(GuestUpdate {
        nodes: nodes.collect(),
        ..GuestUpdate::default()
    });
    let cut_off = Arc::new(AtomicUsize::new(0));
    let counter = cut_off.clone();
    process.background(async move {
        loop {
            if let Event::Connected(session) = link.next().await {
                let _ = session.snapshot([update.clone()]).await;
                while session.send(update.clone()).await.is_ok() {}
                counter.fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    Ok(cut_off)
}

/// Carries out one command at a time. Each drain lasts until what `drain` returns has ended.
pub async fn play<F: Future>(mut link: Link, mut nodes: Vec<Node>, drain: impl Fn() -> F) {
    let mut session: Option<link::Session> = None;
    loop {
        let command = match link.next().await {
            Event::Connected(new) => {
                let _ = session.insert(new).snapshot([update(&nodes)]).await;
                continue;
            }
            Event::Command(command) => command,
            Event::Question(question) => {
                let answer = Answer {
                    id: question.id,
                    result: Some(answer::Result::Drain(DrainProgress::default())),
                };
                if let Some(session) = &session {
                    let _ = session.send(Message::Answer(answer)).await;
                }
                continue;
            }
            _ => continue,
        };
        let node = nodes.iter_mut().find(|node| node.name == command.key);
        let (Some(Action::Node(wanted)), Some(node), Some(session)) =
            (command.action, node, &session)
        else {
            continue;
        };
        match wanted.intent() {
            NodeIntent::Drain => {
                drain().await;
                (node.cordoned, node.cordon) = (true, wanted.cordon);
            }
            // The VMI's delete is commanded with this. The decider still waits for the new VMI.
            NodeIntent::Cordon => node.boot_id = "rebooted".into(),
            NodeIntent::Release => (node.cordoned, node.cordon) = (false, None),
            _ => {}
        }
        let report = Report {
            key: command.key,
            generation: command.generation,
            outcome: Outcome::Done.into(),
            ..Report::default()
        };
        let _ = session.send(update(std::slice::from_ref(node))).await;
        let _ = session.send(Message::Report(report)).await;
    }
}
