//! Follows one request through scripts and wrappers, and judges each command it meets.

use std::iter::once;

use shutfast_api::Language;
use shutfast_policy::Verdict;

use crate::Decision;
use crate::effect::Effect;
use crate::rulebook::{FORK_BOMB, NO_SHELL, Rulebook};
use crate::shell::{self, Dialect, Input, Item, MAX_DEPTH, Stop};
use crate::variables::{Numbers, hook, plants_command};
use crate::word::{HOLE, Match, Word, base_name};
use crate::wrappers::{self, UNSEEN_INPUT};

const MAX_BYTES: usize = 1 << 20;
/// Nested code is read again at each level, and `sh` code in two dialects.
const MAX_BYTES_READ: usize = 4 * MAX_BYTES;
const MAX_STEPS: usize = 200_000;
/// Roughly in bytes compared. Apart from the steps, so that more rules do not shorten the longest script.
const MAX_MATCHING: usize = 64_000_000;

const TOO_LARGE: &str = "too large to check against the rules: the limit is 1 MiB";
const TOO_LONG: &str = "too much to check against the rules: the limit is 200,000 words and commands, \
                        or 4 MiB with nested code counted at each level";
const TOO_COSTLY: &str =
    "too much to check against this many rules: the limit is 64 million bytes compared";
const TOO_DEEP: &str = "nested too deeply to check against the rules: the limit is 32 levels";

/// These take part of their input, so a shell that shares it would go on from somewhere else.
const NIBBLERS: &[&str] = &["read", "mapfile", "readarray", "head", "dd"];

pub struct Inspection<'a> {
    book: &'a Rulebook,
    decision: Decision,
    numbers: Numbers,
    bytes: usize,
    steps: usize,
    matching: usize,
    /// A limit was passed, so the verdict is settled.
    stopped: bool,
}

/// Where a command was found.
#[derive(Clone, Copy)]
struct Place {
    language: Language,
    depth: usize,
    /// The script is its shell's standard input, which its commands inherit.
    fed: bool,
}

impl<'a> Inspection<'a> {
    pub fn new(book: &'a Rulebook, decision: Decision) -> Self {
        let numbers = Numbers::default();
        Self {
            book,
            decision,
            numbers,
            bytes: MAX_BYTES_READ,
            steps: MAX_STEPS,
            matching: MAX_MATCHING,
            stopped: false,
        }
    }

    pub fn of_script(mut self, language: Language, code: &str) -> Decision {
        if code.len() > MAX_BYTES {
            return Decision::new(Verdict::Deny, TOO_LARGE);
        }
        self.script(
            code,
            Place {
                language,
                depth: 0,
                fed: false,
            },
        );
        self.finish()
    }

    pub fn of_argv(mut self, argv: &[String]) -> Decision {
        if argv.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_BYTES {
            return Decision::new(Verdict::Deny, TOO_LARGE);
        }
        let words: Vec<Word> = argv.iter().map(Word::new).collect();
        self.numbers.planted = argv.iter().any(|word| plants_command(word));
        self.command(
            &words,
            None,
            Place {
                language: Language::Sh,
                depth: 0,
                fed: false,
            },
        );
        self.finish()
    }

    pub fn of_environment(mut self, names: &[&str]) -> Decision {
        names.iter().for_each(|name| self.sets(name, true));
        self.decision
    }

    fn finish(mut self) -> Decision {
        // Most scripts count with text from a command or an argument, so that alone is not enough.
        if (self.strict() || self.numbers.planted) && self.numbers.may_run_code() {
            self.unknown(&[], "arithmetic on text, in which bash would run commands");
        }
        self.decision
    }

    /// Whether only listed commands run unasked. Otherwise any file can be run, and it would be
    /// pointless to ask about everyday constructs that hide no more than that.
    fn strict(&self) -> bool {
        self.book.default != Verdict::Allow
    }

    fn note(&mut self, words: &[Word], verdict: Verdict, reason: &str) {
        self.decision
            .add(words.iter().map(|word| &*word.text), verdict, reason);
    }

