//! One line of coloured text. Everything shown to a person passes through here, and is made
//! harmless on the way in, so a tenant's text can never steer the terminal.

use decant_runtime::text;
use unicode_width::UnicodeWidthChar;

/// Room for the longest message with its list of choices, or a chart across a very wide screen.
const TEXT_LIMIT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Bold,
    Dim,
    Red,
    Green,
    Yellow,
    Blue,
    Magenta,
    Cyan,
}

impl Tone {
    pub fn of(self, text: impl AsRef<str>) -> Line {
        let text = text::clean(text.as_ref(), TEXT_LIMIT);
        Line(text.chars().map(|c| (c, self)).collect())
    }

    fn code(self) -> u8 {
        match self {
            Self::Plain => 0,
            Self::Bold => 1,
            Self::Dim => 2,
            Self::Red => 31,
            Self::Green => 32,
            Self::Yellow => 33,
            Self::Blue => 34,
            Self::Magenta => 35,
            Self::Cyan => 36,
        }
    }
}

type Glyph = (char, Tone);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line(Vec<Glyph>);

impl<T: AsRef<str>> From<T> for Line {
    fn from(text: T) -> Self {
        Tone::Plain.of(text)
    }
}

impl Line {
    pub fn spaces(width: usize) -> Self {
        Self(vec![(' ', Tone::Plain); width])
    }

    pub fn and(mut self, more: impl Into<Line>) -> Self {
        self.0.extend(more.into().0);
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In terminal columns.
    pub fn width(&self) -> usize {
        self.0.iter().map(columns).sum()
    }

    pub fn padded(self, width: usize) -> Self {
        let missing = width.saturating_sub(self.width());
        self.and(Self::spaces(missing))
    }

    /// Drops the end, if the line is wider than `width`.
    pub fn cut(self, width: usize) -> Self {
        self.shortened(width, 0)
    }

    /// Drops the middle instead: the names of a tenant's VMs differ only at their ends.
    pub fn elided(self, width: usize) -> Self {
        self.shortened(width, width / 2)
    }

    fn shortened(self, width: usize, tail: usize) -> Self {
        if self.width() <= width {
            return self;
        }
        let head = fitting(self.0.iter(), width.saturating_sub(tail + 1));
        let tail = self.0.len() - fitting(self.0.iter().rev(), tail);
        Self([&self.0[..head], &[('…', self.0[head].1)], &self.0[tail..]].concat())
    }

    /// Breaks at spaces, and inside a word only if it has a whole line to itself.
    pub fn wrapped(&self, width: usize) -> Vec<Self> {
        let (mut rest, mut lines) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            let fits = fitting(rest.iter(), width).max(1);
            let space = rest
                .get(..=fits)
                .and_then(|part| part.iter().rposition(|g| g.0 == ' '));
            let (line, next) = rest.split_at(space.filter(|&at| at > 0).unwrap_or(fits));
            lines.push(Self(line.to_vec()));
            rest = &next[next.iter().take_while(|g| g.0 == ' ').count()..];
        }
        lines
    }

    /// The text without trailing spaces, with escape codes if `colour` is set.
    pub fn render(&self, colour: bool) -> String {
        let end = self
            .0
            .iter()
            .rposition(|g| g.0 != ' ')
            .map_or(0, |last| last + 1);
        let runs = self.0[..end].chunk_by(|a, b| a.1 == b.1).map(|run| {
            let text: String = run.iter().map(|g| g.0).collect();
            match run[0].1 {
                tone if colour && tone != Tone::Plain => {
                    format!("\x1b[{}m{text}\x1b[0m", tone.code())
                }
                _ => text,
            }
        });
        runs.collect()
    }
}

fn columns(glyph: &Glyph) -> usize {
    glyph.0.width().unwrap_or(0)
}

/// How many of the glyphs fit in `width` columns.
fn fitting<'a>(glyphs: impl Iterator<Item = &'a Glyph>, width: usize) -> usize {
    let mut used = 0;
    let fits = |glyph: &&Glyph| {
        used += columns(glyph);
        used <= width
    };
    glyphs.take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_escape_codes_stay_text() {
        let line = Tone::Red.of("a\x1b]0;title\x07\r\nb");
        assert_eq!(line.render(true), "\x1b[31ma�]0;title�  b\x1b[0m");
    }

    #[test]
    fn wide_characters_count_as_two_columns() {
        let line = Line::from("日本語 のテキスト and more");
        for width in 2..30 {
            assert!(line.clone().cut(width).width() <= width);
            assert!(line.clone().elided(width).width() <= width);
            let parts = line.wrapped(width);
            assert!(parts.iter().all(|part| part.width() <= width));
            let text: String = parts.iter().map(|part| part.render(false)).collect();
            assert_eq!(text.replace(' ', ""), "日本語のテキストandmore");
        }
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(
            Line::from("tenant/workers-abcde-x7k2p")
                .elided(13)
                .render(false),
            "tenant…-x7k2p"
        );
    }
}
