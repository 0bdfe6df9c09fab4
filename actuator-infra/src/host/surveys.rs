//! The surveys that have been asked for, by commands and by questions, in their order of arrival.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Instant,
};

use decant_proto::v1::{Answer, Command, HostCommand, Report, answer};
use decant_runtime::link::Message;

use crate::view::View;

/// Questions beyond this are refused. Kubernetes supports 5,000 Nodes.
const BACKLOG: usize = 10_000;

pub struct Request {
    host: String,
    beside: BTreeSet<String>,
    asked_at: Instant,
    asker: Asker,
}

enum Asker {
    Command { generation: u64 },
    Question { id: u64 },
}

impl Request {
    pub fn for_command(command: &Command, action: &HostCommand) -> Self {
        Self {
            host: action.host.clone(),
            beside: action.beside.iter().cloned().collect(),
            asked_at: Instant::now(),
            asker: Asker::Command {
                generation: command.generation,
            },
        }
    }
}

#[derive(Default)]
pub struct Surveys(VecDeque<Request>);

fn answer(id: u64, result: answer::Result) -> Message {
    let result = Some(result);
    Message::Answer(Answer { id, result })
}

impl Surveys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces what an earlier command for its host has asked.
    pub fn extend(&mut self, request: Option<Request>) {
        if let Some(request) = request {
            self.0
                .retain(|it| it.host != request.host || matches!(it.asker, Asker::Question { .. }));
            self.0.push_back(request);
        }
    }

    pub fn ask(
        &mut self,
        id: u64,
        host: String,
        leaving: Vec<String>,
        view: &View,
    ) -> Option<Message> {
        let error = match view.survey_gap() {
            Some(gap) => format!("the view is incomplete: {gap}"),
            None if self.0.len() >= BACKLOG => "too many questions at once".to_owned(),
            None => {
                self.0.push_back(Request {
                    host,
                    beside: leaving.into_iter().collect(),
                    asked_at: Instant::now(),
                    asker: Asker::Question { id },
                });
                return None;
            }
        };
        Some(answer(id, answer::Result::Error(error)))
    }

    /// `latest` gives the report on a host's command, which its survey must repeat: the decider
    /// keeps only the last.
    pub fn next<'a>(
        &mut self,
        view: &mut View,
        latest: impl FnOnce(&str) -> Option<&'a Report>,
    ) -> Option<Message> {
        let request = self.0.pop_front()?;
        let mut survey = || view.survey(&request.host, &request.beside, request.asked_at);
        Some(match request.asker {
            Asker::Question { id } => answer(id, answer::Result::Survey(survey())),
            Asker::Command { generation } => {
                let report = latest(&request.host).filter(|it| it.generation == generation)?;
                Message::Report(Report {
                    survey: Some(survey()),
                    ..report.clone()
                })
            }
        })
    }
}
