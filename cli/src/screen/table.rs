//! Tables in kubectl's manner, whose last column is prose.
//!
//! In a pipe nothing is cut or wrapped. On a terminal the prose wraps in its column, or moves
//! beneath its row where that column would be too narrow to read.

use super::{Line, Screen, Tone};

const GAP: usize = 2;
const INDENT: usize = 4;
/// Prose in a narrower column has two or three words to a line.
const NARROWEST_PROSE: usize = 34;
const NARROWEST_COLUMN: usize = 8;

pub struct Table {
    /// `None` for a column that is not shown.
    headers: Vec<Option<&'static str>>,
    prose_header: &'static str,
    rows: Vec<(Vec<Line>, Vec<Line>)>,
}

impl Table {
    /// Each column comes with whether it is shown.
    pub fn new(columns: &[(&'static str, bool)], prose_header: &'static str) -> Self {
        let headers = columns
            .iter()
            .map(|&(header, shown)| shown.then_some(header))
            .collect();
        Self {
            headers,
            prose_header,
            rows: Vec::new(),
        }
    }

    /// Takes a cell for every column, shown or not, and any number of paragraphs.
    pub fn row(
        &mut self,
        cells: impl IntoIterator<Item = Line>,
        prose: impl IntoIterator<Item = Line>,
    ) {
        let shown = cells
            .into_iter()
            .zip(&self.headers)
            .filter(|(_, header)| header.is_some());
        let cells = shown.map(|(cell, _)| {
            if cell.is_empty() {
                Tone::Dim.of("-")
            } else {
                cell
            }
        });
        self.rows.push((
            cells.collect(),
            prose.into_iter().filter(|p| !p.is_empty()).collect(),
        ));
    }

    pub fn lines(self, screen: &Screen) -> Vec<Line> {
        let headers: Vec<_> = self
            .headers
            .iter()
            .flatten()
            .map(|h| Tone::Bold.of(h))
            .collect();
        let widths = self.widths(&headers, screen);
        let join = |cells: Vec<Line>| {
            let cells = cells.into_iter().zip(&widths);
            cells.fold(Line::default(), |line, (cell, &w)| {
                line.and(cell.elided(w).padded(w + GAP))
            })
        };
        let used: usize = widths.iter().map(|width| width + GAP).sum();
        let longest = self
            .rows
            .iter()
            .flat_map(|(_, prose)| prose)
            .map(Line::width)
            .max();
        let needed = longest
            .unwrap_or(0)
            .clamp(self.prose_header.len(), NARROWEST_PROSE);
        let beside = screen.width.is_none_or(|width| used + needed <= width);
        let has_header = beside && longest.is_some();

        let mut lines =
            vec![join(headers).and(Tone::Bold.of(if has_header { self.prose_header } else { "" }))];
        for (cells, prose) in self.rows {
            let mut lead = join(cells);
            if !beside || prose.is_empty() {
                lines.push(std::mem::replace(&mut lead, Line::spaces(INDENT)));
            }
            for paragraph in prose {
                let next = Line::spaces(lead.width());
                lines.extend(screen.hang(std::mem::replace(&mut lead, next), paragraph));
            }
        }
        lines
    }

    /// Takes from the widest column until a row fits. `-o wide` keeps every name whole.
    fn widths(&self, headers: &[Line], screen: &Screen) -> Vec<usize> {
        let mut widths: Vec<_> = headers.iter().map(Line::width).collect();
        for (cells, _) in &self.rows {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = cell.width().max(*width);
            }
        }
        let room = match screen.width {
            Some(width) if !screen.wide => width,
            _ => usize::MAX,
        };
        while widths
            .iter()
            .map(|width| width + GAP)
            .sum::<usize>()
            .saturating_sub(GAP)
            > room
        {
            match widths.iter_mut().max() {
                Some(widest) if *widest > NARROWEST_COLUMN => *widest -= 1,
                _ => break,
            }
        }
        widths
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{screen, text};

    fn table(width: Option<usize>) -> String {
        let mut table = Table::new(&[("VM", true), ("HOST", false), ("NODE", true)], "WHY");
        let why = "it has a host device, which cannot be migrated";
        table.row(
            ["team-a/gpu-1".into(), "h".into(), "".into()],
            [why.into(), "a note".into()],
        );
        text(&table.lines(&screen(width)))
    }

    #[test]
    fn a_pipe_gets_each_row_on_one_line() {
        assert_eq!(
            table(None),
            "VM            NODE  WHY\n\
             team-a/gpu-1  -     it has a host device, which cannot be migrated\n\
             \x20                   a note\n"
        );
    }

    #[test]
    fn prose_moves_beneath_its_row_on_a_narrow_screen() {
        assert_eq!(
            table(Some(40)),
            "VM            NODE\nteam-a/gpu-1  -\n    it has a host device, which cannot\n    be migrated\n    a note\n"
        );
    }
}
