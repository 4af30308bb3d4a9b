//! Whether a rule's flag is among a command's arguments, in any usual spelling.

use crate::find;
use crate::word::{HOLE, Match, Word, matches};

/// Flags that mean the same to a program, or to a subcommand of git.
const SYNONYMS: &[(&[&str], &[&str])] = &[
    (&["rm", "cp"], &["-r", "-R", "--recursive"]),
    (&["chmod", "chown", "chgrp", "ls"], &["-R", "--recursive"]),
    (&["rsync", "grep", "wget"], &["-r", "--recursive"]),
    (
        &[
            "rm",
            "cp",
            "mv",
            "ln",
            "umount",
            "git clean",
            "git checkout",
            "git branch",
        ],
        &["-f", "--force"],
    ),
    (&["git push"], &["-f", "--force", "--force-with-lease"]),
    (&["git push", "git branch", "git tag"], &["-d", "--delete"]),
    (&["git commit"], &["-n", "--no-verify"]),
    (&["rm"], &["-d", "--dir"]),
    (&["ln"], &["-s", "--symbolic"]),
    (&["sed"], &["-i", "--in-place"]),
    (&["curl"], &["-k", "--insecure"]),
    (&["curl"], &["-d", "--data"]),
    (&["curl"], &["-T", "--upload-file"]),
    (&["curl"], &["-X", "--request"]),
    (&["pip", "pip3"], &["-U", "--upgrade"]),
    (&["npm"], &["-g", "--global"]),
];

/// Programs whose short flags take no value, so that a word with a dot or slash is not a cluster.
const VALUELESS: &[&str] = &["rm", "chmod", "chown", "chgrp"];

/// In the order of their numbers, from 1.
const SIGNALS: &[&str] = &[
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

pub struct Flag<'a> {
    program: &'a str,
    text: &'a str,
}

impl<'a> Flag<'a> {
    pub fn new(program: &'a str, text: &'a str) -> Self {
        Self { program, text }
    }

    pub fn among(&self, arguments: &[Word]) -> Match {
        if self.program == "find" {
            return self.among_tests(arguments);
        }
        let valueless = VALUELESS.contains(&self.program);
        // After another flag, `--` may be that flag's value.
        let ends = |at: &usize| {
            let follows_flag = |word: &Word| word.text.starts_with('-') || word.may_hide_option();
            arguments[*at].text == "--"
                && (valueless || *at == 0 || !follows_flag(&arguments[at - 1]))
        };
        let options = &arguments[..(0..arguments.len()).find(ends).unwrap_or(arguments.len())];
        // A lone operand that turned out to be a flag would leave nothing to act on.
        let mut operands = arguments
            .iter()
            .filter(|word| word.known().is_none_or(|text| !text.starts_with('-')));
        let lone = valueless
            && options.len() == arguments.len()
            && operands
                .next()
                .is_some_and(|word| !word.splits && !word.many && word.text.starts_with(HOLE))
            && operands.next().is_none();
        if let ("kill" | "pkill" | "killall", Some(number)) =
            (self.program, signal(&self.text[1..]))
        {
            return sends(
                number,
                if self.program == "kill" {
                    without_targets(options)
                } else {
                    options
                },
            );
        }
        let spelled = |flag: &str| {
            self.spelled(flag, options) || self.by_refspec(flag, arguments) == Match::Yes
        };
        let present = options.iter().any(|word| matches(self.text, &word.text))
            || match self.text.strip_prefix("--") {
                Some(_) => spelled(self.text),
                None if self.text.contains('=') => self.spelled(self.text, options),
                None => self.text[1..]
                    .chars()
                    .all(|letter| spelled(&format!("-{letter}"))),
            };
        let hides = |word: &Word| {
            word.splits
                || (word.may_hide_option() && !(valueless && word.text.contains(['/', '.'])))
        };
        match (present, !lone && options.iter().any(hides)) {
            (true, _) => Match::Yes,
            (false, true) => Match::Maybe,
            (false, false) => self.by_refspec(self.text, arguments),
        }
    }

    /// To git push, `+main` forces and `:main` deletes with no flag, and `--mirror` does both.
    fn by_refspec(&self, flag: &str, arguments: &[Word]) -> Match {
        let mark = match (self.program, flag) {
            ("git push", "-f" | "--force") => '+',
            ("git push", "-d" | "--delete") => ':',
            _ => return Match::No,
        };
        let implies = |word: &Word| match word.text.strip_prefix(mark) {
            Some(rest) if !rest.is_empty() => Match::Yes,
            _ if spells(&word.text, "--mirror") => Match::Yes,
            _ if word.splits || word.text.starts_with(HOLE) => Match::Maybe,
            _ => Match::No,
        };
        arguments.iter().map(implies).max().unwrap_or(Match::No)
    }

