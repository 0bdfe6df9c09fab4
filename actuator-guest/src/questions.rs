//! Answers the questions that the decider asks for a plan. It only reads.

use std::{sync::Arc, time::Duration};

use decant_drain::Settings;
use decant_proto::v1::{Answer, DrainProgress, Question, answer, question::Subject};
use decant_runtime::link::{Message, Session};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
};
use tracing::Instrument;

use crate::cluster::{Cluster, Nodes};

/// Each answer takes four lists, and a plan may ask about every node at once.
const PARALLEL_QUESTIONS: usize = 4;
const MOST_QUESTIONS: usize = 1024;
const QUESTION_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Questions {
    cluster: Cluster,
    settings: Settings,
    open: JoinSet<()>,
    turns: Arc<Semaphore>,
}

impl Questions {
    pub fn new(cluster: Cluster, settings: Settings) -> Self {
        Self {
            cluster,
            settings,
            open: JoinSet::new(),
            turns: Semaphore::new(PARALLEL_QUESTIONS).into(),
        }
    }

    pub fn abort_all(&mut self) {
        self.open.abort_all();
    }

    /// Refuses at once, or answers from a task of its own. `nodes` is an error while the view has a gap.
    pub async fn answer(
        &mut self,
        question: Question,
        nodes: Result<watch::Receiver<Nodes>, String>,
        session: Session,
    ) {
        let Question {
            id,
            subject,
            drain_rules,
            ..
        } = question;
        let answer = move |result: Result<DrainProgress, String>| {
            let result = Some(result.map_or_else(answer::Result::Error, answer::Result::Drain));
            Message::Answer(Answer { id, result })
        };
        while self.open.try_join_next().is_some() {}
        let node = nodes.and_then(|nodes| match subject {
            _ if self.open.len() >= MOST_QUESTIONS => Err("too many questions at once".into()),
            Some(Subject::Drain(name)) => nodes
                .borrow()
                .get(&name)
                .cloned()
                .ok_or(format!("the guest has no Node {name}")),
            _ => Err("the guest actuator knows no such question".into()),
        });
        let node = match node {
            Ok(node) => node,
            Err(error) => {
                let _ = session.send(answer(Err(error))).await;
                return;
            }
        };
        let (cluster, settings) = (self.cluster.clone(), self.settings.clone());
        let turns = self.turns.clone();
        let look = async move {
            let look = async {
                let _turn = turns.acquire().await;
                let (name, node) = (&node.seen.name, node.for_drain());
                decant_drain::preview(
                    &cluster.client,
                    name,
                    &node,
                    &settings,
                    &drain_rules,
                    session.now(),
                )
                .await
            };
            let result = tokio::time::timeout(QUESTION_TIMEOUT, look).await;
            let late = |_| Err("the guest's API server did not answer in time".into());
            let _ = session.send(answer(result.unwrap_or_else(late))).await;
        };
        self.open.spawn(look.in_current_span());
    }
}
