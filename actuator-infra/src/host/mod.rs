//! Carries out the decider's commands for hosts, with a [`Task`] for each, and surveys hosts.
//!
//! Tasks run only while the link is up and the view is complete. A gap in the view pauses them;
//! the end of the link drops their commands.

mod drain;
mod surveys;
mod task;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use decant_drain::{Job, State, Status};
use decant_proto::v1::{self, Command, HostCommand, HostIntent, Outcome, Report};
use decant_runtime::{
    http::Metrics,
    link::{Message, Session},
    telemetry, text,
};
use futures::{
    StreamExt,
    stream::{BoxStream, SelectAll},
};
use tokio::sync::{Mutex, watch};
use tokio_stream::wrappers::WatchStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use self::{
    surveys::{Request, Surveys},
    task::{Shared, Task},
};
use crate::{
    api::Api,
    view::{HostView, View},
};

/// What a task has to say: its host, its command's generation, and how that is going.
pub struct Progress(String, u64, Status);

pub struct Hosts {
    shared: Shared,
    commands: BTreeMap<String, Held>,
    progress: SelectAll<BoxStream<'static, Progress>>,
    surveys: Surveys,
    /// `None` while nothing may be done.
    active: Option<(Session, CancellationToken)>,
}

/// A command in force.
struct Held {
    command: Command,
    action: HostCommand,
    view: watch::Sender<Option<Arc<HostView>>>,
    /// Present for a drain. It outlives a changed command and a gap, and with it the backoffs.
    job: Option<Arc<Mutex<Job>>>,
    running: Option<AbortOnDropHandle<()>>,
    /// The latest, without its survey.
    report: Option<Report>,
    /// The survey to make once the Node is as it should be, or cannot be made so.
    survey: Option<Request>,
}

impl Hosts {
    pub fn new(api: Api, client: kube::Client, metrics: &Metrics) -> Self {
        Self {
            shared: Shared::new(api, client, metrics),
            commands: BTreeMap::new(),
            progress: SelectAll::new(),
            surveys: Surveys::default(),
            active: None,
        }
    }

    /// Replaces a host's command.
    pub fn set(&mut self, command: Command, action: HostCommand, view: &View) {
        let earlier = self.commands.remove(&command.key);
        let drains = action.intent() == HostIntent::Drain;
        let mut held = Held {
            view: watch::Sender::default(),
            job: earlier.and_then(|it| it.job).filter(|_| drains),
            running: None,
            report: None,
            survey: action
                .survey
                .then(|| Request::for_command(&command, &action)),
            command,
            action,
        };
        if let Some((session, permit)) = &self.active {
            self.progress
                .push(held.start(&self.shared, session, permit, view));
        }
        self.commands.insert(held.command.key.clone(), held);
    }

    pub fn withdraw(&mut self, host: &str) {
        self.commands.remove(host);
    }

    /// Lets calls be made until `session` ends, or [`Self::pause`] is called.
    pub fn resume(&mut self, session: &Session, view: &View) {
        self.pause();
        let (session, permit) = self.active.insert((session.clone(), session.closed()));
        for held in self.commands.values_mut() {
            self.progress
                .push(held.start(&self.shared, session, permit, view));
        }
    }

    pub fn pause(&mut self) {
        if let Some((_, permit)) = self.active.take() {
            permit.cancel();
        }
        self.progress.clear();
    }

    /// Drops every command and question.
    pub fn clear(&mut self) {
        self.pause();
        self.commands.clear();
        self.surveys = Surveys::default();
    }

    /// Shows the tasks what has changed. Tell the decider first, or "drained" could reach it while
    /// its view still has the host uncordoned.
    pub fn refresh(&mut self, changed: HashSet<String>, view: &View) {
        for held in changed.iter().filter_map(|name| self.commands.get(name)) {
            let new = view.host_view(&held.action.host).map(Arc::new);
            held.view
                .send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    }

    /// Waits for news from a task. Cancel safe.
    pub async fn next(&mut self) -> Progress {
        match self.progress.next().await {
            Some(progress) => progress,
            None => std::future::pending().await,
        }
    }

    /// Returns the report, if it has changed.
    pub fn on_progress(&mut self, Progress(host, generation, status): Progress) -> Option<Report> {
        let held = self
            .commands
            .get_mut(&host)
            .filter(|it| it.command.generation == generation)?;
        let mut report = Report {
            key: host,
            generation,
            ..Report::default()
        };
        status.fill(&mut report, held.action.intent() == HostIntent::Drain);
        report.message = text::line(&report.message);
        if status.node != State::Working {
            self.surveys.extend(held.survey.take());
        }
        let earlier = held.report.replace(report.clone());
        let failing = matches!(report.outcome(), Outcome::Retrying | Outcome::Refused);
        if failing
            && earlier
                .as_ref()
                .is_none_or(|it| it.message != report.message)
        {
            tracing::warn!(host = report.key, outcome = ?report.outcome(), "{}", report.message);
        }
        (earlier.as_ref() != Some(&report)).then_some(report)
    }

    /// Takes a question about a host. Returns the answer if that is an error.
    pub fn ask(
        &mut self,
        id: u64,
        host: String,
        leaving: Vec<String>,
        view: &View,
    ) -> Option<Message> {
        self.surveys.ask(id, host, leaving, view)
    }

    pub fn can_survey(&self, view: &View) -> bool {
        self.active.is_some() && !self.surveys.is_empty() && view.survey_gap().is_none()
    }

    /// Makes one survey, so that commands can come between two.
    pub fn survey(&mut self, view: &mut View) -> Option<Message> {
        self.surveys
            .next(view, |host| self.commands.get(host)?.report.as_ref())
    }

    pub fn describe(&self) -> Vec<v1::Task> {
        let describe = |held: &Held| v1::Task {
            command: Some(held.command.clone()),
            report: held.report.clone(),
        };
        self.commands.values().map(describe).collect()
    }
}

impl Held {
    /// Starts its task, and returns what that will say.
    fn start(
        &mut self,
        shared: &Shared,
        session: &Session,
        permit: &CancellationToken,
        view: &View,
    ) -> BoxStream<'static, Progress> {
        let (host, generation) = (self.action.host.clone(), self.command.generation);
        self.view.send_replace(view.host_view(&host).map(Arc::new));
        if self.action.intent() == HostIntent::Drain {
            let new = || Mutex::new(Job::new(&host, &drain::SETTINGS, session.now())).into();
            self.job.get_or_insert_with(new);
        }
        let (status, statuses) = watch::channel(Status::default());
        let task = Task {
            command: self.action.clone(),
            shared: shared.clone(),
            session: session.clone(),
            view: self.view.subscribe(),
            job: self.job.clone(),
            status,
        };
        let intent = format!("{:?} host", self.action.intent()).to_lowercase();
        let span = telemetry::span(&intent, &self.command.traceparent);
        let permit = permit.clone();
        let run = async move {
            tokio::select! {
                biased;
                () = permit.cancelled() => {}
                () = task.run() => {}
            }
        };
        self.running = Some(AbortOnDropHandle::new(tokio::spawn(run.instrument(span))));
        WatchStream::from_changes(statuses)
            .map(move |status| Progress(host.clone(), generation, status))
            .boxed()
    }
}
