//! A shell line or a magic's arguments, with the places where `{expression}` and `$name` take Python's values.
//!
//! Each place has a shell variable that stands for it. The gate judges the script with those variables in it,
//! and under a gate the interpreter runs that same script, so a value can add words but never a command.
//! Bash expands a subscript a second time, so the interpreter refuses a value that could put a substitution in one.

use super::python::{dotted_name_length, literal};

/// A longer text in braces is left to the shell.
const MAX_EXPRESSION_BYTES: usize = 1024;

#[derive(Default)]
pub struct LineTemplate {
    parts: Vec<TemplatePart>,
}

enum TemplatePart {
    Text(String),
    Value {
        written: String,
        variable: String,
        /// The shell code that expands the variable in this place.
        reference: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum ShellQuoting {
    Single,
    Double,
    /// Inside `$(...)`, where quoting starts afresh.
    Parentheses,
}

impl LineTemplate {
    /// Text in which nothing is replaced.
    pub fn fixed(text: &str) -> Self {
        let mut template = Self::default();
        template.push_text(text);
        template
    }

    /// Reads `line` onto the end of the template.
    pub fn push_line(&mut self, line: &str) {
        let mut quoting = Vec::new();
        let mut open_double_braces = 0;
        let mut rest = line;
        while let Some(c) = rest.chars().next() {
            let inside = quoting.last().copied();
            let is_single_quoted = inside == Some(ShellQuoting::Single);
            let is_quoted = is_single_quoted || inside == Some(ShellQuoting::Double);
            let mut length = c.len_utf8();
            let after = &rest[length..];
            if let Some(written) = value_at(rest, is_quoted, is_single_quoted) {
                self.push_value(written, is_single_quoted, written == line);
                rest = &rest[written.len()..];
                continue;
            }
            // A doubled brace or dollar stands for a single one.
            let mut dropped = 0;
            match c {
                '{' if after.starts_with('{') => {
                    open_double_braces += 1;
                    dropped = 1;
                }
                '}' if after.starts_with('}') && open_double_braces > 0 => {
                    open_double_braces -= 1;
                    dropped = 1;
                }
                '\'' if is_single_quoted => {
                    quoting.pop();
                }
                _ if is_single_quoted => {}
                '$' if after.starts_with('$') && dotted_name_length(&after[1..]) > 0 => dropped = 1,
                '$' if after.starts_with("{{") => {}
                '$' if after.starts_with('{') => length += 1,
                '$' if after.starts_with('(') => quoting.push(ShellQuoting::Parentheses),
                '\\' => length += after.chars().next().map_or(0, char::len_utf8),
                '\'' if !is_quoted => quoting.push(ShellQuoting::Single),
                '"' if !is_quoted => quoting.push(ShellQuoting::Double),
                '"' => {
                    quoting.pop();
                }
                ')' if !is_quoted => {
                    quoting.pop();
                }
                _ => {}
            }
            self.push_text(&rest[..length]);
            rest = &rest[length + dropped..];
        }
    }

    pub fn push_text(&mut self, text: &str) {
        match self.parts.last_mut() {
            Some(TemplatePart::Text(last)) => last.push_str(text),
            _ => self.parts.push(TemplatePart::Text(text.into())),
        }
    }

    fn push_value(&mut self, written: &str, is_single_quoted: bool, is_whole_line: bool) {
        let variable = format!("_python_value_{}", self.parts.len());
        // Where Python has no such name, `$name` is the shell's own variable.
        let expansion = match written.starts_with('$') {
            true => format!("${{{variable}-{written}}}"),
            false => format!("${{{variable}}}"),
        };
        let reference = if is_whole_line {
            // Such a value is meant as a command line, and the gate knows that it cannot see through `eval`.
            format!("eval \"{expansion}\"")
        } else if is_single_quoted {
            format!("'\"{expansion}\"'")
        } else {
            expansion
        };
        self.parts.push(TemplatePart::Value {
            written: written.into(),
            variable,
            reference,
        });
    }

    pub fn value_count(&self) -> usize {
        let is_value = |part: &&TemplatePart| matches!(part, TemplatePart::Value { .. });
        self.parts.iter().filter(is_value).count()
    }

    /// The shell code that the gate judges.
    pub fn script(&self) -> String {
        let pieces = self.parts.iter().map(|part| match part {
            TemplatePart::Text(text) => &**text,
            TemplatePart::Value { reference, .. } => reference,
        });
        pieces.collect()
    }

    /// A Python list that has a string for each text, and a tuple for each value.
    pub fn to_python(&self) -> String {
        let items = self.parts.iter().map(|part| match part {
            TemplatePart::Text(text) => literal(text),
            TemplatePart::Value {
                written,
                variable,
                reference,
            } => {
                let fields = [written, variable, reference].map(|field| literal(field));
                format!("({})", fields.join(", "))
            }
        });
        format!("[{}]", items.collect::<Vec<_>>().join(", "))
    }
}

/// The `$name` or `{expression}` that starts `text`.
fn value_at(text: &str, is_quoted: bool, is_single_quoted: bool) -> Option<&str> {
    if let Some(name) = text.strip_prefix('$') {
        let length = dotted_name_length(name);
        return (length > 0 && !is_single_quoted).then(|| &text[..=length]);
    }
    let inside = text.strip_prefix('{')?;
    let length = expression_length(inside, is_quoted)?;
    let expression = inside[..length].trim();
    // `{print}` is awk's.
    (!expression.is_empty() && expression != "print").then(|| &text[..length + 2])
}

/// How far it is to the closing brace, unless what comes first is plainly the shell's, awk's or JSON's.
fn expression_length(text: &str, is_quoted: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut depth = 0_usize;
    let mut quote = None;
    for (at, &byte) in bytes.iter().enumerate().take(MAX_EXPRESSION_BYTES) {
        match byte {
            _ if quote == Some(byte) => quote = None,
            _ if quote.is_some() => {}
            b'\'' | b'"' => quote = Some(byte),
            b'{' if at == 0 => return None,
            b'(' | b'[' | b'{' => depth += 1,
            b'}' if depth == 0 => return Some(at),
            b')' | b']' | b'}' => depth = depth.checked_sub(1)?,
            b'$' | b';' | b'\\' | b'`' => return None,
            b':' if depth == 0 && text.trim_start().starts_with(['"', '\'']) => return None,
            // These make a brace expansion, as in `{a,b}` and `{1..3}`.
            b',' if depth == 0 && !is_quoted && !bytes[..at].contains(&b':') => return None,
            b'.' if bytes.get(at + 1) == Some(&b'.') => return None,
            _ => {}
        }
    }
    None
}
