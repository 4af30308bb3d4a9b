//! One rule, and whether a command matches it.

use std::borrow::Cow;

use crate::flags::Flag;
use crate::word::{Match, Word, base_name, matches};

const MAX_RULE_BYTES: usize = 256;
/// What looking at a word costs besides its bytes.
const WORD_COST: usize = 8;

#[derive(Debug)]
pub struct CommandRule {
    /// The program, then its flags and words as written.
    parts: Vec<String>,
    /// The first part without its folder.
    name: String,
    /// How many times matching may go over a command: once for each word, flag letter and star.
    passes: usize,
    bytes: usize,
    /// Patterns for arguments that do not count, though they fit.
    pub exceptions: &'static [&'static str],
    pub reason: String,
}

impl CommandRule {
    /// Parses a rule. The error says what is wrong with it.
    pub fn new(text: &str, reason: String) -> Result<Self, &'static str> {
        let parts: Vec<String> = text.split_whitespace().map(String::from).collect();
        let Some(program) = parts.first() else {
            return Err("is empty");
        };
        if text.len() > MAX_RULE_BYTES {
            return Err("is longer than 256 bytes");
        }
        if text.contains(|c: char| "|&;<>()$`'\"\\?".contains(c) || (c.is_control() && c != '\t')) {
            return Err("holds shell syntax");
        }
        if program.starts_with('-') || program.contains('=') || program.ends_with('/') {
            return Err("does not begin with a program");
        }
        let is_cluster = |part: &str| part.starts_with('-') && !part.starts_with("--");
        let passes = |part: &String| {
            if is_cluster(part) {
                part.len()
            } else {
                1 + part.matches('*').count()
            }
        };
        let passes = parts[1..].iter().map(passes).sum();
        Ok(Self {
            name: base_name(program).into(),
            passes,
            bytes: text.len(),
            parts,
            exceptions: &[],
            reason,
        })
    }

    /// The most work that [`Self::covers`] does for a command of this size.
    pub fn cost(&self, words: usize, bytes: usize) -> usize {
        self.passes * (bytes + WORD_COST * words) + self.bytes * words
    }

    /// The most work that [`Self::names`] does.
    pub fn name_cost(&self, program: &str) -> usize {
        WORD_COST + self.name.len() + program.len()
    }

    /// The most work that [`Self::begins`] does.
    pub fn begin_cost(&self, words: &[Word]) -> usize {
        self.bytes
            + words
                .iter()
                .take(self.parts.len())
                .map(|word| WORD_COST + word.text.len())
                .sum::<usize>()
    }

    /// A quick test before [`Self::names`]. Every command meets every rule, and the first byte settles most.
    pub fn may_name(&self, program: &str) -> bool {
        starts_alike(&self.name, program)
    }

    /// A quick test before [`Self::begins`].
    pub fn may_begin(&self, words: &[Word]) -> bool {
        starts_alike(&self.parts[0], &words[0].text)
    }

    /// For allow rules: whether the command begins with exactly the rule's words.
    pub fn begins(&self, words: &[Word]) -> bool {
        // A `*` must not reach into another folder.
        let slashes = |text: &str| text.matches('/').count();
        let fits = |(part, word): (&String, &Word)| {
            word.known().is_some_and(|text| {
                matches(part, text) && (part == text || !text.split('/').any(|step| step == ".."))
            })
        };
        words.len() >= self.parts.len()
            && self.parts.iter().zip(words).all(fits)
            && slashes(&self.parts[0]) == slashes(&words[0].text)
    }

    /// Whether the rule is about this program, which has no folder.
    pub fn names(&self, program: &str) -> bool {
        matches(&self.name, program)
    }

    /// For deny and ask rules: whether a command whose program the rule names matches it, in any spelling.
    pub fn covers(&self, program: &str, arguments: &[Word]) -> Match {
        let is_flag = |part: &&str| part.starts_with('-') && !matches!(*part, "-" | "--");
        let parts = self.parts[1..].iter().map(String::as_str);
        let mut wanted_words = parts.clone().filter(|part| !is_flag(part));
        let mut flags_of = Cow::Borrowed(program);
        let mut operands = arguments;
        let mut result = Match::Yes;
        // In git's case the subcommand's place is known, so `git log --grep push` is no push.
        if program == "git" && self.parts.get(1).is_some_and(|part| !part.starts_with('-')) {
            let subcommand = wanted_words.next().unwrap_or_default();
            (result, operands) = git_subcommand(subcommand, arguments);
            flags_of = Cow::Owned(format!("git {subcommand}"));
        }
        result = result.min(in_order(wanted_words, operands, self.exceptions));
        for flag in parts.filter(is_flag) {
            result = result.min(Flag::new(&flags_of, flag).among(arguments));
        }
        result
    }
}

