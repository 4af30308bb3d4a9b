//! Whether a rule's flag is among a command's arguments, in any usual spelling.

use crate::find;
use crate::word::{EXPANSION_MARK, Match, Word, matches};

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

/// The signals, in the order of their numbers, from 1.
const SIGNALS: &[&str] = &[
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// A flag in a rule.
pub struct Flag<'a> {
    program: &'a str,
    text: &'a str,
}

impl<'a> Flag<'a> {
    pub fn new(program: &'a str, text: &'a str) -> Self {
        Self { program, text }
    }

    /// Whether the flag is among a command's arguments.
    pub fn among(&self, arguments: &[Word]) -> Match {
        if self.program == "find" {
            return self.among_tests(arguments);
        }
        let is_valueless = VALUELESS.contains(&self.program);
        let options = before_double_dash(arguments, is_valueless);
        if matches!(self.program, "kill" | "pkill" | "killall")
            && let Some(number) = signal(&self.text[1..])
        {
            let options = if self.program == "kill" {
                without_targets(options)
            } else {
                options
            };
            return sends(number, options);
        }
        if self.is_present(options, arguments) {
            return Match::Yes;
        }
        // A lone operand that turned out to be a flag would leave nothing to act on.
        let has_lone_operand =
            is_valueless && options.len() == arguments.len() && has_one_unknown_operand(arguments);
        let may_hide_flag = |word: &Word| {
            let is_path = is_valueless && word.text.contains(['/', '.']);
            word.may_split || (word.may_hide_option() && !is_path)
        };
        if !has_lone_operand && options.iter().any(may_hide_flag) {
            return Match::Maybe;
        }
        self.by_refspec(self.text, arguments)
    }

    /// Whether the flag is given for certain. Each letter of a cluster such as `-rf` may be given apart.
    fn is_present(&self, options: &[Word], arguments: &[Word]) -> bool {
        let is_given = |flag: &str| {
            self.is_spelled(flag, options) || self.by_refspec(flag, arguments) == Match::Yes
        };
        if options.iter().any(|word| matches(self.text, &word.text)) {
            true
        } else if self.text.starts_with("--") {
            is_given(self.text)
        } else if self.text.contains('=') {
            self.is_spelled(self.text, options)
        } else {
            self.text[1..]
                .chars()
                .all(|letter| is_given(&format!("-{letter}")))
        }
    }

    /// Whether a refspec implies the flag. To git push, `+main` forces, `:main` deletes, and `--mirror` does both.
    fn by_refspec(&self, flag: &str, arguments: &[Word]) -> Match {
        let mark = match (self.program, flag) {
            ("git push", "-f" | "--force") => '+',
            ("git push", "-d" | "--delete") => ':',
            _ => return Match::No,
        };
        let implies = |word: &Word| match word.text.strip_prefix(mark) {
            Some(rest) if !rest.is_empty() => Match::Yes,
            _ if spells(&word.text, "--mirror") => Match::Yes,
            _ if word.may_split || word.text.starts_with(EXPANSION_MARK) => Match::Maybe,
            _ => Match::No,
        };
        arguments.iter().map(implies).max().unwrap_or(Match::No)
    }

    /// Looks among find's arguments, whose flags are whole words, not clusters, and go on after `--`.
    fn among_tests(&self, arguments: &[Word]) -> Match {
        if arguments.iter().any(|word| matches(self.text, &word.text)) {
            return Match::Yes;
        }
        let may_be = |word: &Word| word.may_be(self.text);
        let hidden = arguments.iter().any(may_be)
            && arguments
                .iter()
                .zip(find::data_arguments(arguments))
                .any(|(word, is_data)| !is_data && may_be(word));
        if hidden { Match::Maybe } else { Match::No }
    }

    /// Whether one flag, or a synonym, is among the options. A flag such as `-X=POST` needs that value too.
    fn is_spelled(&self, flag: &str, options: &[Word]) -> bool {
        let (name, wanted_value) = split_value(flag);
        let own = [name];
        let group = SYNONYMS
            .iter()
            .find(|(programs, flags)| programs.contains(&self.program) && flags.contains(&name));
        let spellings = group.map_or(&own[..], |(_, flags)| flags);
        for (at, word) in options.iter().enumerate() {
            let (given, after_equals) = split_value(&word.text);
            for spelling in spellings.iter().filter(|spelling| spells(given, spelling)) {
                let Some(wanted_value) = wanted_value else {
                    return true;
                };
                let next_word = options.get(at + 1).map_or("", |next| &next.text);
                let value = short_flag_value(&word.text, spelling)
                    .or(after_equals)
                    .unwrap_or(next_word);
                if matches(wanted_value, value) || value.contains(EXPANSION_MARK) {
                    return true;
                }
            }
        }
        false
    }
}

/// The arguments before the `--` that ends the options.
fn before_double_dash(arguments: &[Word], is_valueless: bool) -> &[Word] {
    let may_be_flag = |word: &Word| word.text.starts_with('-') || word.may_hide_option();
    for (at, word) in arguments.iter().enumerate() {
        // After another flag, `--` may be that flag's value.
        if word.text == "--" && (is_valueless || at == 0 || !may_be_flag(&arguments[at - 1])) {
            return &arguments[..at];
        }
    }
    arguments
}

/// Whether there is just one operand, and it is a single word that begins with an expansion.
fn has_one_unknown_operand(arguments: &[Word]) -> bool {
    let mut operands = arguments
        .iter()
        .filter(|word| word.known().is_none_or(|text| !text.starts_with('-')));
    let Some(first) = operands.next() else {
        return false;
    };
    !first.may_be_several_words()
        && first.text.starts_with(EXPANSION_MARK)
        && operands.next().is_none()
}

/// Splits `--name=value` at its `=`, if it has one.
fn split_value(flag: &str) -> (&str, Option<&str>) {
    match flag.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (flag, None),
    }
}

/// The rest of a word after a short flag's letter, as `POST` in `-XPOST`.
fn short_flag_value<'a>(word: &'a str, flag: &str) -> Option<&'a str> {
    if flag.starts_with("--") {
        return None;
    }
    let (_, value) = word.split_once(&flag[1..])?;
    (!value.is_empty()).then_some(value)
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

/// The number of a signal that is given by name or number.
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
        [only] if only.text.starts_with(EXPANSION_MARK) && !only.may_be_several_words() => {
            &arguments[..chosen]
        }
        _ => arguments,
    }
}

/// Matches `-9`, `-KILL`, `-SIGKILL`, `-s KILL`, `-sKILL`, `-n 9` and `--signal=9` alike.
fn sends(number: usize, options: &[Word]) -> Match {
    let mut found = Match::No;
    let mut is_value = false;
    for word in options {
        let text = &*word.text;
        let (flag, attached) = match text.split_once('=') {
            Some(pair) => pair,
            None if text.starts_with("--") => (text, ""),
            None => text.split_at_checked(2).unwrap_or((text, "")),
        };
        let takes_signal = matches!(flag, "-s" | "-n") || spells(flag, "--signal");
        let is_it = |text: &str| signal(text) == Some(number);
        if (is_value && is_it(text))
            || text.strip_prefix('-').is_some_and(is_it)
            || (takes_signal && is_it(attached))
        {
            return Match::Yes;
        }
        if word.may_hide_option() || (is_value && word.known().is_none()) {
            found = Match::Maybe;
        }
        is_value = takes_signal && attached.is_empty();
    }
    found
}
