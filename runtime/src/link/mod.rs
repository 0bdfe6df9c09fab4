//! An agent's side of its stream to the decider.
//!
//! A [`Dialer`] keeps one connection to the leader, and any number of [`Link`]s share it. A link
//! says Hello, reconnects by itself, and filters out older epochs and generations. On
//! [`Event::Connected`] the agent sends a snapshot through the [`Session`]; on
//! [`Event::Disconnected`] it drops every command, and is sent the current ones again later.

mod dialer;
mod fence;
mod renew;
mod session;

use std::time::Duration;

use decant_proto::v1::{
    Command, Hello, LinkRequest, LinkResponse, LinkState, NodeEvent, Question, VmEvent,
    agent_service_client::AgentServiceClient, link_response,
};
pub use decant_proto::v1::{hello::Subject, link_request::Message};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status, Streaming, transport::Channel};

use self::fence::{Clock, Generations};
pub use self::{
    dialer::{Dialer, Flags},
    renew::renew,
    session::{Closed, Session},
};
use crate::{backoff::Backoff, connect, lock};

const QUEUE: usize = 32;
/// Tells this process from every other replica, even one of the same name.
static PROCESS: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| fastrand::u64(1..));
/// A new leader reads its records before it greets anyone.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// A refusal lasts until a person acts, and a stream that outlives this was not refused.
const REFUSED_RETRY: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum Event {
    /// This replica now acts. Send a snapshot, or say why there is none yet.
    Connected(Session),
    Command(Command),
    Question(Question),
    VmEvent(VmEvent),
    NodeEvent(NodeEvent),
    /// The session is over: drop every command. Comes once after each `Connected`.
    Disconnected,
}

/// The stream for one infra cluster or one guest. Dropping it ends the stream.
pub struct Link {
    events: mpsc::Receiver<Event>,
    state: watch::Receiver<LinkState>,
    session: Option<Session>,
    _task: AbortOnDropHandle<()>,
}

impl Link {
    fn open(dialer: Dialer, subject: Subject) -> Self {
        let (sender, events) = mpsc::channel(QUEUE);
        let message = "connecting".to_owned();
        let (publish, state) = watch::channel(LinkState {
            message,
            ..LinkState::default()
        });
        let driver = Driver {
            dialer,
            subject,
            events: sender,
            state: publish,
            generations: Generations::default(),
            session: None,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(driver.run()));
        Self {
            events,
            state,
            session: None,
            _task: task,
        }
    }

    /// Cancel safe. A command still queued when its session ended is never handed over.
    pub async fn next(&mut self) -> Event {
        while let Some(event) = self.events.recv().await {
            match &event {
                Event::Connected(session) => self.session = Some(session.clone()),
                Event::Disconnected => self.session = None,
                _ if self.session.as_ref().is_none_or(Session::is_closed) => continue,
                _ => {}
            }
            return event;
        }
        std::future::pending().await
    }

    /// What to show people about this link.
    pub fn state(&self) -> watch::Receiver<LinkState> {
        self.state.clone()
    }
}

struct Driver {
    dialer: Dialer,
    subject: Subject,
    events: mpsc::Sender<Event>,
    state: watch::Sender<LinkState>,
    generations: Generations,
    session: Option<Session>,
}

impl Driver {
    async fn run(mut self) {
        let mut backoff = dialer::RECONNECT;
        let mut refusals = Backoff::new(Duration::from_millis(500), REFUSED_RETRY);
        loop {
            let connection = self
                .dialer
                .connection(|why| _ = self.show(false, why))
                .await;
            let started = Instant::now();
            let Err(status) = self.converse(connection.channel.clone()).await;
            self.end_session().await;
            let why = connect::describe(&status);
            self.dialer.link_failed(&why);
            let refused = matches!(
                status.code(),
                Code::PermissionDenied | Code::InvalidArgument | Code::ResourceExhausted
            );
            // The dialer reports a lost connection once, for all its links.
            if self.show(false, &why) && refused {
                tracing::warn!(
                    subject = self.name(),
                    cause = why,
                    "the decider refuses this agent"
                );
            }
            if started.elapsed() > REFUSED_RETRY {
                backoff.reset();
                refusals.reset();
            }
            let delay = if refused {
                refusals.delay()
            } else {
                backoff.delay()
            };
            let _ = tokio::time::timeout(delay, connection.closed.cancelled()).await;
        }
    }