    /// Find's flags are whole words, not clusters, and go on after `--`.
    fn among_tests(&self, arguments: &[Word]) -> Match {
        if arguments.iter().any(|word| matches(self.text, &word.text)) {
            return Match::Yes;
        }
        let may_be = |word: &Word| word.may_be(self.text);
        let hidden = arguments.iter().any(may_be)
            && arguments
                .iter()
                .zip(find::data(arguments))
                .any(|(word, is_data)| !is_data && may_be(word));
        if hidden { Match::Maybe } else { Match::No }
    }

    fn spelled(&self, flag: &str, options: &[Word]) -> bool {
        let (name, value) = flag
            .split_once('=')
            .map_or((flag, None), |(name, value)| (name, Some(value)));
        let own = [name];
        let group = SYNONYMS
            .iter()
            .find(|(users, same)| users.contains(&self.program) && same.contains(&name));
        let spellings = group.map_or(&own[..], |(_, same)| same);
        options.iter().enumerate().any(|(at, word)| {
            let (given, attached) = word
                .text
                .split_once('=')
                .map_or((&*word.text, None), |(a, b)| (a, Some(b)));
            let next = options.get(at + 1).map_or("", |next| &next.text);
            spellings
                .iter()
                .filter(|spelling| spells(given, spelling))
                .any(|spelling| {
                    // A short flag's value is the rest of its word, as in `-XPOST`.
                    let rest = word
                        .text
                        .split_once(&spelling[1..])
                        .filter(|_| !spelling.starts_with("--"));
                    let rest = rest.map(|(_, rest)| rest).filter(|rest| !rest.is_empty());
                    let given_value = rest.or(attached).unwrap_or(next);
                    value.is_none_or(|value| {
                        matches(value, given_value) || given_value.contains(HOLE)
                    })
                })
        })
    }
}

/// Whether `given` is the long flag or an abbreviation of it, or a cluster that holds the short one.
fn spells(given: &str, flag: &str) -> bool {
    match (given.starts_with("--"), flag.starts_with("--")) {
        (true, true) => given.len() > 2 && flag.starts_with(given),
        (false, false) => given
            .strip_prefix('-')
            .is_some_and(|cluster| cluster.contains(&flag[1..])),
        _ => false,
    }
}

fn signal(text: &str) -> Option<usize> {
    let name = text.trim().to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    name.parse().ok().or_else(|| {
        SIGNALS
            .iter()
            .position(|known| *known == name)
            .map(|index| index + 1)
    })
}

/// Whether some program could take it for a signal. Errs towards yes.
pub fn may_be_signal(text: &str) -> bool {
    let name = text.to_ascii_uppercase();
    signal(text).is_some()
        || ["SIG", "RT"].iter().any(|prefix| name.starts_with(prefix))
        || ["EXIT", "NULL", "IOT", "CLD", "POLL", "UNUSED"].contains(&&*name)
}

/// Kill's arguments, less those that can only name processes.
fn without_targets(arguments: &[Word]) -> &[Word] {
    // A larger number could be a process group.
    let is_signal = |text: &str| signal(text).is_some_and(|number| number <= SIGNALS.len());
    let chosen = match arguments {
        [flag, name, ..] if matches!(&*flag.text, "-s" | "-n") && is_signal(&name.text) => 2,
        [flag, ..] if flag.text.strip_prefix('-').is_some_and(is_signal) => 1,
        _ => 0,
    };
    match &arguments[chosen..] {
        [first, ..] if first.text == "--" => &arguments[..chosen],
        // If it turned out to be a flag, there would be nothing to kill.
        [only] if only.text.starts_with(HOLE) && !only.splits && !only.many => &arguments[..chosen],
        _ => arguments,
    }
}

/// Matches `-9`, `-KILL`, `-SIGKILL`, `-s KILL`, `-sKILL`, `-n 9` and `--signal=9` alike.
fn sends(number: usize, options: &[Word]) -> Match {
    let (mut found, mut is_value) = (Match::No, false);
    for word in options {
        let text = &*word.text;
        let (flag, attached) = match text.split_once('=') {
            Some(pair) => pair,
            None if text.starts_with("--") => (text, ""),
            None => text.split_at_checked(2).unwrap_or((text, "")),
        };
        let names = matches!(flag, "-s" | "-n") || spells(flag, "--signal");
        let spellings = [
            is_value.then_some(text),
            text.strip_prefix('-'),
            names.then_some(attached),
        ];
        if spellings
            .into_iter()
            .flatten()
            .any(|text| signal(text) == Some(number))
        {
            return Match::Yes;
        }
        if word.may_hide_option() || (is_value && word.known().is_none()) {
            found = Match::Maybe;
        }
        is_value = names && attached.is_empty();
    }
    found
}
