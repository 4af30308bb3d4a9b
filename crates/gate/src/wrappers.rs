//! Programs that run other programs, and what each would run.

use shutfast_api::Language;

use crate::effect::CommandEffect::{
    self, Runs, RunsInput, Script, Sets, StartsShell, Unknown, UnknownIfStrict,
};
use crate::find::{self, ACTIONS};
use crate::flags::may_be_signal;
use crate::options::ParsedOptions;
use crate::word::{EXPANSION_MARK, Word, joined};
use crate::wrapper_table::Wrapper;

const HIDDEN_BY_EXPANSION: CommandEffect =
    Unknown("an expansion among the options of a program that runs another");
pub const UNSEEN_INPUT: &str = "a shell that reads a file or its input";
const READS_INPUT: CommandEffect = Unknown(UNSEEN_INPUT);
const LOGS_IN: CommandEffect = UnknownIfStrict("a login shell's start-up files");

const OTHER_SHELLS: &[&str] = &[
    "zsh", "ksh", "ksh93", "mksh", "lksh", "yash", "posh", "hush", "fish", "csh", "tcsh", "pwsh",
];

/// What a program does besides being itself. `program` has no folder.
pub fn effects(program: &str, arguments: &[Word]) -> Vec<CommandEffect> {
    match program {
        "bash" | "rbash" => shell(Language::Bash, arguments),
        "sh" | "dash" | "ash" => shell(Language::Sh, arguments),
        _ if OTHER_SHELLS.contains(&program) => {
            let mut effects = shell(Language::Bash, arguments);
            effects.push(Unknown("a shell whose language the gate does not read"));
            effects
        }
        "su" | "runuser" | "script" | "sg" | "newgrp" | "parallel" => {
            let mut effects = vec![
                StartsShell,
                Unknown("a program that starts a shell of its own choosing"),
            ];
            let code = arguments
                .windows(2)
                .find(|pair| matches!(&*pair[0].text, "-c" | "--command"));
            if let Some(pair) = code {
                effects.push(Script(pair[1].text.clone(), Some(Language::Sh)));
            }
            effects
        }
        "find" => find(arguments),
        _ if program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python" => {
            match arguments {
                [flag, module, ..] if flag.text == "-m" && module.text == "pip" => {
                    vec![Runs(arguments[1..].to_vec())]
                }
                _ => Vec::new(),
            }
        }
        "setarch" | "linux32" | "linux64" | "i386" | "x86_64" | "uname26" => {
            setarch(program, arguments)
        }
        _ => match Wrapper::named(program) {
            Some(wrapper) => {
                let options = ParsedOptions::read(program, wrapper.short, wrapper.long, arguments);
                wrapped(program, &options, wrapper.operands)
            }
            None => crate::builtins::effects(program, arguments),
        },
    }
}

/// What a wrapper runs. `operands` is how many words come between its options and the command.
fn wrapped(program: &str, options: &ParsedOptions, operands: usize) -> Vec<CommandEffect> {
    let mut effects = Vec::new();
    let (skipped, mut rest) = options.rest.split_at(operands.min(options.rest.len()));
    // Were timeout's duration an option, it would refuse the program's name as the next value.
    let first_word = rest.first().and_then(Word::known);
    let is_anchored = program == "timeout" && first_word.is_some_and(is_only_a_program);
    let may_move_command =
        |word: &Word| word.may_be_several_words() || (word.may_hide_option() && !is_anchored);
    if options.is_uncertain || skipped.iter().any(may_move_command) {
        effects.push(HIDDEN_BY_EXPANSION);
    }
    if program == "env"
        && let Some(text) = options.get(&["-S", "--split-string"])
    {
        effects.extend(env_split_string(text, rest));
        return effects;
    }
    while matches!(program, "env" | "sudo")
        && let [word, after @ ..] = rest
        && let Some((name, _)) = word.text.split_once('=')
    {
        if word.may_split {
            effects.push(HIDDEN_BY_EXPANSION);
        } else {
            effects.push(Sets {
                name: name.into(),
                is_number: false,
            });
        }
        rest = after;
    }
    let starts_shell = match program {
        "command" if options.has(&["-v", "-V"]) => return effects,
        "sudo" | "doas" => options.has(&["-s", "-i", "--shell", "--login"]),
        "chroot" | "unshare" | "nsenter" | "fakeroot" | "pkexec" => rest.is_empty(),
        "setarch" => {
            rest.is_empty()
                && !options.has(&["--list", "--show", "-h", "--help", "-V", "--version"])
        }
        _ => false,
    };
    if starts_shell {
        effects.extend([StartsShell, READS_INPUT]);
    }
    match (program, rest) {
        (_, []) => {}
        ("watch", _) if !options.has(&["-x", "--exec"]) => {
            effects.extend([StartsShell, Script(joined(rest), Some(Language::Sh))]);
        }
        ("flock", [flag, code]) if matches!(&*flag.text, "-c" | "--command") => {
            effects.extend([StartsShell, Script(code.text.clone(), Some(Language::Sh))]);
        }
        ("xargs", _) => effects.extend(xargs(options, rest)),
        _ => effects.push(Runs(rest.to_vec())),
    }
    effects
}

/// `env -S TEXT` splits the text into words, and reads those as its own arguments.
fn env_split_string(text: &str, rest: &[Word]) -> Vec<CommandEffect> {
    let mut effects = Vec::new();
    if text.contains(['\'', '"', '\\', '$', '#', EXPANSION_MARK]) {
        effects.push(Unknown(
            "quoting or an expansion in a string that env splits",
        ));
    }
    let text = text.replace("\\_", " ").replace(['\'', '"'], "");
    let parts = text.split([' ', '\t', '\n', '\r', '\x0b', '\x0c']);
    let mut words = vec![Word::new("env")];
    words.extend(parts.filter(|part| !part.is_empty()).map(Word::new));
    words.extend_from_slice(rest);
    effects.push(Runs(words));
    effects
}

