//! `decant watch`: a table that is drawn over on a terminal, and a line per change in a pipe.

mod board;
mod layout;

use std::{pin::pin, time::Duration};

use decant_proto::v1::{Filter, WatchEvacuationsResponse, watch_evacuations_response::Event};
use futures::StreamExt;
use tokio::time::{Instant, MissedTickBehavior};

use self::board::Board;
use crate::{
    args::{Goal, Watch},
    decider::Decider,
    failure::{Result, note},
    feed::{self, LOOK_AGAIN, Update},
    progress,
    screen::{Line, Painter, Screen},
    status, words,
};

/// Bars and countdowns move between events.
const FRAME: Duration = Duration::from_millis(250);

pub async fn run(decider: &Decider, screen: &Screen, args: Watch) -> Result {
    let host = args.host.unwrap_or_default();
    // Ended ones are asked for too, or an end during a change of leader would be missed.
    let filter = Filter {
        host: host.clone(),
        guest: args.guest.unwrap_or_default(),
        active_only: false,
    };
    let mut feed = pin!(feed::follow(decider, filter));
    let mut painter = (screen.is_for_people() && screen.height.is_some()).then(Painter::default);
    let mut frames = tokio::time::interval(FRAME);
    frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut board = Board::default();
    let (mut look_at, mut verdict, mut is_met) = (Instant::now(), Line::default(), false);
    loop {
        tokio::select! {
            Some(update) = feed.next() => match update? {
                Update::Event(response) => {
                    look_at = Instant::now();
                    for change in &board.apply(*response) {
                        if painter.is_none() {
                            screen.show("WatchEvacuationsResponse", change, || log(change, screen))?;
                        }
                    }
                }
                Update::Lost(why) => {
                    if painter.is_none() && board.lost.as_ref() != Some(&why) {
                        note(&format!("{why}; trying again"));
                    }
                    board.lose(why);
                }
            },
            _ = frames.tick() => {
                if !host.is_empty() && board.is_synced && Instant::now() >= look_at {
                    look_at = Instant::now() + LOOK_AGAIN;
                    let answer = feed::look(decider, &host).await?.unwrap_or_default();
                    verdict = answer.hosts.first().map(status::verdict).unwrap_or_default();
                    is_met = args.until.is_some_and(|goal| goal.is_met(&answer));
                }
                // The answer may be ahead of the stream, and the last picture should show every end.
                let is_done = is_met && (args.until == Some(Goal::Clear) || board.have_all_ended());
                match &mut painter {
                    Some(painter) => painter.paint(screen, is_done, |screen| board.view(&verdict, screen))?,
                    None if is_done && screen.is_for_people() => screen.print(&screen.paragraph(verdict.clone()))?,
                    None => {}
                }
                if is_done {
                    return Ok(());
                }
            }
        }
    }
}

fn log(change: &WatchEvacuationsResponse, screen: &Screen) -> Vec<Line> {
    let Some(Event::Evacuation(e)) = &change.event else {
        return Vec::new();
    };
    let now = words::now(change.now);
    let host = if screen.wide {
        format!("{}/{}", e.infra, e.host)
    } else {
        e.host.clone()
    };
    let lead = Line::from(format!(
        "{}  {host}  {}  ",
        screen.clock(now, now),
        words::vm(&e.vm)
    ));
    let pods = progress::pods(e).map(|(done, all)| format!("{done}/{all} pods; "));
    vec![
        lead.and(words::phase(e.phase()).padded(12))
            .and(pods.unwrap_or_default())
            .and(words::detail(e)),
    ]
}