    fn unknown(&mut self, words: &[Word], what: &str) {
        let verdict = self.book.default.max(Verdict::Ask);
        self.note(
            words,
            verdict,
            &format!("the rules cannot see through {what}"),
        );
    }

    fn stop(&mut self, reason: &str) {
        if !self.stopped {
            self.note(&[], Verdict::Deny, reason);
        }
        self.stopped = true;
    }

    /// Takes from the budget, and tells whether to go on.
    fn afford(&mut self, bytes: usize, steps: usize, place: Place) -> bool {
        match (self.bytes.checked_sub(bytes), self.steps.checked_sub(steps)) {
            _ if place.depth > MAX_DEPTH => self.stop(TOO_DEEP),
            (Some(bytes), Some(steps)) => (self.bytes, self.steps) = (bytes, steps),
            _ => self.stop(TOO_LONG),
        }
        !self.stopped
    }

    /// Pays for matching before it is done, and tells whether to go on.
    fn afford_matching(&mut self, cost: usize) -> bool {
        match self.matching.checked_sub(cost) {
            Some(left) => self.matching = left,
            None => self.stop(TOO_COSTLY),
        }
        !self.stopped
    }

    fn script(&mut self, code: &str, place: Place) {
        let (mut items, mut reported) = (Vec::new(), false);
        // `sh` is dash on some systems and bash on others, so both readings count.
        for dialect in [Dialect::Bash, Dialect::Posix] {
            if !self.afford(code.len(), 1, place) {
                return;
            }
            let script = shell::parse(code, dialect, place.depth, &mut self.steps);
            match script.stop {
                Some(Stop::TooDeep) => return self.stop(TOO_DEEP),
                Some(Stop::TooLong) => return self.stop(TOO_LONG),
                Some(Stop::Syntax) | None => {}
            }
            if !reported && let Some(at) = script.fault.or(script.stop.map(|_| code.len())) {
                self.does_not_parse(code, at, place);
                reported = true;
            }
            // What both readings share is judged once. Losing step only costs time.
            let mut judged = &items[..];
            for item in &script.items {
                match judged.iter().take(8).position(|old| old == item) {
                    Some(at) => judged = &judged[at + 1..],
                    None => self.item(item, place),
                }
            }
            if place.language == Language::Bash || !script.bash_only {
                return;
            }
            items = script.items;
        }
    }

    fn does_not_parse(&mut self, code: &str, at: usize, place: Place) {
        let before = code.bytes().take(at).filter(|b| *b == b'\n').count();
        let line = code.lines().nth(before).unwrap_or_default().trim();
        let within = if place.depth > 0 {
            " of the nested code"
        } else {
            ""
        };
        let what = format!(
            "shell code that does not parse, at line {}{within}",
            before + 1
        );
        self.unknown(&[Word::new(line)], &what);
    }

    fn item(&mut self, item: &Item, place: Place) {
        match item {
            Item::Command { words, input, .. } => self.command(words, input.as_ref(), place),
            Item::Planted => self.numbers.planted = true,
            Item::Assignment { name, number } => self.sets(name, *number),
            Item::Arithmetic(expression) => self.evaluates(expression, place),
            Item::ForkBomb(name) if self.book.destructive => {
                self.decision.add(once(&**name), Verdict::Deny, FORK_BOMB);
            }
            Item::ForkBomb(_) => {}
            Item::Unknown(what) => self.unknown(&[], what),
        }
    }

    fn evaluates(&mut self, expression: &str, place: Place) {
        if self.afford(expression.len(), 0, place) {
            self.numbers.evaluates(expression);
        }
    }

    fn sets(&mut self, name: &str, number: bool) {
        if !number {
            self.numbers.holds_text(name);
        }
        if !self.book.has_rules() {
            return;
        }
        if let Some(hook) = hook(name, self.strict()) {
            self.unknown(
                &[Word::new(name)],
                &format!("{hook}, a variable that makes other code run"),
            );
        } else if name.contains(HOLE) {
            self.unknown(&[Word::new(name)], "a variable whose name is computed");
        }
    }

