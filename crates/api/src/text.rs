//! Text that is safe to show.

use std::borrow::Cow;
use std::fmt::Write;

/// Spells out control, bidirectional and zero-width characters, so that the text cannot drive a
/// terminal or read differently from how it runs. Newlines and tabs stay.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_hidden(c) {
            write!(shown, "\\u{{{:x}}}", u32::from(c)).expect("writing to a string");
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Whether a character shows as nothing, or changes how its neighbours show.
pub fn is_hidden(c: char) -> bool {
    // Unicode's default-ignorable and format characters, and blanks that a shell does not take for a space.
    ((c.is_control() || c.is_whitespace()) && !matches!(c, ' ' | '\n' | '\t'))
        || matches!(u32::from(c),
            0xAD | 0x34F | 0x600..=0x605 | 0x61C | 0x6DD | 0x70F | 0x890 | 0x891 | 0x8E2 | 0x115F | 0x1160
            | 0x17B4 | 0x17B5 | 0x180B..=0x180F | 0x200B..=0x200F | 0x202A..=0x202E | 0x2060..=0x206F | 0x2800
            | 0x3164 | 0xFE00..=0xFE0F | 0xFEFF | 0xFFA0 | 0xFFF0..=0xFFFC | 0x110BD | 0x110CD | 0x13430..=0x1343F
            | 0x1BCA0..=0x1BCA3 | 0x1D159 | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF)
}

/// Bytes as text, with `\xNN` for each that is not UTF-8.
pub fn spelt_out(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}

/// A user's word for a message: in backticks, on one line, and cut if it is very long.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 300;
    let head: String = text.chars().take(MAX_CHARS).collect();
    let cut = if head.len() < text.len() { "..." } else { "" };
    format!("`{}{cut}`", visible(&head).replace('\n', "\\n"))
}

/// A word as a POSIX shell needs it, for commands that a message suggests.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let plain = |c: char| c.is_alphanumeric() || "/._-+:@,=".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        Cow::Borrowed(text)
    } else {
        Cow::Owned(format!("'{}'", text.replace('\'', r"'\''")))
    }
}

/// A program and its arguments as they would be typed.
pub fn command_line<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    words
        .into_iter()
        .map(|word| shell_word(word.as_ref()).into_owned())
        .collect::<Vec<_>>()
        .join(" ")
}

/// A measured size to about two digits, in the units that limits are written in.
pub fn rounded_bytes(bytes: u64) -> String {
    for (unit, shift) in [('T', 40), ('G', 30), ('M', 20), ('K', 10)] {
        let amount = bytes as f64 / (1u64 << shift) as f64;
        if amount >= 1.0 {
            let decimals = usize::from(amount < 10.0 && amount.fract() >= 0.05);
            return format!("{amount:.decimals$}{unit}");
        }
    }
    format!("{bytes}B")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_characters_are_spelled_out() {
        assert_eq!(visible("a\x1b[2J\u{202e}é\n"), "a\\u{1b}[2J\\u{202e}é\n");
        assert_eq!(
            visible("a \u{180b}\u{a0}\u{2800}#"),
            "a \\u{180b}\\u{a0}\\u{2800}#"
        );
        assert_eq!(quoted("a\nb"), "`a\\nb`");
    }

    #[test]
    fn shell_words_are_quoted_only_when_needed() {
        assert_eq!(shell_word("/opt/data"), "/opt/data");
        assert_eq!(shell_word("it's $(here)"), r"'it'\''s $(here)'");
    }
}
