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
const ALWAYS_EVALUATED: &[&str] = &["RANDOM", "SRANDOM", "OPTIND", "HISTCMD", "SECONDS"];

/// The pattern that this variable matches, if setting it makes other code run. A reason quotes the pattern, so
/// that it need not quote the request.
pub fn hook(name: &str, strict: bool) -> Option<&'static str> {
    let everyday = if strict { EVERYDAY_HOOKS } else { &[] };
    HOOKS
        .iter()
        .chain(everyday)
        .copied()
        .find(|hook| matches(hook, name))
}

/// Whether literal text has the shape `a[$(x)]`.
pub fn has_command_in_subscript(text: &str) -> bool {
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
pub struct ArithmeticTracker {
    evaluated: BTreeSet<String>,
    holding_text: BTreeSet<String>,
    /// An expression takes text from somewhere other than a named variable.
    evaluates_unnamed_text: bool,
    /// The request spells out such a value.
    pub has_command_in_subscript: bool,
}

impl ArithmeticTracker {
    pub fn holds_text(&mut self, name: &str) {
        self.holding_text.insert(name.into());
    }

    pub fn evaluates(&mut self, expression: &str) {
        let expression = expression.replace("\\\n", "").replace("$((", "(");
        self.evaluates_unnamed_text |=
            expression.contains(['`', '\0']) || expression.contains("$'");
        let mut rest = &*expression;
        while let Some(c) = rest.chars().next() {
            let mut length = name_length(rest);
            if length > 0 && !c.is_ascii_digit() {
                self.evaluated.insert(rest[..length].into());
            } else if let Some(after) = rest.strip_prefix("${#") {
                length = 3 + name_length(after);
            } else if let Some(after) = rest.strip_prefix("${").or(rest.strip_prefix('$')) {
                self.evaluates_unnamed_text |=
                    after.starts_with(|c: char| c.is_ascii_digit() || "(@*".contains(c));
            }
            rest = &rest[length.max(c.len_utf8())..];
        }
    }

    /// Adds the variables that other code in the same shell evaluates or gives text.
    pub fn include(&mut self, other: &Self) {
        self.evaluated.extend(other.evaluated.iter().cloned());
        self.holding_text.extend(other.holding_text.iter().cloned());
    }

    /// Whether either evaluates a variable to which the other gives text.
    pub fn may_run_code_with(&self, other: &Self) -> bool {
        !self.evaluated.is_disjoint(&other.holding_text)
            || !self.holding_text.is_disjoint(&other.evaluated)
    }

    pub fn may_run_code(&self) -> bool {
        let always_text = |name: &String| ALWAYS_TEXT.iter().any(|pattern| matches(pattern, name));
        self.evaluates_unnamed_text
            || !self.evaluated.is_disjoint(&self.holding_text)
            || self.evaluated.iter().any(always_text)
            || ALWAYS_EVALUATED
                .iter()
                .any(|name| self.holding_text.contains(*name))
    }
}
