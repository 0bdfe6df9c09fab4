//! The one loop that owns the view and the commands. It passes each change on as it comes, and
//! waits for nothing but the link.

use decant_proto::v1::{
    Command, InfraUpdate, Outcome, Report, RoomState, VmIntent, command::Action, question::Subject,
};
use decant_runtime::{
    http::Metrics,
    k8s::Key,
    link::{Event, Link, Message, Session},
};
use futures::StreamExt;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    api::Api,
    background::Background,
    command::Commands,
    feed::{Change, Changes},
    host::Hosts,
    service::StateRequest,
    view::{self, Delta, View},
};

pub struct Agent {
    view: View,
    commands: Commands,
    hosts: Hosts,
    background: Background,
    session: Option<Session>,
    logged_limitations: Vec<String>,
    gauges: Gauges,
}

struct Gauges {
    vms: Gauge,
    commands: Gauge,
    complete: Gauge,
}

impl Agent {
    pub fn new(view: View, client: kube::Client, metrics: &Metrics) -> Self {
        let api = Api::new(client.clone(), metrics);
        let gauge = |name, help| metrics.register(name, help, Gauge::default());
        Self {
            view,
            commands: Commands::new(api.clone()),
            hosts: Hosts::new(api.clone(), client.clone(), metrics),
            background: Background::new(api, client),
            session: None,
            logged_limitations: Vec::new(),
            gauges: Gauges {
                vms: gauge("infra_vms", "VMs in view, Decant's or not"),
                commands: gauge("infra_commands", "VMs that have a command"),
                complete: gauge("infra_view_complete", "1 while the view has no gap"),
            },
        }
    }

    pub async fn run(
        mut self,
        mut link: Link,
        mut changes: Changes,
        mut requests: mpsc::Receiver<StateRequest>,
    ) {
        loop {
            let wake = self.view.next_wake();
            let can_survey = self.hosts.can_survey(&self.view);
            tokio::select! {
                // The link first, so that a withdrawal never waits behind a burst of changes.
                biased;
                event = link.next() => self.on_event(event).await,
                report = self.commands.next(&mut self.view) => {
                    if let Some(report) = report {
                        self.send(Message::Report(report)).await;
                    }
                }
                progress = self.hosts.next() => {
                    if let Some(report) = self.hosts.on_progress(progress) {
                        self.send(Message::Report(report)).await;
                    }
                }
                Some(request) = requests.recv() => request.answer(&self.view, &self.commands, &self.hosts),
                () = sleep_until(wake.map_or_else(Instant::now, Instant::from_std)), if wake.is_some() => {}
                Some(change) = changes.next() => {
                    // A new run strategy or start request makes no update for the decider, so
                    // `publish` would not wake the command that waits for it.
                    if let Change::Vm(key, _) = &change {
                        self.commands.wake(key);
                    }
                    self.view.apply(change);
                }
                // Last, and after the runtime has had a turn to bring whatever else has come.
                () = tokio::task::yield_now(), if can_survey => {
                    if let Some(message) = self.hosts.survey(&mut self.view) {
                        self.send(message).await;
                    }
                }
            }
            self.publish().await;
            self.hosts
                .refresh(self.view.take_touched_hosts(), &self.view);
            self.commands.start(&mut self.view);
            self.gauges.vms.set(self.view.vm_count() as i64);
            self.gauges.commands.set(self.view.command_count() as i64);
            self.gauges
                .complete
                .set(self.view.partial().is_none().into());
        }
    }

    async fn on_event(&mut self, event: Event) {
        match event {
            Event::Connected(session) => {
                self.view.request_snapshot(session.installation());
                self.session = Some(session);
            }
            Event::Disconnected => {
                self.session = None;
                self.commands.clear();
                self.hosts.clear();
                self.view.clear_commands();
            }
            Event::Command(command) if !command.key.contains('/') => {
                self.on_host_command(command).await
            }
            Event::Command(command) => self.on_command(command).await,
            Event::Question(question) => {
                if let Some(Subject::Survey(host)) = question.subject {
                    if let Some(error) =
                        self.hosts
                            .ask(question.id, host, question.leaving, &self.view)
                    {
                        self.send(error).await;
                    }
                } else if let Some(session) = &self.session {
                    self.background
                        .answer(question, &mut self.view, session.clone());
                }
            }
            Event::VmEvent(event) => self.background.record(event, &self.view),
            Event::NodeEvent(_) => {}
        }
    }

