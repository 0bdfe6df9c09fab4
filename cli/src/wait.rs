//! `decant wait`: blocks a script until a host is clear.

use std::pin::pin;

use decant_proto::v1::{Filter, ListHostsResponse};
use futures::{FutureExt, StreamExt};
use jiff::SignedDuration;

use crate::{
    args::Wait,
    decider::Decider,
    failure::{Failure, Result, note},
    feed::{self, LOOK_AGAIN, Update},
    screen::Screen,
    status, words,
};

pub async fn run(decider: &Decider, screen: &Screen, args: Wait) -> Result {
    let mut last = Err(String::from("the decider has not answered"));
    match args.timeout {
        Some(limit) if limit.is_zero() => last = Ok(status::fetch(decider, &args.host).await?),
        Some(limit) => tokio::time::timeout(limit, follow(decider, &args, &mut last))
            .await
            .unwrap_or(Ok(()))?,
        None => follow(decider, &args, &mut last).await?,
    }
    let limit = words::length(
        args.timeout
            .and_then(|t| t.try_into().ok())
            .unwrap_or(SignedDuration::ZERO),
    );
    let answer =
        last.map_err(|why| Failure::Unreachable(format!("gave up after {limit}: {why}")))?;
    screen.show("ListHostsResponse", &answer, || {
        answer
            .hosts
            .iter()
            .flat_map(|host| status::one(host, words::now(answer.now), screen))
            .collect()
    })?;
    match args.goal.is_met(&answer) {
        true => Ok(()),
        false => Err(Failure::No(format!(
            "gave up on {} after {limit}",
            args.host
        ))),
    }
}

/// Returns once the goal is met. `last` holds the latest answer, or why there is none.
async fn follow(
    decider: &Decider,
    args: &Wait,
    last: &mut Result<ListHostsResponse, String>,
) -> Result {
    let filter = Filter {
        host: args.host.clone(),
        active_only: true,
        ..Filter::default()
    };
    let mut feed = pin!(feed::follow(decider, filter));
    let mut is_live = false;
    loop {
        let mut next = match is_live {
            true => tokio::time::timeout(LOOK_AGAIN, feed.next())
                .await
                .unwrap_or_default(),
            false => feed.next().await,
        };
        // One look serves a whole burst of events.
        while let Some(update) = next {
            is_live = match update? {
                Update::Event(_) => true,
                Update::Lost(why) => {
                    if last.as_ref().err() != Some(&why) {
                        note(&format!("{why}; trying again"));
                    }
                    *last = Err(why);
                    false
                }
            };
            next = if is_live {
                feed.next().now_or_never().flatten()
            } else {
                None
            };
        }
        if is_live && let Some(answer) = feed::look(decider, &args.host).await? {
            let is_met = args.goal.is_met(&answer);
            *last = Ok(answer);
            if is_met {
                return Ok(());
            }
        }
    }
}
