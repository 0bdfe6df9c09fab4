//! Makes text from a tenant safe to show: one line, of bounded length, with nothing that a
//! terminal or a log reader would act on.

use std::{
    error::Error,
    io::{Write, stderr},
};

/// The most that Kubernetes takes in an Event's note.
pub const LINE_LIMIT: usize = 1024;
const ELLIPSIS: char = '…';

/// [`clean`], within [`LINE_LIMIT`] bytes.
pub fn line(text: &str) -> String {
    clean(text, LINE_LIMIT)
}

/// Turns line breaks and tabs into spaces and other controls into `�`, and cuts the result to
/// `max_bytes`, ellipsis included.
pub fn clean(text: &str, max_bytes: usize) -> String {
    let mut out = String::with_capacity(text.len().min(max_bytes));
    for c in text.chars().map(harmless) {
        if out.len() + c.len_utf8() > max_bytes {
            if let Some(room) = max_bytes.checked_sub(ELLIPSIS.len_utf8()) {
                out.truncate(out.floor_char_boundary(room));
                out.push(ELLIPSIS);
            }
            break;
        }
        out.push(c);
    }
    out
}

/// Says something on standard error, as one harmless line.
pub fn complain(program: &str, message: &str) {
    // `eprintln!` would panic on a closed pipe, and change the exit code.
    let _ = writeln!(stderr(), "{program}: {}", line(message));
}

fn harmless(c: char) -> char {
    match c {
        '\n' | '\r' | '\t' | '\u{2028}' | '\u{2029}' => ' ',
        // These reorder or hide the text around them.
        '\u{061c}'
        | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{2069}'
        | '\u{feff}' => char::REPLACEMENT_CHARACTER,
        c if c.is_control() => char::REPLACEMENT_CHARACTER,
        c => c,
    }
}

/// An error and its causes as one [`line`], leaving out causes that are already quoted.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut out = error.to_string();
    for cause in causes(error).skip(1).map(ToString::to_string) {
        if !out.contains(&cause) {
            out = format!("{out}: {cause}");
        }
    }
    line(&out)
}

/// An error, then each of its causes.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_and_forged_lines_become_plain_text() {
        assert_eq!(line("a\x1b[2J\nERROR \u{9b}\u{202e}é"), "a�[2J ERROR ��é");
        assert_eq!(clean("ééééé", 8), "éé…");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn clean_text_is_bounded_has_no_controls_and_stays_as_it_is(
            text in "(?s).{0,80}",
            limit in 0..200usize,
        ) {
            let cleaned = clean(&text, limit);
            prop_assert!(cleaned.len() <= limit);
            prop_assert!(!cleaned.chars().any(char::is_control));
            prop_assert_eq!(clean(&cleaned, limit), cleaned);
        }
    }
}