/// `xargs` puts its input in place of a marker, or else after the command.
fn xargs(options: &ParsedOptions, command: &[Word]) -> Vec<CommandEffect> {
    let Some(marker) = options.get(&["-I", "-i", "--replace"]) else {
        return vec![Runs([command, &[Word::anything()]].concat())];
    };
    let marker = if marker.is_empty() { "{}" } else { marker };
    let mut words: Vec<Word> = command
        .iter()
        .map(|word| with_marker_replaced(word, marker))
        .collect();
    // A later count cancels replacing, and then the input is appended after all.
    if options.has(&["-L", "-l", "-n", "--max-lines", "--max-args"]) {
        words.push(Word::anything());
    }
    if marker.contains(EXPANSION_MARK) {
        vec![HIDDEN_BY_EXPANSION, Runs(words)]
    } else {
        vec![Runs(words)]
    }
}

/// What `setarch` runs. Under its own name, it may take an architecture before its options.
fn setarch(program: &str, arguments: &[Word]) -> Vec<CommandEffect> {
    let has_architecture = program == "setarch"
        && arguments
            .first()
            .is_some_and(|word| !word.text.starts_with('-'));
    let (architecture, rest) = arguments.split_at(has_architecture.into());
    let mut effects = wrapped("setarch", &ParsedOptions::read(program, "", "", rest), 0);
    if architecture.iter().any(Word::may_be_several_words) {
        effects.push(HIDDEN_BY_EXPANSION);
    }
    effects
}

/// Whether a word cannot be an option, a duration or a signal.
fn is_only_a_program(text: &str) -> bool {
    let is_float = |name: &&str| {
        text.get(..3)
            .is_some_and(|start| start.eq_ignore_ascii_case(name))
    };
    let is_name =
        text.starts_with(|c: char| c.is_ascii_alphabetic()) && !["inf", "nan"].iter().any(is_float);
    (is_name && !may_be_signal(text)) || text.starts_with('/') || text.starts_with("./")
}

fn with_marker_replaced(word: &Word, marker: &str) -> Word {
    Word {
        text: word.text.replace(marker, "\0"),
        ..*word
    }
}

/// The commands of find's actions.
fn find(arguments: &[Word]) -> Vec<CommandEffect> {
    let mut effects = Vec::new();
    if find::may_hide_action(arguments) {
        effects.push(HIDDEN_BY_EXPANSION);
    }
    let mut rest = arguments;
    while let Some(at) = rest.iter().position(|word| ACTIONS.contains(&&*word.text)) {
        // As the value of a test such as `-name`, the word is no action, and the next may be one.
        rest = &rest[at + 1..];
        if rest
            .first()
            .is_some_and(|word| word.text.starts_with(['-', '(', ')', '!', ',']))
        {
            continue;
        }
        let ends = |at: &usize| {
            rest[*at].text == ";" || (rest[*at].text == "+" && *at > 0 && rest[at - 1].text == "{}")
        };
        let end = (0..rest.len()).find(ends).unwrap_or(rest.len());
        let command = &rest[..end];
        rest = &rest[end..];
        // What find puts in begins with a starting point, never with a dash.
        let path = |word: &Word| match &*word.text {
            "{}" => Word {
                is_operand: true,
                may_repeat: true,
                ..Word::new(EXPANSION_MARK)
            },
            _ => with_marker_replaced(word, "{}"),
        };
        effects.push(Runs(command.iter().map(path).collect()));
    }
    effects
}

/// What a shell runs, given these arguments.
fn shell(language: Language, mut rest: &[Word]) -> Vec<CommandEffect> {
    let mut effects = vec![StartsShell];
    let mut has_code = false;
    let mut from_input = false;
    while let [word, after @ ..] = rest
        && word.text.starts_with(['-', '+'])
    {
        rest = after;
        let values = match &*word.text {
            "-" | "--" => break,
            "--version" | "--help" => return effects,
            "--login" => {
                effects.push(LOGS_IN);
                0
            }
            "--norc" | "--noprofile" | "--posix" => 0,
            long if long.starts_with("--") => {
                effects.push(READS_INPUT);
                usize::from(matches!(long, "--rcfile" | "--init-file"))
            }
            cluster => {
                has_code |= cluster.contains('c');
                from_input |= cluster.contains('s');
                if cluster.contains('l') {
                    effects.push(LOGS_IN);
                }
                // These read start-up files, or change how commands are read.
                if cluster.contains(['i', 'k', 'H', EXPANSION_MARK]) {
                    effects.push(READS_INPUT);
                }
                cluster.matches(['o', 'O']).count()
            }
        };
        let (skipped, after) = rest.split_at(values.min(rest.len()));
        if skipped.iter().any(|word| word.known().is_none()) {
            effects.push(HIDDEN_BY_EXPANSION);
        }
        rest = after;
    }
    effects.push(match rest.first() {
        Some(code) if has_code => Script(code.text.clone(), Some(language)),
        Some(file) if !from_input && file.text != "/dev/stdin" => READS_INPUT,
        // After `-s`, an expansion could still be `-c`.
        Some(word) if word.may_hide_option() => READS_INPUT,
        _ => RunsInput(language),
    });
    // Given both, dash runs its input after the string.
    if has_code && from_input {
        effects.push(READS_INPUT);
    }
    effects
}