    async fn on_host_command(&mut self, command: Command) {
        match command.action.clone() {
            Some(Action::Host(action)) if action.host == command.key => {
                self.hosts.set(command, action, &self.view)
            }
            action => {
                self.hosts.withdraw(&command.key);
                if action.is_some() {
                    self.refuse(&command, "the command is not about the host of its key")
                        .await;
                }
            }
        }
    }

    async fn refuse(&mut self, command: &Command, why: &str) {
        let refusal = Report {
            key: command.key.clone(),
            generation: command.generation,
            outcome: Outcome::Refused.into(),
            message: why.into(),
            ..Report::default()
        };
        self.send(Message::Report(refusal)).await;
    }

    async fn on_command(&mut self, command: Command) {
        let (namespace, name) = command.key.split_once('/').unwrap_or_default();
        let key = Key {
            namespace: namespace.into(),
            name: name.into(),
        };
        let host = match &command.action {
            Some(Action::Vm(action)) if action.vm == Some(view::name(&key)) => {
                Some(action.host.clone())
            }
            Some(_) => {
                self.refuse(&command, "the command is not about the VM of its key")
                    .await;
                None
            }
            None => None,
        };
        self.commands.set(&key, host.is_some().then_some(command));
        self.view.set_commanded(&key, host);
    }

    /// Tells the decider what has changed before any report that follows from it.
    async fn publish(&mut self) {
        let Some(delta) = self.view.take_delta() else {
            return;
        };
        if !matches!(&delta, Delta::Update(update) if update.cluster.is_none()) {
            self.log_limitations();
        }
        match (delta, &self.session) {
            (Delta::Update(update), _) => {
                self.follow_up(&update);
                self.send(Message::Infra(update)).await;
            }
            (Delta::Partial(reason), Some(session)) => {
                self.commands.pause();
                self.hosts.pause();
                let _ = session.partial(&reason).await;
            }
            (Delta::Snapshot, Some(session)) => {
                let _ = session
                    .snapshot(self.view.snapshot().map(Message::Infra))
                    .await;
                self.commands.resume(session.closed());
                self.hosts.resume(session, &self.view);
            }
            (_, None) => {}
        }
    }

    /// Has the commands looked at again that an update may concern.
    fn follow_up(&mut self, update: &InfraUpdate) {
        for vm in &update.vms {
            let key = view::key(vm.name.clone().unwrap_or_default());
            let room = vm
                .way_back
                .as_ref()
                .and_then(|preflight| preflight.room.as_ref());
            if room.is_some_and(|room| room.state() == RoomState::None) {
                self.commands.lose_room(&key);
            }
            self.commands.wake(&key);
        }
        for name in &update.removed_vms {
            self.commands.wake(&view::key(name.clone()));
        }
        // A drain taint that has gone, or a newer KubeVirt, lets a mark be cleared at last.
        if update.cluster.is_some() || !update.hosts.is_empty() {
            self.commands.wake_all(VmIntent::ClearMark);
        }
    }

    fn log_limitations(&mut self) {
        let lines = &self.view.cluster().limitations;
        for line in lines
            .iter()
            .filter(|line| !self.logged_limitations.contains(line))
        {
            tracing::info!("{line}");
        }
        self.logged_limitations.clone_from(lines);
    }

    /// A session that has closed is followed by `Disconnected`, so its errors need no handling.
    async fn send(&mut self, message: Message) {
        if let Some(session) = &self.session {
            let _ = session.send(message).await;
        }
    }
}
