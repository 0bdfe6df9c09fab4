//! `decant watch`: a table that is drawn over on a terminal, and a line per change in a pipe.

mod board;
mod layout;

use std::{pin::pin, time::Duration};

use decant_proto::v1::{
    Filter, ListMaintenancesResponse, Maintenance, WatchEvacuationsResponse,
    watch_evacuations_response::Event,
};
use futures::StreamExt;
use tokio::time::{Instant, MissedTickBehavior};

use self::board::Board;
use crate::{
    args::{Goal, Watch},
    decider::Decider,
    failure::{Result, note},
    feed::{self, LOOK_AGAIN, Update},
    maintenance, progress,
    screen::{Line, Painter, Screen},
    status, words,
};

/// Bars and countdowns move between events.
const FRAME: Duration = Duration::from_millis(250);

pub async fn run(decider: &Decider, screen: &Screen, args: Watch) -> Result {
    let shows_rolls = args.host.is_none() && args.guest.is_none();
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
    let (mut rolls, mut rolls_at) = (ListMaintenancesResponse::default(), Instant::now());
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
                // Until it is synced the feed may be connecting, and holds the lock that a call needs.
                if shows_rolls && screen.is_for_people() && board.is_synced && Instant::now() >= rolls_at {
                    rolls_at = Instant::now() + maintenance::LOOK_EVERY;
                    // The feed reports a lost decider, and an older one knows no maintenances.
                    if let Ok(answer) = maintenance::look(decider, "").await {
                        let before = std::mem::replace(&mut rolls, answer);
                        let is_news = |it: &Maintenance| it.end_time.is_none() || before.maintenances.iter().any(|old| old.name == it.name && old.end_time.is_none());
                        rolls.maintenances.retain(is_news);
                        if painter.is_none() && rolls.maintenances != before.maintenances {
                            screen.print(&maintenance::view::changes(&before, &rolls, screen))?;
                        }
                    }
                }
                // The answer may be ahead of the stream, and the last picture should show every end.
                let is_done = is_met && (matches!(args.until, Some(Goal::Clear | Goal::Empty)) || board.have_all_ended());
                match &mut painter {
                    Some(painter) => painter.paint(screen, is_done, |screen| {
                        let above = maintenance::view::brief(&rolls, screen);
                        let height = screen.height.map(|it| it.saturating_sub(above.len()));
                        [above, board.view(&verdict, &Screen { height, ..screen.clone() })].concat()
                    })?,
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
