//! Standard output: what kind of place it is, and how to write to it.

mod line;
mod machine;
mod painter;
mod table;

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use jiff::{Timestamp, tz::TimeZone};

pub use self::{
    line::{Line, Tone},
    painter::Painter,
    table::Table,
};
use crate::failure::Result;

const NARROWEST: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
    Yaml,
    /// For `report` only
    Csv,
}

#[derive(Clone)]
pub struct Screen {
    pub format: Format,
    pub wide: bool,
    /// `None` in a pipe, unless `COLUMNS` says otherwise.
    pub width: Option<usize>,
    /// Present on a terminal that can be drawn over.
    pub height: Option<usize>,
    pub colour: bool,
    pub zone: TimeZone,
}

impl Screen {
    pub fn detect(format: Format) -> Self {
        let set = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let terminal = io::stdout().is_terminal() && set("TERM").is_none_or(|term| term != "dumb");
        let size = rustix::termios::tcgetwinsize(io::stdout())
            .ok()
            .filter(|size| size.ws_col > 0);
        let width = size
            .map(|size| size.ws_col)
            .or_else(|| set("COLUMNS")?.parse().ok());
        Self {
            format,
            wide: format == Format::Wide,
            width: width.map(|width| usize::from(width).max(NARROWEST)),
            height: size.and_then(|size| terminal.then_some(size.ws_row.into())),
            colour: terminal && set("NO_COLOR").is_none(),
            zone: TimeZone::system(),
        }
    }

    pub fn is_for_people(&self) -> bool {
        matches!(self.format, Format::Table | Format::Wide)
    }

    /// Prints the `decant.v1` message called `name`, or else `view`'s picture of it.
    pub fn show(
        &self,
        name: &str,
        message: &impl prost::Message,
        view: impl FnOnce() -> Vec<Line>,
    ) -> Result {
        if self.is_for_people() {
            return self.print(&view());
        }
        self.document(machine::canonical(name, message)?)
    }

    /// Prints YAML, or JSON if that was asked for.
    pub fn document(&self, value: serde_json::Value) -> Result {
        write(&match self.format {
            Format::Json => machine::json(&value),
            _ => machine::yaml(value)?,
        })
    }

    pub fn print(&self, lines: &[Line]) -> Result {
        write(
            &lines
                .iter()
                .map(|line| line.render(self.colour) + "\n")
                .collect::<String>(),
        )
    }

    pub fn paragraph(&self, text: impl Into<Line>) -> Vec<Line> {
        self.hang(Line::default(), text)
    }

    /// `text` wrapped in the room to the right of `lead`.
    pub fn hang(&self, lead: impl Into<Line>, text: impl Into<Line>) -> Vec<Line> {
        let lead = lead.into();
        let indent = lead.width();
        let room = self.width.map_or(usize::MAX, |width| {
            width.saturating_sub(indent).max(NARROWEST / 2)
        });
        let mut parts = text.into().wrapped(room).into_iter();
        let first = lead.and(parts.next().unwrap_or_default());
        [first]
            .into_iter()
            .chain(parts.map(|part| Line::spaces(indent).and(part)))
            .collect()
    }

    /// The local time of day, with the date unless that is today's.
    pub fn clock(&self, time: Timestamp, now: Timestamp) -> String {
        let (time, now) = (
            time.to_zoned(self.zone.clone()),
            now.to_zoned(self.zone.clone()),
        );
        let format = if time.date() == now.date() {
            "%T"
        } else {
            "%F %T"
        };
        time.strftime(format).to_string()
    }
}

pub fn write(text: &str) -> Result {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    Ok(out.flush()?)
}
