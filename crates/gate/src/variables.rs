//! Variables through which a shell or the loader runs other code.

use std::collections::BTreeSet;

use crate::word::{matches, name_length};

const HOOKS: &[&str] = &[
    "BASH_ENV",
    "BASH_FUNC_*",
    "BASH_ALIASES",
    "BASH_CMDS",
    "BASH_LOADABLES_PATH",
    "BASHOPTS",
    "SHELLOPTS",
    "PS4",
    "LD_PRELOAD",
    "LD_AUDIT",
    "GCONV_PATH",
];

/// Ordinary scripts set these. They change which file a name runs, or act only in an interactive
/// shell, which is asked about anyway.
const EVERYDAY_HOOKS: &[&str] = &[
    "PATH",
    "LD_LIBRARY_PATH",
    "ENV",
    "PROMPT_COMMAND",
    "PS0",
    "PS1",
    "PS2",
    "ZDOTDIR",
];

/// Bash fills these with text of its own accord.
const ALWAYS_TEXT: &[&str] = &[
    "_", "REPLY", "OPTARG", "MAPFILE", "PWD", "OLDPWD", "DIRSTACK", "FUNCNAME", "BASH_*",
];

/// Bash evaluates whatever is assigned to these.
const ALWAYS_COUNTED: &[&str] = &["RANDOM", "SRANDOM", "OPTIND", "HISTCMD", "SECONDS"];

/// The entry in our own list, so that a reason need not quote the request.
pub fn hook(name: &str, strict: bool) -> Option<&'static str> {
    let everyday = if strict { EVERYDAY_HOOKS } else { &[] };
    HOOKS
        .iter()
        .chain(everyday)
        .copied()
        .find(|hook| matches(hook, name))
}

/// Whether literal text has the shape `a[$(x)]`.
pub fn plants_command(text: &str) -> bool {
    let opens = |pair: &[u8]| {
        pair[1] == b'[' && (pair[0].is_ascii_alphanumeric() || b"_\0".contains(&pair[0]))
    };
    let subscript = text
        .as_bytes()
        .windows(2)
        .position(opens)
        .map(|at| &text[at..]);
    subscript.is_some_and(|rest| rest.contains("$(") || rest.contains('`'))
}

/// Bash's arithmetic evaluates a variable's value, and runs the commands in a value like `a[$(x)]`.
/// This tracks, in no order, which variables are used as numbers and which may hold text.
#[derive(Default)]
pub struct Numbers {
    counted: BTreeSet<String>,
    texts: BTreeSet<String>,
    /// An expression takes text from somewhere other than a named variable.
    open: bool,
    /// The request spells out such a value.
    pub planted: bool,
}

impl Numbers {
    pub fn holds_text(&mut self, name: &str) {
        self.texts.insert(name.into());
    }

    pub fn evaluates(&mut self, expression: &str) {
        let expression = expression.replace("\\\n", "").replace("$((", "(");
        self.open |= expression.contains(['`', '\0']) || expression.contains("$'");
        let mut rest = &*expression;
        while let Some(c) = rest.chars().next() {
            let mut length = name_length(rest);
            if length > 0 && !c.is_ascii_digit() {
                self.counted.insert(rest[..length].into());
            } else if let Some(after) = rest.strip_prefix("${#") {
                length = 3 + name_length(after);
            } else if let Some(after) = rest.strip_prefix("${").or(rest.strip_prefix('$')) {
                self.open |= after.starts_with(|c: char| c.is_ascii_digit() || "(@*".contains(c));
            }
            rest = &rest[length.max(c.len_utf8())..];
        }
    }

    pub fn may_run_code(&self) -> bool {
        let always_text = |name: &String| ALWAYS_TEXT.iter().any(|pattern| matches(pattern, name));
        self.open
            || !self.counted.is_disjoint(&self.texts)
            || self.counted.iter().any(always_text)
            || ALWAYS_COUNTED.iter().any(|name| self.texts.contains(*name))
    }
}
