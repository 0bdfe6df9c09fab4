//! `decant agents`: who is connected, and who is needed and away.

use decant_proto::v1::{Agent, AgentKind, AgentState, ListAgentsRequest, ListAgentsResponse};

use crate::{
    decider::Decider,
    failure::Result,
    screen::{Line, Screen, Table, Tone},
    words,
};

pub async fn run(decider: &Decider, screen: &Screen) -> Result {
    let answer = fetch(decider).await?;
    screen.show("ListAgentsResponse", &answer, || view(&answer, screen))
}

pub async fn fetch(decider: &Decider) -> Result<ListAgentsResponse> {
    decider
        .ask(ListAgentsRequest {}, async |mut api, r| {
            api.list_agents(r).await
        })
        .await
}

pub fn view(answer: &ListAgentsResponse, screen: &Screen) -> Vec<Line> {
    if answer.agents.is_empty() {
        return screen.paragraph("No agent has connected. Look at the actuators' logs.");
    }
    let now = words::now(answer.now);
    let always = ["KIND", "NAME", "STATE", "FOR", "SEES"].map(|header| (header, true));
    let wide = ["REPLICA", "VERSION", "CERTIFICATE"].map(|header| (header, screen.wide));
    let mut table = Table::new(&[&always[..], &wide].concat(), "NOTE");
    for agent in &answer.agents {
        let (kind, object) = match agent.kind() {
            AgentKind::Infra => ("infra", "VM"),
            AgentKind::Guest => ("guest", "node"),
            AgentKind::Unspecified => ("unknown", "object"),
        };
        let (state, sees) = match agent.state() {
            AgentState::Synced => (Tone::Green.of("synced"), true),
            AgentState::Partial => (Tone::Yellow.of("partial"), true),
            AgentState::Standby => (Tone::Dim.of("standby"), false),
            AgentState::Away => (Tone::Red.of("away"), false),
            AgentState::Unspecified => (Tone::Dim.of("unknown"), false),
        };
        let since = words::time(agent.since).map(|since| words::length(now.duration_since(since)));
        let expiry = words::time(agent.certificate_expiry)
            .map(|end| format!("{} left", words::length(end.duration_since(now))));
        let cells = [
            kind.into(),
            (&agent.name).into(),
            state,
            since.unwrap_or_default().into(),
            if sees {
                words::count(agent.objects, object).into()
            } else {
                Line::default()
            },
            (&agent.replica).into(),
            (&agent.version).into(),
            expiry.unwrap_or_default().into(),
        ];
        table.row(cells, notes(agent, screen));
    }
    table.lines(screen)
}

fn notes(agent: &Agent, screen: &Screen) -> Vec<Line> {
    let mut notes = vec![Line::from(&agent.message)];
    notes.extend(
        agent
            .pause
            .iter()
            .map(|pause| Tone::Yellow.of("paused ").and(words::order(pause))),
    );
    if agent.breaker_open {
        notes.push(
            Tone::Red
                .of("fallbacks are stopped")
                .and(" after a run of failed migrations; `decant resume` allows them again"),
        );
    }
    if screen.wide
        && let Some(cluster) = &agent.cluster
    {
        let version = Some(cluster.kubevirt_version.as_str()).filter(|v| !v.is_empty());
        notes.push(Line::from(format!(
            "KubeVirt {}; {} migrations at once, {} from one host",
            version.unwrap_or("of unknown version"),
            cluster.migrations_per_cluster,
            cluster.migrations_per_host
        )));
        notes.extend(
            cluster
                .limitations
                .iter()
                .map(|limitation| Tone::Dim.of(limitation)),
        );
    }
    notes
}