    async fn converse(&mut self, channel: Channel) -> Result<std::convert::Infallible, Status> {
        let (requests, outgoing) = mpsc::channel(QUEUE);
        let hello = Hello {
            subject: Some(self.subject.clone()),
            replica: crate::replica_name(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            process: *PROCESS,
        };
        let _ = requests.try_send(LinkRequest {
            message: Some(Message::Hello(hello)),
        });
        let greeting = async {
            let call = AgentServiceClient::new(channel)
                .link(ReceiverStream::new(outgoing))
                .await;
            let mut responses = call?.into_inner();
            Ok::<_, Status>((receive(&mut responses).await?, responses))
        };
        let (mut response, mut responses) = tokio::time::timeout(GREETING_TIMEOUT, greeting)
            .await
            .map_err(|_| Status::deadline_exceeded("the decider did not answer Hello"))??;
        let clock = Clock::default();
        let _accepted = self.dialer.link_accepted();
        loop {
            lock(&self.dialer.0.epochs).admit(response.epoch, Instant::now())?;
            clock.set(response.now.and_then(decant_proto::time), Instant::now())?;
            self.handle(response, &requests, &clock).await;
            response = receive(&mut responses).await?;
        }
    }

    async fn handle(
        &mut self,
        response: LinkResponse,
        requests: &mpsc::Sender<LinkRequest>,
        clock: &Clock,
    ) {
        use link_response::Message;
        let LinkResponse { epoch, message, .. } = response;
        self.state
            .send_if_modified(|state| std::mem::replace(&mut state.epoch, epoch) != epoch);
        let event = match message {
            Some(Message::Welcome(welcome)) => {
                self.end_session().await;
                self.show(true, "");
                tracing::info!(subject = self.name(), epoch, "acting for the decider");
                let session = Session::new(requests.clone(), clock.clone(), &welcome.installation);
                Event::Connected(self.session.insert(session).clone())
            }
            Some(Message::Standby(_)) => {
                self.end_session().await;
                self.show(false, "standing by: another replica acts");
                return tracing::info!(subject = self.name(), "standing by");
            }
            Some(Message::Command(command)) => {
                if !self
                    .generations
                    .admit(epoch, &command.key, command.generation, Instant::now())
                {
                    return tracing::warn!(key = command.key, "refusing an older command");
                }
                Event::Command(command)
            }
            Some(Message::Question(question)) => Event::Question(question),
            Some(Message::Event(event)) => Event::VmEvent(event),
            Some(Message::NodeEvent(event)) => Event::NodeEvent(event),
            // From a later version of the protocol.
            None => return,
        };
        let _ = self.events.send(event).await;
    }

    async fn end_session(&mut self) {
        if let Some(session) = self.session.take() {
            session.close();
            let _ = self.events.send(Event::Disconnected).await;
        }
    }

    /// Returns whether the state has changed.
    fn show(&self, acting: bool, message: &str) -> bool {
        self.state.send_if_modified(|state| {
            let changed = state.acting != acting || state.message != message;
            state.acting = acting;
            state.message = message.to_owned();
            changed
        })
    }

    fn name(&self) -> &str {
        let (Subject::Infra(name) | Subject::Guest(name)) = &self.subject;
        name
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.session.iter().for_each(Session::close);
    }
}

async fn receive(responses: &mut Streaming<LinkResponse>) -> Result<LinkResponse, Status> {
    responses
        .message()
        .await?
        .ok_or_else(|| Status::unavailable("the decider ended the stream"))
}
