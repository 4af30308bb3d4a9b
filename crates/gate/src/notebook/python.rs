//! Just enough of Python's lexical rules to tell where a statement begins.

/// What the text at a position is inside of.
#[derive(Clone, Copy)]
enum Enclosure {
    Brackets,
    String {
        quote: &'static [u8],
        has_fields: bool,
    },
    /// The expression in a formatted string's braces.
    Field,
    /// What follows the colon in such a field.
    FormatSpec,
}

/// The length of the logical line that starts `text`, with its line end. If the line assigns from a shell line or
/// a magic, as in `a = !ls`, the length stops before the `!` or `%`.
pub fn python_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut open = Vec::new();
    let mut at = 0;
    while at < bytes.len() {
        let rest = &bytes[at..];
        at += match (open.last().copied(), rest[0]) {
            (None, b'\n') => return at + 1,
            (None, b'=') => {
                let value = text[at + 1..].trim_start_matches([' ', '\t']);
                if starts_escape(value) {
                    return text.len() - value.len();
                }
                1
            }
            (Some(Enclosure::String { quote, has_fields }), _) => {
                step_in_string(rest, quote, has_fields, &mut open)
            }
            (Some(Enclosure::FormatSpec), _) => step_in_format_spec(rest[0], &mut open),
            _ => step_in_code(&bytes[..at], rest, &mut open),
        };
    }
    bytes.len()
}

/// Whether this begins a shell line or a magic. No Python statement or value begins that way.
pub fn starts_escape(text: &str) -> bool {
    match text.as_bytes() {
        [b'!', rest @ ..] => rest.first() != Some(&b'='),
        [b'%', b'%', b'!', ..] => true,
        [b'%', b'%', next, ..] | [b'%', next, ..] => next.is_ascii_alphabetic(),
        _ => false,
    }
}

/// Each of these steps returns how many bytes it has read.
fn step_in_code(before: &[u8], rest: &[u8], open: &mut Vec<Enclosure>) -> usize {
    match rest[0] {
        b'#' => return rest.iter().take_while(|b| **b != b'\n').count(),
        b'\\' => return 2,
        b'(' | b'[' | b'{' => open.push(Enclosure::Brackets),
        b')' | b']' | b'}' => {
            open.pop();
        }
        b':' => {
            if let Some(field @ Enclosure::Field) = open.last_mut() {
                *field = Enclosure::FormatSpec;
            }
        }
        b'"' | b'\'' => {
            let quote: &[u8] = match rest {
                [b'"', b'"', b'"', ..] => b"\"\"\"",
                [b'\'', b'\'', b'\'', ..] => b"'''",
                [b'"', ..] => b"\"",
                _ => b"'",
            };
            let has_fields = ends_with_format_prefix(before);
            open.push(Enclosure::String { quote, has_fields });
            return quote.len();
        }
        _ => {}
    }
    1
}

fn step_in_string(rest: &[u8], quote: &[u8], has_fields: bool, open: &mut Vec<Enclosure>) -> usize {
    match rest {
        [b'\\', b'{', ..] => 1,
        [b'\\', ..] | [b'{', b'{', ..] => 2,
        [b'{', ..] if has_fields => {
            open.push(Enclosure::Field);
            1
        }
        // The string was never closed. Python will say so, and the next line is a new statement.
        [b'\n', ..] if quote.len() == 1 => {
            open.pop();
            0
        }
        _ if rest.starts_with(quote) => {
            open.pop();
            quote.len()
        }
        _ => 1,
    }
}

fn step_in_format_spec(byte: u8, open: &mut Vec<Enclosure>) -> usize {
    match byte {
        b'{' => open.push(Enclosure::Field),
        b'}' => {
            open.pop();
        }
        _ => {}
    }
    1
}

fn ends_with_format_prefix(before: &[u8]) -> bool {
    let is_in_name = |b: &&u8| b.is_ascii_alphanumeric() || **b == b'_' || !b.is_ascii();
    let length = before.iter().rev().take_while(is_in_name).count();
    let prefix = &before[before.len() - length..];
    ["f", "fr", "rf", "t", "tr", "rt"]
        .iter()
        .any(|known| prefix.eq_ignore_ascii_case(known.as_bytes()))
}

/// `text` as a string literal on one line.
pub fn literal(text: &str) -> String {
    let mut literal = String::from('"');
    for c in text.chars() {
        // These escapes hold no quote and one backslash, so a literal inside another does not double in size.
        if c == '"' || c == '\\' || c.is_ascii_control() {
            literal.push_str(&format!("\\x{:02x}", c as u8));
        } else {
            literal.push(c);
        }
    }
    literal.push('"');
    literal
}

/// The length of the name, such as `os.path.sep`, that starts `text`.
pub fn dotted_name_length(text: &str) -> usize {
    let mut length = 0;
    let mut rest = text;
    while rest.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        rest = rest.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
        length = text.len() - rest.len();
        match rest.strip_prefix('.') {
            Some(after) => rest = after,
            None => break,
        }
    }
    length
}
