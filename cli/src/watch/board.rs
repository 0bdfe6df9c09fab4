//! The evacuations that `watch` shows: those under way, and those that ended beside them or since.

use std::collections::BTreeMap;

use decant_proto::v1::{Evacuation, WatchEvacuationsResponse, watch_evacuations_response::Event};
use jiff::Timestamp;
use tokio::time::Instant;

use super::layout;
use crate::{
    progress,
    screen::{Line, Screen, Tone},
    words,
};

#[derive(Default)]
pub struct Board {
    rows: BTreeMap<String, Evacuation>,
    /// What a stream has sent before its `synced`.
    snapshot: Vec<Evacuation>,
    pub is_synced: bool,
    /// Evacuations that ended before this are history. Set by the first snapshot.
    horizon: Option<Timestamp>,
    /// The decider's time, and when it said so.
    clock: Option<(Timestamp, Instant)>,
    pub lost: Option<String>,
}

impl Board {
    pub fn lose(&mut self, why: String) {
        self.snapshot.clear();
        self.is_synced = false;
        self.lost = Some(why);
    }

    /// Returns the events that change the board, so that a reconnection repeats nothing.
    pub fn apply(&mut self, response: WatchEvacuationsResponse) -> Vec<WatchEvacuationsResponse> {
        let now = words::now(response.now);
        self.clock = Some((now, Instant::now()));
        let changes = match response.event {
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
        changes
            .into_iter()
            .map(|event| WatchEvacuationsResponse {
                now: response.now,
                event: Some(event),
            })
            .collect()
    }

    fn sync(&mut self, now: Timestamp) -> Vec<Event> {
        self.is_synced = true;
        self.lost = None;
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
        let mut changes: Vec<_> = gone.map(|(name, _)| Event::Removed(name)).collect();
        changes.extend(
            snapshot
                .into_iter()
                .filter_map(|evacuation| self.put(evacuation)),
        );
        changes.extend(is_first.then_some(Event::Synced(true)));
        changes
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

    pub fn have_all_ended(&self) -> bool {
        self.rows.values().all(words::has_ended)
    }

    pub fn view(&self, verdict: &Line, screen: &Screen) -> Vec<Line> {
        let now = self
            .clock
            .and_then(|(time, at)| time.checked_add(at.elapsed()).ok())
            .unwrap_or_else(Timestamp::now);
        let mut lines = match &self.lost {
            Some(why) => screen.paragraph(Tone::Red.of("Reconnecting: ").and(why)),
            None if verdict.is_empty() => Vec::new(),
            None => screen.paragraph(verdict.clone()),
        };
        let rows: Vec<_> = self.rows.values().cloned().collect();
        if rows.is_empty() {
            lines.extend(
                self.is_synced
                    .then(|| Tone::Dim.of("No evacuation is under way.")),
            );
            return lines;
        }
        lines.extend(screen.paragraph(progress::tally(&rows)));
        lines.push(Line::default());
        // The painter keeps the last line for the cursor.
        let room = screen.height.map(|it| it.saturating_sub(lines.len() + 1));
        [lines, layout::rows(rows, room, now, screen)].concat()
    }
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::Phase::*;

    use super::*;
    use crate::samples::{at, evacuation};

    /// Sends a snapshot, and returns the changes.
    fn connect(board: &mut Board, now: i64, evacuations: &[&Evacuation]) -> Vec<String> {
        let events = evacuations
            .iter()
            .map(|&e| Event::Evacuation(e.clone()))
            .chain([Event::Synced(true)]);
        let now = Some(decant_proto::timestamp(at(now)));
        let changes = events.flat_map(|event| {
            board.apply(WatchEvacuationsResponse {
                now,
                event: Some(event),
            })
        });
        let names = changes.filter_map(|response| match response.event? {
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
        let changes = connect(&mut board, 120, &[&old, &same, &ended, &brief]);
        assert_eq!(
            changes,
            ["a/goes removed", "a/ends Migrated", "a/brief Migrated"]
        );
    }
}
