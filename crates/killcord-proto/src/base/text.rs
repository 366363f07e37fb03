//! Users' text: how long it may be, and how it is shown safely.

use std::fmt::{self, Write};

use crate::base::limits;

/// The longest start of `text` that fits in `bytes`.
pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// An error about the place in a file that is at this offset.
pub fn at_line(text: &str, offset: usize, why: &str) -> String {
    format!("line {}: {why}", 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count())
}

pub fn reason_was_cut() -> String {
    format!("the reason was cut to its limit of {} bytes", limits::REASON_BYTES)
}

/// Checks a name or an id, and drops the white space around it. `what` names it in the error.
pub fn name(what: &str, text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err(format!("the {what} is empty; is a variable unset?")),
        name if name.len() > limits::NAME_BYTES => Err(format!(
            "the {what} is {} bytes long, and the limit is {}",
            name.len(),
            limits::NAME_BYTES
        )),
        name => Ok(name.to_owned()),
    }
}

/// Reads one of a few words, in any letter case, and with `_` for `-`. `what` names it in the error.
pub(crate) fn one_of<T: Copy + fmt::Display>(
    what: &str,
    typed: &str,
    all: &[T],
) -> Result<T, String> {
    let word = typed.trim().to_ascii_lowercase().replace('_', "-");
    let found = all.iter().find(|it| it.to_string() == word);
    found.copied().ok_or_else(|| format!("the {what} must be one of {}", some_of(all.iter())))
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl ExactSizeIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 10;
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

/// Shows text on one line, with whatever could steer a terminal or forge a log line escaped.
pub struct Plain<'a>(pub &'a str);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            let reorders_or_breaks = matches!(
                c,
                '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
            );
            if c.is_control() || reorders_or_breaks {
                c.escape_default().fmt(f)
            } else {
                f.write_char(c)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        let shown = Plain("a\x1b[2J\r\nb\u{9b}\u{202e}é").to_string();
        assert_eq!(shown, r"a\u{1b}[2J\r\nb\u{9b}\u{202e}é");
    }

    #[test]
    fn a_cut_keeps_whole_characters() {
        assert_eq!(cut("héllo", 2), "h");
        assert_eq!(cut("héllo", 99), "héllo");
    }
}
