//! Draws each frame over the one before, in place, so that the last one stays in the scrollback.

use super::{Line, Screen, Tone, write};
use crate::failure::Result;

#[derive(Default)]
pub struct Painter {
    frame: Vec<Line>,
}

impl Painter {
    /// The last frame is shown whole, since nothing has to be drawn over it.
    pub fn paint(
        &mut self,
        screen: &Screen,
        is_last: bool,
        view: impl Fn(&Screen) -> Vec<Line>,
    ) -> Result {
        // The terminal may have been resized.
        let mut screen = Screen::detect(screen.format);
        if is_last {
            screen.height = None;
        }
        write(&self.codes(view(&screen), &screen))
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
    use super::*;
    use crate::samples::screen;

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
