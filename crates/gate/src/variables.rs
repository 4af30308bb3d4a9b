//! Variables through which a shell or the loader runs other code.

use std::collections::BTreeSet;

use crate::word::{matches, name_length};

const HOOKS: &[&str] = &[
    "BASH_ENV",
    "ENV",
    "BASH_FUNC_*",
    "BASH_ALIASES",
    "BASH_CMDS",
    "BASH_LOADABLES_PATH",
    "BASHOPTS",
    "SHELLOPTS",
    "PROMPT_COMMAND",
    "PS0",
    "PS1",
    "PS2",
    "PS4",
    "ZDOTDIR",
    "LD_PRELOAD",
    "LD_AUDIT",
    "LD_LIBRARY_PATH",
    "GCONV_PATH",
];

/// Bash fills these with text of its own accord.
const ALWAYS_TEXT: &[&str] =
    &["_", "REPLY", "OPTARG", "MAPFILE", "PWD", "OLDPWD", "DIRSTACK", "FUNCNAME", "BASH_*"];

/// Bash evaluates whatever is assigned to these.
const ALWAYS_COUNTED: &[&str] = &["RANDOM", "SRANDOM", "OPTIND", "HISTCMD", "SECONDS"];

/// The entry in our own list, so that a reason need not quote the request.
pub fn hook(name: &str) -> Option<&'static str> {
    HOOKS.iter().copied().find(|hook| matches(hook, name))
}

/// Bash's arithmetic evaluates a variable's value, and runs the commands in a value like `a[$(x)]`.
/// This tracks, in no order, which variables are used as numbers and which may hold text.
#[derive(Default)]
pub struct Numbers {
    counted: BTreeSet<String>,
    texts: BTreeSet<String>,
    /// An expression takes text from somewhere other than a named variable.
    open: bool,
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
