//! Programs that run other programs, and what each would run.

use shutfast_api::Language;

use crate::effect::Effect::{self, Doubt, Runs, RunsInput, Script, Sets, StartsShell, Unknown};
use crate::find::{self, ACTIONS};
use crate::flags::may_be_signal;
use crate::options::Options;
use crate::word::{HOLE, Word, joined};

const HIDDEN: Effect = Unknown("an expansion among the options of a program that runs another");
pub const UNSEEN_INPUT: &str = "a shell that reads a file or its input";
const READS_INPUT: Effect = Unknown(UNSEEN_INPUT);
const LOGS_IN: Effect = Doubt("a login shell's start-up files");

/// Name, short options that take a value, long ones, and how many operands precede the command.
const WRAPPERS: &[(&str, &str, &str, usize)] = &[
    ("builtin", "", "", 0),
    ("busybox", "", "", 0),
    ("chronic", "", "", 0),
    ("chroot", "", "userspec groups", 1),
    (
        "chrt",
        "TPD",
        "sched-runtime sched-period sched-deadline",
        1,
    ),
    ("command", "", "", 0),
    ("doas", "uCa", "", 0),
    ("eatmydata", "", "", 0),
    ("env", "uCSa", "unset chdir split-string argv0", 0),
    ("exec", "a", "", 0),
    ("fakeroot", "lisb", "lib faked fd-base", 0),
    ("faketime", "p", "date-prog", 1),
    ("flock", "wE", "wait timeout conflict-exit-code", 1),
    ("ionice", "cnpPu", "class classdata pid pgid uid", 0),
    ("ltrace", "aAeFlnopsuwx", "output library indent", 0),
    ("nice", "n", "adjustment", 0),
    ("nohup", "", "", 0),
    ("nsenter", "tSGW", "target setuid setgid", 0),
    (
        "numactl",
        "iwpPNcCmSfoLMI",
        "interleave weighted-interleave preferred preferred-many cpunodebind cpubind physcpubind membind shm \
         file offset length shmmode shmid",
        0,
    ),
    ("pkexec", "u", "user", 0),
    ("prlimit", "po", "pid output", 0),
    (
        "setpriv",
        "",
        "reuid regid ruid rgid euid egid groups inh-caps ambient-caps bounding-set pdeathsig",
        0,
    ),
    ("setsid", "", "", 0),
    ("stdbuf", "ioe", "input output error", 0),
    (
        "strace",
        "abeEIoOpPsSuUX",
        "output trace attach env user string-limit",
        0,
    ),
    (
        "sudo",
        "CDghpRrtTuU",
        "close-from chdir group host prompt chroot role type command-timeout user other-user",
        0,
    ),
    ("taskset", "", "", 1),
    ("time", "fo", "format output", 0),
    ("timeout", "ks", "kill-after signal", 1),
    ("toybox", "", "", 0),
    ("unbuffer", "", "", 0),
    (
        "unshare",
        "RwSG",
        "root wd setuid setgid propagation setgroups map-user map-group",
        0,
    ),
    ("valgrind", "", "", 0),
    ("watch", "nq", "interval equexit", 0),
    (
        "xargs",
        "aEILnPsd",
        "arg-file max-args max-procs max-chars delimiter process-slot-var",
        0,
    ),
    (
        "xvfb-run",
        "efnpsw",
        "error-file auth-file server-num xauth-protocol server-args wait",
        0,
    ),
];

const OTHER_SHELLS: &[&str] = &[
    "zsh", "ksh", "ksh93", "mksh", "lksh", "yash", "posh", "hush", "fish", "csh", "tcsh", "pwsh",
];

/// `program` has no folder.
pub fn effects(program: &str, arguments: &[Word]) -> Vec<Effect> {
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
            effects.extend(code.map(|pair| Script(pair[1].text.clone(), Some(Language::Sh))));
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
        _ => match WRAPPERS.iter().find(|(name, ..)| *name == program) {
            Some(&(_, short, long, operands)) => wrapped(
                program,
                Options::read(program, short, long, arguments),
                operands,
            ),
            None => crate::builtins::effects(program, arguments),
        },
    }
}

