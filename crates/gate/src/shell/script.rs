//! What parsing shell code produces.

use super::input::StdinText;
use crate::word::{Word, base_name, joined};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Bash,
    Posix,
}

/// Something that a script does.
#[derive(Debug, PartialEq)]
pub enum ScriptItem {
    Command {
        words: Vec<Word>,
        input: Option<StdinText>,
        fork: ForkKind,
    },
    /// A variable is set: to a number for certain, or perhaps to any text.
    Assignment {
        name: String,
        is_number: bool,
    },
    /// Source text that bash evaluates as arithmetic.
    Arithmetic(String),
    /// Literal text that would run a command if it reached arithmetic.
    CommandInSubscript,
    ForkBomb(String),
    Unknown(&'static str),
}

/// Whether a command runs beside others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ForkKind {
    No,
    Pipeline,
    Background,
}

/// Why parsing stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParseError {
    Syntax,
    TooDeep,
    TooLong,
}

pub(super) type ParseResult<T = ()> = Result<T, ParseError>;

pub struct ParsedScript {
    /// What was found, up to the stop if there was one.
    pub items: Vec<ScriptItem>,
    pub stop: Option<ParseError>,
    /// About where the first thing that does not parse is, in bytes.
    pub syntax_error_at: Option<usize>,
    /// Whether a POSIX shell would read it differently.
    pub has_bash_syntax: bool,
}

impl ScriptItem {
    /// What a command probably writes to a pipe.
    pub(super) fn piped_output(&self) -> Option<StdinText> {
        let Self::Command { words, input, .. } = self else {
            return None;
        };
        let options = words[1..]
            .iter()
            .take_while(|word| word.text.starts_with('-'))
            .count();
        let written = match (base_name(&words[0].text), &words[1 + options..]) {
            ("cat", []) => input.clone()?,
            ("echo", operands) | ("printf", operands @ [_]) => {
                StdinText::of(joined(operands).replace("\\n", "\n"))
            }
            _ => return None,
        };
        Some(written.piped())
    }
}
