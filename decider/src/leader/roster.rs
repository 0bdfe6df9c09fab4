//! Which replicas of which agents are connected, as plain data that a snapshot can share.

use std::fmt;

use decant_core::{Core, GuestId, InfraName, Input};
use decant_proto::{timestamp, v1 as pb};
use jiff::Timestamp;

use crate::wire::outbound;

/// What an agent speaks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Infra(InfraName),
    Guest(GuestId),
}

impl Subject {
    pub fn lost(&self) -> Input {
        match self {
            Self::Infra(infra) => Input::InfraLost(infra.clone()),
            Self::Guest(guest) => Input::GuestLost(guest.clone()),
        }
    }

    pub fn kind(&self) -> pb::AgentKind {
        match self {
            Self::Infra(_) => pb::AgentKind::Infra,
            Self::Guest(_) => pb::AgentKind::Guest,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Infra(infra) => infra.fmt(f),
            Self::Guest(guest) => guest.fmt(f),
        }
    }
}

/// What an agent has said of itself on one open stream.
#[derive(Clone)]
pub struct Replica {
    pub name: String,
    pub version: String,
    /// 0 if the agent did not say.
    pub process: u64,
    pub certificate_expiry: Option<Timestamp>,
    /// Why its view is incomplete; `None` once it is complete.
    pub partial: Option<String>,
    pub cluster: Option<pb::InfraCluster>,
}

#[derive(Clone)]
pub struct Connected {
    /// Tells its stream from the others.
    pub number: u64,
    pub since: Timestamp,
    pub replica: Replica,
}

/// Of several replicas for one subject, the first acts. No subject has an empty list.
#[derive(Clone, Default)]
pub struct Roster(pub(super) imbl::OrdMap<Subject, Vec<Connected>>);

impl Roster {
    pub fn replicas(&self, subject: &Subject) -> &[Connected] {
        self.0.get(subject).map_or(&[], Vec::as_slice)
    }

    /// Every replica, and every subject that the core needs and that has none.
    pub fn states(&self, core: &Core) -> Vec<(Subject, pb::AgentState, Option<&Connected>)> {
        let infras = core.infras().into_iter().cloned().map(Subject::Infra);
        let away = infras
            .chain(core.guests().cloned().map(Subject::Guest))
            .filter(|subject| !self.0.contains_key(subject))
            .map(|subject| (subject, pb::AgentState::Away, None));
        let connected = self.0.iter().flat_map(|(subject, replicas)| {
            replicas.iter().enumerate().map(|(place, connected)| {
                let state = match (place, &connected.replica.partial) {
                    (0, None) => pb::AgentState::Synced,
                    (0, Some(_)) => pb::AgentState::Partial,
                    _ => pb::AgentState::Standby,
                };
                (subject.clone(), state, Some(connected))
            })
        });
        let mut states: Vec<_> = connected.chain(away).collect();
        states.sort_by(|a, b| a.0.cmp(&b.0));
        states
    }

    pub fn list(&self, core: &Core) -> Vec<pb::Agent> {
        let states = self.states(core).into_iter();
        states
            .map(|(subject, state, connected)| describe(core, &subject, state, connected))
            .collect()
    }
}

fn describe(
    core: &Core,
    subject: &Subject,
    state: pb::AgentState,
    connected: Option<&Connected>,
) -> pb::Agent {
    let (since, objects) = match (subject, connected) {
        (_, Some(standby)) if state == pb::AgentState::Standby => (standby.since, 0),
        (Subject::Infra(infra), _) => (core.infra_since(infra), core.vm_count(infra)),
        (Subject::Guest(guest), _) => (core.guest_since(guest), core.node_count(guest)),
    };
    let mut agent = pb::Agent {
        kind: subject.kind().into(),
        name: subject.to_string(),
        state: state.into(),
        since: Some(timestamp(since)),
        objects: outbound::count(objects),
        ..pb::Agent::default()
    };
    if let Some(Connected { replica, .. }) = connected.cloned() {
        agent.replica = replica.name;
        agent.version = replica.version;
        agent.message = replica.partial.unwrap_or_default();
        agent.certificate_expiry = replica.certificate_expiry.map(timestamp);
        agent.cluster = replica.cluster;
    }
    if let Subject::Infra(infra) = subject {
        agent.pause = core.pause(infra).map(outbound::order);
        agent.breaker_open = core.breaker_is_open(infra);
    }
    agent
}