fn wrapped(program: &str, options: Options, operands: usize) -> Vec<Effect> {
    let mut effects = Vec::new();
    let (skipped, mut rest) = options.rest.split_at(operands.min(options.rest.len()));
    // Were timeout's duration an option, it would refuse the program's name as the next value.
    let anchored = program == "timeout"
        && rest
            .first()
            .and_then(Word::known)
            .is_some_and(is_only_a_program);
    let shifts = |word: &Word| word.splits || word.many || (word.may_hide_option() && !anchored);
    if options.unsure || skipped.iter().any(shifts) {
        effects.push(HIDDEN);
    }
    let has = |names: &[&str]| options.get(names).is_some();
    if program == "env"
        && let Some(text) = options.get(&["-S", "--split-string"])
    {
        if text.contains(['\'', '"', '\\', '$', '#', HOLE]) {
            effects.push(Unknown(
                "quoting or an expansion in a string that env splits",
            ));
        }
        let text = text.replace("\\_", " ").replace(['\'', '"'], "");
        let split = text
            .split([' ', '\t', '\n', '\r', '\x0b', '\x0c'])
            .filter(|part| !part.is_empty());
        effects.push(Runs(
            ["env"]
                .into_iter()
                .chain(split)
                .map(Word::new)
                .chain(rest.to_vec())
                .collect(),
        ));
        return effects;
    }
    while let ("env" | "sudo", [word, after @ ..]) = (program, rest)
        && let Some((name, _)) = word.text.split_once('=')
    {
        effects.push(if word.splits {
            HIDDEN
        } else {
            Sets {
                name: name.into(),
                number: false,
            }
        });
        rest = after;
    }
    let through_shell = match program {
        "command" if has(&["-v", "-V"]) => return effects,
        "sudo" | "doas" => has(&["-s", "-i", "--shell", "--login"]),
        "chroot" | "unshare" | "nsenter" | "fakeroot" | "pkexec" => rest.is_empty(),
        "setarch" => {
            rest.is_empty() && !has(&["--list", "--show", "-h", "--help", "-V", "--version"])
        }
        _ => false,
    };
    if through_shell {
        effects.extend([StartsShell, READS_INPUT]);
    }
    match (program, rest) {
        (_, []) => {}
        ("watch", _) if !has(&["-x", "--exec"]) => {
            effects.extend([StartsShell, Script(joined(rest), Some(Language::Sh))]);
        }
        ("flock", [flag, code]) if matches!(&*flag.text, "-c" | "--command") => {
            effects.extend([StartsShell, Script(code.text.clone(), Some(Language::Sh))]);
        }
        ("xargs", _) => {
            let marker = options
                .get(&["-I", "-i", "--replace"])
                .map(|it| if it.is_empty() { "{}" } else { it });
            let mut words: Vec<Word> = rest.iter().map(|word| filled(word, marker)).collect();
            // A later count cancels replacing, and then the input is appended after all.
            if marker.is_none() || has(&["-L", "-l", "-n", "--max-lines", "--max-args"]) {
                words.push(Word::anything());
            }
            effects.extend(
                marker
                    .filter(|marker| marker.contains(HOLE))
                    .map(|_| HIDDEN),
            );
            effects.push(Runs(words));
        }
        _ => effects.push(Runs(rest.to_vec())),
    }
    effects
}

/// Under its own name, it may take an architecture before its options.
fn setarch(program: &str, arguments: &[Word]) -> Vec<Effect> {
    let named = program == "setarch"
        && arguments
            .first()
            .is_some_and(|word| !word.text.starts_with('-'));
    let (architecture, rest) = arguments.split_at(named.into());
    let mut effects = wrapped("setarch", Options::read(program, "", "", rest), 0);
    effects.extend(
        architecture
            .iter()
            .any(|word| word.splits || word.many)
            .then_some(HIDDEN),
    );
    effects
}

/// Whether it cannot be an option, a duration or a signal.
fn is_only_a_program(text: &str) -> bool {
    let is_float = |name: &&str| {
        text.get(..3)
            .is_some_and(|start| start.eq_ignore_ascii_case(name))
    };
    let is_name =
        text.starts_with(|c: char| c.is_ascii_alphabetic()) && !["inf", "nan"].iter().any(is_float);
    (is_name && !may_be_signal(text)) || text.starts_with('/') || text.starts_with("./")
}

fn filled(word: &Word, marker: Option<&str>) -> Word {
    Word {
        text: marker.map_or(word.text.clone(), |marker| word.text.replace(marker, "\0")),
        ..*word
    }
}

fn find(arguments: &[Word]) -> Vec<Effect> {
    let is_action = |word: &Word| ACTIONS.iter().any(|action| word.may_be(action));
    let mut effects = Vec::new();
    let last_end = arguments
        .iter()
        .rposition(|word| word.may_be(";") || word.may_be("+"))
        .unwrap_or(0);
    let first_action = arguments
        .iter()
        .position(|word| ACTIONS.contains(&&*word.text))
        .unwrap_or(usize::MAX);
    // An expansion could begin an action, or end one early and so uncover the next.
    let hides = |((at, word), is_data): ((usize, &Word), bool)| {
        let room = word.many || at + 1 < last_end;
        let ends = (word.may_be(";") || word.may_be("+")) && at > first_action;
        word.splits || (word.known().is_none() && !is_data && room && (is_action(word) || ends))
    };
    let expands = arguments.iter().any(|word| word.known().is_none());
    if expands
        && arguments
            .iter()
            .enumerate()
            .zip(find::data(arguments))
            .any(hides)
    {
        effects.push(HIDDEN);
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
        let command;
        (command, rest) = rest.split_at((0..rest.len()).find(ends).unwrap_or(rest.len()));
        // What find puts in begins with a starting point, never with a dash.
        let path = |word: &Word| match &*word.text {
            "{}" => Word {
                operand: true,
                many: true,
                ..Word::new(HOLE)
            },
            _ => filled(word, Some("{}")),
        };
        effects.push(Runs(command.iter().map(path).collect()));
    }
    effects
}

fn shell(language: Language, mut rest: &[Word]) -> Vec<Effect> {
    let mut effects = vec![StartsShell];
    let (mut has_code, mut from_input) = (false, false);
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
                effects.extend(cluster.contains('l').then_some(LOGS_IN));
                // These read start-up files, or change how commands are read.
                if cluster.contains(['i', 'k', 'H', HOLE]) {
                    effects.push(READS_INPUT);
                }
                cluster.matches(['o', 'O']).count()
            }
        };
        let (skipped, after) = rest.split_at(values.min(rest.len()));
        effects.extend(
            skipped
                .iter()
                .any(|word| word.known().is_none())
                .then_some(HIDDEN),
        );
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
    effects.extend((has_code && from_input).then_some(READS_INPUT));
    effects
}
