//! The options of a program that runs another, read as getopt would.

use crate::word::{HOLE, Word};

/// The options at the front of a command's arguments, as getopt reads them.
pub struct Options<'a> {
    /// Each with its dashes, and its value or nothing.
    given: Vec<(String, &'a str)>,
    pub rest: &'a [Word],
    /// An expansion could change where the options end.
    pub unsure: bool,
}

impl<'a> Options<'a> {
    pub fn read(program: &str, short: &str, long: &str, mut rest: &'a [Word]) -> Self {
        // These take a value only when it is attached.
        let optional = if program == "xargs" { "eil" } else { "" };
        let (mut given, mut unsure) = (Vec::new(), false);
        while let [word, after @ ..] = rest
            && word.text.starts_with('-')
            && (word.text != "-" || program == "env")
        {
            rest = after;
            if word.text == "--" {
                break;
            }
            let mut wants_value = false;
            if let Some(option) = word.text.strip_prefix("--") {
                let (name, value) = option.split_once('=').unwrap_or((option, ""));
                wants_value = name == option && long.split(' ').any(|full| full.starts_with(name));
                given.push((format!("--{name}"), value));
            } else {
                // No real cluster is this long, and each letter costs memory.
                unsure |=
                    word.text.len() > 32 && !word.text.chars().take(32).any(|c| short.contains(c));
                for (at, letter) in word.text.char_indices().skip(1).take(32) {
                    let valued = short.contains(letter) || optional.contains(letter);
                    let value = if valued { &word.text[at + 1..] } else { "" };
                    given.push((format!("-{letter}"), value));
                    unsure |= letter == HOLE;
                    if valued {
                        wants_value = value.is_empty() && short.contains(letter);
                        // An empty expansion would make the next word the value.
                        unsure |= !value.is_empty() && value.chars().all(|c| c == HOLE);
                        break;
                    }
                }
            }
            unsure |= word.splits
                || word.many
                || given.last().is_some_and(|(name, _)| name.contains(HOLE));
            if let (true, [value, after @ ..], Some(last)) = (wants_value, rest, given.last_mut()) {
                (last.1, rest) = (&value.text, after);
                unsure |= value.splits || value.many;
            }
            // What this splits may hold more options, so the rest must be read after it.
            let splits = |name: &str| name == "-S" || name.starts_with("--s");
            if program == "env" && given.last().is_some_and(|(name, _)| splits(name)) {
                break;
            }
        }
        Self {
            given,
            rest,
            unsure,
        }
    }

    /// The last value of any of these options. Long ones may be abbreviated.
    pub fn get(&self, names: &[&str]) -> Option<&'a str> {
        let is =
            |given: &str, name: &str| given == name || (given.len() > 2 && name.starts_with(given));
        self.given
            .iter()
            .rev()
            .find(|(given, _)| names.iter().any(|name| is(given, name)))
            .map(|found| found.1)
    }
}
