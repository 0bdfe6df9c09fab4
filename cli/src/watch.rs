//! `decant watch`: a table that is drawn over on a terminal, and a line per change in a pipe.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use decant_proto::v1::{
    Evacuation, Filter, WatchEvacuationsResponse, watch_evacuations_response::Event,
};
use futures::StreamExt;
use jiff::Timestamp;
use tokio::time::{Instant, MissedTickBehavior};

use crate::{
    args::{Goal, Watch},
    decider::Decider,
    failure::{Result, note},
    feed::{self, LOOK_AGAIN, Update},
    progress,
    screen::{self, Line, Screen, Tone},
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
                    for change in board.apply(*response).iter().filter(|_| painter.is_none()) {
                        screen.show("WatchEvacuationsResponse", change, || log(change, screen))?;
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
                let is_done = is_met && (args.until == Some(Goal::Clear) || board.rows.values().all(words::has_ended));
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

/// The evacuations that are shown: those under way, and those that ended beside them or since.
#[derive(Default)]
struct Board {
    rows: BTreeMap<String, Evacuation>,
    /// What a stream has sent before its `synced`.
    snapshot: Vec<Evacuation>,
    is_synced: bool,
    /// Evacuations that ended before this are history. Set by the first snapshot.
    horizon: Option<Timestamp>,
    /// The decider's time, and when it said so.
    clock: Option<(Timestamp, Instant)>,
    lost: Option<String>,
}

impl Board {
    fn lose(&mut self, why: String) {
        self.snapshot.clear();
        (self.is_synced, self.lost) = (false, Some(why));
    }

    /// Returns the events that are news: a reconnection repeats nothing.
    fn apply(&mut self, response: WatchEvacuationsResponse) -> Vec<WatchEvacuationsResponse> {
        let now = words::now(response.now);
        self.clock = Some((now, Instant::now()));
        let news = match response.event {
            Some(Event::Evacuation(evacuation)) if !self.is_synced => {
                self.snapshot.push(evacuation);
                Vec::new()
            }
            Some(Event::Evacuation(evacuation)) => self.put(evacuation).into_iter().collect(),
            Some(Event::Removed(name)) => self
                .rows
                .remove(&name)
                .map(|_| Event::Removed(name))
                .into_iter()
                .collect(),
            Some(Event::Synced(_)) if !self.is_synced => self.sync(now),
            _ => Vec::new(),
        };
        news.into_iter()
            .map(|event| WatchEvacuationsResponse {
                now: response.now,
                event: Some(event),
            })
            .collect()
    }

    fn sync(&mut self, now: Timestamp) -> Vec<Event> {
        (self.is_synced, self.lost) = (true, None);
        let snapshot = std::mem::take(&mut self.snapshot);
        let is_first = self.horizon.is_none();
        let starts = snapshot
            .iter()
            .filter(|e| !words::has_ended(e))
            .filter_map(|e| words::time(e.start_time));
        self.horizon.get_or_insert(starts.min().unwrap_or(now));
        let gone = self
            .rows
            .extract_if(.., |name, _| snapshot.iter().all(|e| e.name != *name));
        let mut news: Vec<_> = gone.map(|(name, _)| Event::Removed(name)).collect();
        news.extend(
            snapshot
                .into_iter()
                .filter_map(|evacuation| self.put(evacuation)),
        );
        news.extend(is_first.then_some(Event::Synced(true)));
        news
    }

    fn put(&mut self, evacuation: Evacuation) -> Option<Event> {
        let is_history =
            words::has_ended(&evacuation) && words::time(evacuation.end_time) < self.horizon;
        let known = self.rows.get(&evacuation.name);
        if known == Some(&evacuation) || known.is_none() && is_history {
            return None;
        }
        self.rows
            .insert(evacuation.name.clone(), evacuation.clone());
        Some(Event::Evacuation(evacuation))
    }

    fn view(&self, verdict: &Line, screen: &Screen) -> Vec<Line> {
        let now = self
            .clock
            .and_then(|(time, at)| time.checked_add(at.elapsed()).ok())
            .unwrap_or_else(Timestamp::now);
        let mut lines = match &self.lost {
            Some(why) => screen.paragraph(Tone::Red.of("Reconnecting: ").and(why)),
            None if verdict.is_empty() => Vec::new(),
            None => screen.paragraph(verdict.clone()),
        };
        let mut rows: Vec<_> = self.rows.values().cloned().collect();
        if rows.is_empty() {
            lines.extend(
                self.is_synced
                    .then(|| Tone::Dim.of("No evacuation is under way.")),
            );
            return lines;
        }
        lines.extend(screen.paragraph(progress::tally(&rows)));
        lines.push(Line::default());
        rows.sort_by_cached_key(|e| {
            (
                e.infra.clone(),
                e.host.clone(),
                words::vm(&e.vm),
                words::time(e.start_time),
            )
        });
        let mut table = progress::table(&rows, now, screen);
        // Rows keep their places unless some will be cut off.
        if screen
            .height
            .is_some_and(|height| lines.len() + table.len() >= height)
        {
            rows.sort_by_key(|e| {
                (
                    !e.alert,
                    words::has_ended(e),
                    words::time(e.deadline).is_none(),
                )
            });
            table = progress::table(&rows, now, screen);
        }
        [lines, table].concat()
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

/// Draws each frame over the one before, in place, so that the last one stays in the scrollback.
#[derive(Default)]
struct Painter {
    frame: Vec<Line>,
}

impl Painter {
    /// The last frame is shown whole, since nothing has to be drawn over it.
    fn paint(
        &mut self,
        screen: &Screen,
        is_last: bool,
        view: impl Fn(&Screen) -> Vec<Line>,
    ) -> Result {
        // The terminal may have been resized.
        let mut screen = Screen::detect(screen.format);
        screen.height = screen.height.filter(|_| !is_last);
        screen::write(&self.codes(view(&screen), &screen))
    }

    fn codes(&mut self, mut lines: Vec<Line>, screen: &Screen) -> String {
        let room = screen
            .height
            .map_or(usize::MAX, |height| height.saturating_sub(1).max(2));
        if lines.len() > room {
            let more = lines.drain(room - 1..).len();
            lines.push(Tone::Dim.of(format!("… and {more} more lines")));
        }
        let width = screen.width.unwrap_or(usize::MAX);
        let frame: Vec<_> = lines.into_iter().map(|line| line.cut(width)).collect();
        if frame == self.frame {
            return String::new();
        }
        // A terminal that has become narrower has wrapped the old frame.
        let rows = |line: &Line| {
            Line::from(line.render(false))
                .width()
                .div_ceil(width)
                .max(1)
        };
        let rewind = match self.frame.iter().map(rows).sum::<usize>() {
            0 => String::new(),
            rows => format!("\r\x1b[{rows}A"),
        };
        let body = frame
            .iter()
            .map(|line| format!("\x1b[2K{}\n", line.render(screen.colour)));
        let codes = format!("{rewind}{}\x1b[J", body.collect::<String>());
        self.frame = frame;
        codes
    }
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::Phase::*;

    use super::*;
    use crate::samples::{at, evacuation, screen};

    /// Sends a snapshot, and returns the news.
    fn connect(board: &mut Board, now: i64, evacuations: &[&Evacuation]) -> Vec<String> {
        let events = evacuations
            .iter()
            .map(|&e| Event::Evacuation(e.clone()))
            .chain([Event::Synced(true)]);
        let now = Some(decant_proto::timestamp(at(now)));
        let news = events.flat_map(|event| {
            board.apply(WatchEvacuationsResponse {
                now,
                event: Some(event),
            })
        });
        let names = news.filter_map(|response| match response.event? {
            Event::Evacuation(e) => Some(format!("{} {:?}", e.name, e.phase())),
            Event::Removed(name) => Some(format!("{name} removed")),
            Event::Synced(_) => None,
        });
        names.collect()
    }

    #[test]
    fn a_new_leaders_snapshot_reports_what_was_missed_and_nothing_else() {
        let old = evacuation("a/old", &[(0, Migrating), (10, Migrated)]);
        let [same, ends, goes] =
            ["a/same", "a/ends", "a/goes"].map(|name| evacuation(name, &[(100, Migrating)]));
        let mut board = Board::default();
        assert_eq!(
            connect(&mut board, 110, &[&old, &same, &ends, &goes]).len(),
            3
        );

        board.lose("the leader went".into());
        let ended = evacuation("a/ends", &[(100, Migrating), (115, Migrated)]);
        let brief = evacuation("a/brief", &[(112, Migrating), (118, Migrated)]);
        let news = connect(&mut board, 120, &[&old, &same, &ended, &brief]);
        assert_eq!(
            news,
            ["a/goes removed", "a/ends Migrated", "a/brief Migrated"]
        );
    }

    #[test]
    fn a_frame_fits_the_terminal_and_replaces_only_the_one_before() {
        let sized = |width| Screen {
            height: Some(4),
            ..screen(Some(width))
        };
        let long = vec![Line::from("x".repeat(60)); 10];
        let mut painter = Painter::default();
        let first = painter.codes(long.clone(), &sized(80));
        assert!(
            first.matches('\n').count() == 3 && first.contains("8 more lines"),
            "{first:?}"
        );
        assert_eq!(painter.codes(long.clone(), &sized(80)), "");
        assert!(painter.codes(long, &sized(40)).starts_with("\r\x1b[5A"));
    }
}