    fn command(&mut self, words: &[Word], input: Option<&Input>, place: Place) {
        let [first, arguments @ ..] = words else {
            return;
        };
        // The parser has paid for a script's own words; a wrapper's are copies.
        let (bytes, steps) = match place.depth {
            0 => (0, 0),
            _ => (words.iter().map(|word| word.text.len()).sum(), words.len()),
        };
        if !self.afford(bytes, steps, place) {
            return;
        }
        let program = base_name(&first.text);
        // Rules that object go by the name alone, so an unknown folder hides nothing from them.
        if first.splits || first.many || program.contains(HOLE) {
            self.unknown(words, "a program whose name comes from an expansion");
        }
        if place.fed && NIBBLERS.contains(&program) {
            self.unknown(
                words,
                "a command that could consume part of the script it is in",
            );
        }
        if place.fed && program == "exec" && input.is_some() {
            self.unknown(
                words,
                "a redirection that changes where the shell reads its script",
            );
        }
        self.judge(program, words);
        let inside = Place {
            depth: place.depth + 1,
            ..place
        };
        for effect in wrappers::effects(program, arguments) {
            match effect {
                Effect::Runs(inner) => self.command(&inner, input, inside),
                Effect::StartsShell if !self.book.shell => {
                    return self.note(words, Verdict::Deny, NO_SHELL);
                }
                Effect::StartsShell => {}
                Effect::Script(code, language) => {
                    let language = language.unwrap_or(place.language);
                    self.nested(words, &code, Place { language, ..inside });
                }
                Effect::RunsInput(language) => {
                    let code = input.and_then(Input::text);
                    if code.is_none() || input.is_some_and(|input| input.guessed) || self.strict() {
                        self.unknown(words, UNSEEN_INPUT);
                    }
                    self.nested(
                        words,
                        code.unwrap_or_default(),
                        Place {
                            language,
                            fed: true,
                            ..inside
                        },
                    );
                }
                Effect::Sets { name, number } => self.sets(&name, number),
                Effect::Arithmetic(expression) => self.evaluates(&expression, place),
                Effect::Doubt(_) if !self.strict() => {}
                Effect::Unknown(what) | Effect::Doubt(what) => self.unknown(words, what),
            }
        }
    }

    /// Code that the command `words` hands to a shell.
    fn nested(&mut self, words: &[Word], code: &str, place: Place) {
        if self.stopped {
            return;
        }
        if code.contains(HOLE) {
            self.unknown(words, "shell code that comes from an expansion");
        }
        // The known part may be enough to deny it.
        self.script(&code.replace(HOLE, "${_}"), place);
    }

    fn judge(&mut self, program: &str, words: &[Word]) {
        let book = self.book;
        let mut doubted = None;
        let bytes = words.iter().map(|word| word.text.len()).sum();
        if !self.afford_matching(book.deny.len() + book.ask.len() + book.allow.len()) {
            return;
        }
        for (rules, verdict) in [(&book.deny, Verdict::Deny), (&book.ask, Verdict::Ask)] {
            for rule in rules.iter().filter(|rule| rule.may_name(program)) {
                if !self.afford_matching(rule.name_cost(program)) {
                    return;
                }
                if !rule.names(program) {
                    continue;
                }
                if !self.afford_matching(rule.cost(words.len(), bytes)) {
                    return;
                }
                match rule.covers(program, &words[1..]) {
                    Match::Yes if doubted.is_none() => {
                        return self.note(words, verdict, &rule.reason);
                    }
                    Match::Yes if verdict == Verdict::Deny => {
                        return self.note(words, verdict, &rule.reason);
                    }
                    Match::Maybe => doubted = doubted.or(Some(rule)),
                    Match::Yes | Match::No => {}
                }
            }
        }
        if let Some(rule) = doubted {
            return self.unknown(
                words,
                &format!(
                    "an expansion that could make a command that {}",
                    rule.reason
                ),
            );
        }
        for rule in book.allow.iter().filter(|rule| rule.may_begin(words)) {
            if !self.afford_matching(rule.begin_cost(words)) {
                return;
            }
            if rule.begins(words) {
                return self.note(words, Verdict::Allow, &rule.reason);
            }
        }
        self.note(words, book.default, book.default_reason());
    }
}