fn starts_alike(pattern: &str, text: &str) -> bool {
    let first = pattern.as_bytes().first();
    first == text.as_bytes().first() || first == Some(&b'*')
}

/// Whether the patterns are found among the arguments, in their order.
fn in_order<'a>(
    patterns: impl Iterator<Item = &'a str> + Clone,
    arguments: &[Word],
    exceptions: &[&str],
) -> Match {
    let is_excepted = |word: &Word| {
        exceptions
            .iter()
            .any(|exception| matches(exception, &word.text))
            && word.known().is_some_and(|text| !text.contains(".."))
    };
    let fits = |word: &Word, pattern: &str| {
        (matches(pattern, &word.text) || matches(pattern, &normalize_path(&word.text)))
            && !is_excepted(word)
    };
    let mut left = arguments.iter();
    if patterns
        .clone()
        .all(|pattern| left.any(|word| fits(word, pattern)))
    {
        return Match::Yes;
    }
    let mut at = 0;
    for pattern in patterns {
        let may = |word: &Word| fits(word, pattern) || (word.may_be(pattern) && !is_excepted(word));
        let Some(skipped) = arguments[at..].iter().position(may) else {
            return Match::No;
        };
        at += skipped;
        at += usize::from(!arguments[at].may_be_several_words());
    }
    Match::Maybe
}

/// Drops the `//`, `/./` and `x/../` from an absolute path, which may follow a `key=`.
fn normalize_path(text: &str) -> String {
    let Some((key, path)) = text
        .split_once('/')
        .filter(|(key, _)| key.is_empty() || key.ends_with('='))
    else {
        return text.into();
    };
    let mut steps = Vec::new();
    for step in path.split('/') {
        match step {
            "" | "." => {}
            ".." => {
                steps.pop();
            }
            _ => steps.push(step),
        }
    }
    format!("{key}/{}", steps.join("/"))
}

/// Skips git's own options and matches its subcommand. Also gives the arguments after that.
fn git_subcommand<'a>(wanted: &str, arguments: &'a [Word]) -> (Match, &'a [Word]) {
    const VALUED: &[&str] = &[
        "-C",
        "-c",
        "--git-dir",
        "--work-tree",
        "--namespace",
        "--config-env",
        "--attr-source",
    ];
    // This is the answer if no word is the subcommand for certain.
    let mut otherwise = Match::No;
    let mut awaiting_value = None;
    for (at, word) in arguments.iter().enumerate() {
        let value_of = awaiting_value.take();
        let is_setting = matches!(value_of, Some("-c" | "--config-env"))
            || word.text.starts_with("--config-env=");
        let may_be_alias =
            word.text.to_ascii_lowercase().contains("alias.") || !word.head().contains('=');
        if word.may_be_several_words()
            || (is_setting && may_be_alias)
            || (value_of.is_none() && word.may_hide_option())
        {
            otherwise = Match::Maybe;
        }
        if value_of.is_some() {
            continue;
        }
        if VALUED.contains(&&*word.text) {
            awaiting_value = Some(&*word.text);
        } else if matches(wanted, &word.text) {
            return (Match::Yes, &arguments[at + 1..]);
        } else if !word.text.starts_with('-') {
            let result = if word.may_be(wanted) {
                Match::Maybe
            } else {
                otherwise
            };
            return (result, &arguments[at..]);
        }
    }
    (otherwise, arguments)
}
