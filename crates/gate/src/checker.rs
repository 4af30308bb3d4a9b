//! Follows one request through scripts and wrappers, and judges each command it meets.

use std::iter::once;

use shutfast_api::Language;
use shutfast_policy::Verdict;

use crate::decision::Decision;
use crate::effect::CommandEffect;
use crate::rule_set::{FORK_BOMB, NO_SHELL, RuleSet};
use crate::shell::{self, Dialect, MAX_DEPTH, ParseError, ScriptItem, StdinText};
use crate::variables::{ArithmeticTracker, has_command_in_subscript, hook};
use crate::word::{EXPANSION_MARK, Match, Word, base_name};
use crate::wrappers::{self, UNSEEN_INPUT};

const MAX_BYTES: usize = 1 << 20;
/// Nested code is read again at each level, and `sh` code in two dialects.
const MAX_BYTES_READ: usize = 4 * MAX_BYTES;
const MAX_STEPS: usize = 200_000;
/// The cost is roughly the bytes compared. It is apart from the steps, so that more rules do not shorten the
/// longest script.
const MAX_MATCHING_COST: usize = 64_000_000;

/// How far ahead among the first dialect's items an item of the second is looked for.
const MAX_LOOKAHEAD: usize = 8;

const TOO_LARGE: &str = "too large to check against the rules: the limit is 1 MiB";
const TOO_LONG: &str = "too much to check against the rules: the limit is 200,000 words and commands, \
                        or 4 MiB with nested code counted at each level";
const TOO_COSTLY: &str =
    "too much to check against this many rules: the limit is 64 million bytes compared";
const TOO_DEEP: &str = "nested too deeply to check against the rules: the limit is 32 levels";

/// These programs read part of their input, so a shell that shares it would go on from somewhere else.
const PARTIAL_READERS: &[&str] = &["read", "mapfile", "readarray", "head", "dd"];

/// Checks one request against the rules.
pub struct RuleChecker<'a> {
    rules: &'a RuleSet,
    decision: Decision,
    arithmetic: ArithmeticTracker,
    bytes_left: usize,
    steps_left: usize,
    matching_left: usize,
    /// A limit was passed, so the verdict is settled.
    is_stopped: bool,
}

/// Where a command was found.
#[derive(Clone, Copy)]
struct CommandContext {
    language: Language,
    depth: usize,
    /// The script is its shell's standard input, which its commands inherit.
    is_from_stdin: bool,
}

impl CommandContext {
    fn top_level(language: Language) -> Self {
        Self {
            language,
            depth: 0,
            is_from_stdin: false,
        }
    }
}

impl<'a> RuleChecker<'a> {
    pub fn new(rules: &'a RuleSet, decision: Decision) -> Self {
        let arithmetic = ArithmeticTracker::default();
        Self {
            rules,
            decision,
            arithmetic,
            bytes_left: MAX_BYTES_READ,
            steps_left: MAX_STEPS,
            matching_left: MAX_MATCHING_COST,
            is_stopped: false,
        }
    }

    /// The scripts share the limits.
    pub fn of_scripts(self, scripts: &[(Language, &str)]) -> Decision {
        self.of_scripts_with_arithmetic(scripts).0
    }

    /// Also returns what the scripts evaluate and assign, for a shell that has other code too.
    pub fn of_scripts_with_arithmetic(
        mut self,
        scripts: &[(Language, &str)],
    ) -> (Decision, ArithmeticTracker) {
        if scripts.iter().map(|(_, code)| code.len()).sum::<usize>() > MAX_BYTES {
            return (Decision::new(Verdict::Deny, TOO_LARGE), self.arithmetic);
        }
        for (language, code) in scripts {
            self.check_script(code, CommandContext::top_level(*language));
        }
        self.check_arithmetic_on_text();
        (self.decision, self.arithmetic)
    }

    pub fn of_argv(mut self, argv: &[String]) -> Decision {
        if argv.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_BYTES {
            return Decision::new(Verdict::Deny, TOO_LARGE);
        }
        let words: Vec<Word> = argv.iter().map(Word::new).collect();
        self.arithmetic.has_command_in_subscript =
            argv.iter().any(|word| has_command_in_subscript(word));
        self.check_command(&words, None, CommandContext::top_level(Language::Sh));
        self.check_arithmetic_on_text();
        self.decision
    }

    pub fn of_environment(mut self, names: &[&str]) -> Decision {
        for name in names {
            self.check_assignment(name, true);
        }
        self.decision
    }

    fn check_arithmetic_on_text(&mut self) {
        // Most scripts count with text from a command or an argument, so that alone is not enough.
        if (self.is_strict() || self.arithmetic.has_command_in_subscript)
            && self.arithmetic.may_run_code()
        {
            self.add_unknown(&[], "arithmetic on text, in which bash would run commands");
        }
    }

    /// Whether only listed commands run unasked. Otherwise any file can be run, and it would be
    /// pointless to ask about everyday constructs that hide no more than that.
    fn is_strict(&self) -> bool {
        self.rules.default != Verdict::Allow
    }

    fn add_finding(&mut self, words: &[Word], verdict: Verdict, reason: &str) {
        self.decision
            .add(words.iter().map(|word| &*word.text), verdict, reason);
    }

    /// Records something whose effect the rules cannot know, which at least needs approval.
    fn add_unknown(&mut self, words: &[Word], what: &str) {
        let verdict = self.rules.default.max(Verdict::Ask);
        self.add_finding(
            words,
            verdict,
            &format!("the rules cannot see through {what}"),
        );
    }

    /// Denies the request because it passed a limit.
    fn stop(&mut self, reason: &str) {
        if !self.is_stopped {
            self.add_finding(&[], Verdict::Deny, reason);
        }
        self.is_stopped = true;
    }

    /// Takes from the limits on bytes and steps, and returns whether to go on.
    fn charge(&mut self, bytes: usize, steps: usize, context: CommandContext) -> bool {
        if context.depth > MAX_DEPTH {
            self.stop(TOO_DEEP);
        } else if bytes > self.bytes_left || steps > self.steps_left {
            self.stop(TOO_LONG);
        } else {
            self.bytes_left -= bytes;
            self.steps_left -= steps;
        }
        !self.is_stopped
    }

    /// Pays for matching before it is done, and tells whether to go on.
    fn charge_matching(&mut self, cost: usize) -> bool {
        match self.matching_left.checked_sub(cost) {
            Some(left) => self.matching_left = left,
            None => self.stop(TOO_COSTLY),
        }
        !self.is_stopped
    }

    fn check_script(&mut self, code: &str, context: CommandContext) {
        let mut items = Vec::new();
        let mut has_reported_error = false;
        // `sh` is dash on some systems and bash on others, so both readings count.
        for dialect in [Dialect::Bash, Dialect::Posix] {
            if !self.charge(code.len(), 1, context) {
                return;
            }
            let script = shell::parse(code, dialect, context.depth, &mut self.steps_left);
            match script.stop {
                Some(ParseError::TooDeep) => return self.stop(TOO_DEEP),
                Some(ParseError::TooLong) => return self.stop(TOO_LONG),
                Some(ParseError::Syntax) | None => {}
            }
            if !has_reported_error
                && let Some(at) = script.syntax_error_at.or(script.stop.map(|_| code.len()))
            {
                self.add_syntax_error(code, at, context);
                has_reported_error = true;
            }
            // An item that both dialects give is checked once. Checking one twice would only cost time.
            let mut judged = &items[..];
            for item in &script.items {
                match judged
                    .iter()
                    .take(MAX_LOOKAHEAD)
                    .position(|old| old == item)
                {
                    Some(at) => judged = &judged[at + 1..],
                    None => self.check_item(item, context),
                }
            }
            if context.language == Language::Bash || !script.has_bash_syntax {
                return;
            }
            items = script.items;
        }
    }

    fn add_syntax_error(&mut self, code: &str, at: usize, context: CommandContext) {
        let before = code.bytes().take(at).filter(|b| *b == b'\n').count();
        let line = code.lines().nth(before).unwrap_or_default().trim();
        let within = if context.depth > 0 {
            " of the nested code"
        } else {
            ""
        };
        let what = format!(
            "shell code that does not parse, at line {}{within}",
            before + 1
        );
        self.add_unknown(&[Word::new(line)], &what);
    }

    fn check_item(&mut self, item: &ScriptItem, context: CommandContext) {
        match item {
            ScriptItem::Command { words, input, .. } => {
                self.check_command(words, input.as_ref(), context)
            }
            ScriptItem::CommandInSubscript => self.arithmetic.has_command_in_subscript = true,
            ScriptItem::Assignment { name, is_number } => self.check_assignment(name, *is_number),
            ScriptItem::Arithmetic(expression) => self.check_arithmetic(expression, context),
            ScriptItem::ForkBomb(name) if self.rules.destructive => {
                self.decision.add(once(&**name), Verdict::Deny, FORK_BOMB);
            }
            ScriptItem::ForkBomb(_) => {}
            ScriptItem::Unknown(what) => self.add_unknown(&[], what),
        }
    }

    fn check_arithmetic(&mut self, expression: &str, context: CommandContext) {
        if self.charge(expression.len(), 0, context) {
            self.arithmetic.evaluates(expression);
        }
    }

    fn check_assignment(&mut self, name: &str, is_number: bool) {
        if !is_number {
            self.arithmetic.holds_text(name);
        }
        if !self.rules.has_rules() {
            return;
        }
        if let Some(hook) = hook(name, self.is_strict()) {
            self.add_unknown(
                &[Word::new(name)],
                &format!("{hook}, a variable that makes other code run"),
            );
        } else if name.contains(EXPANSION_MARK) {
            self.add_unknown(&[Word::new(name)], "a variable whose name is computed");
        }
    }

    fn check_command(
        &mut self,
        words: &[Word],
        input: Option<&StdinText>,
        context: CommandContext,
    ) {
        let [first, arguments @ ..] = words else {
            return;
        };
        // The parser has paid for a script's own words; a wrapper's are copies.
        if context.depth > 0 {
            let bytes = words.iter().map(|word| word.text.len()).sum();
            self.charge(bytes, words.len(), context);
        }
        if self.is_stopped {
            return;
        }
        let program = base_name(&first.text);
        // Rules that object go by the name alone, so an unknown folder hides nothing from them.
        if first.may_be_several_words() || program.contains(EXPANSION_MARK) {
            self.add_unknown(words, "a program whose name comes from an expansion");
        }
        if context.is_from_stdin && PARTIAL_READERS.contains(&program) {
            self.add_unknown(
                words,
                "a command that could consume part of the script it is in",
            );
        }
        if context.is_from_stdin && program == "exec" && input.is_some() {
            self.add_unknown(
                words,
                "a redirection that changes where the shell reads its script",
            );
        }
        self.apply_rules(program, words);
        let inside = CommandContext {
            depth: context.depth + 1,
            ..context
        };
        for effect in wrappers::effects(program, arguments) {
            match effect {
                CommandEffect::Runs(inner) => self.check_command(&inner, input, inside),
                CommandEffect::StartsShell if !self.rules.shell => {
                    return self.add_finding(words, Verdict::Deny, NO_SHELL);
                }
                CommandEffect::StartsShell => {}
                CommandEffect::Script(code, language) => {
                    let language = language.unwrap_or(context.language);
                    self.check_nested_script(words, &code, CommandContext { language, ..inside });
                }
                CommandEffect::RunsInput(language) => {
                    let code = input.and_then(StdinText::text);
                    if code.is_none()
                        || input.is_some_and(|input| input.is_piped)
                        || self.is_strict()
                    {
                        self.add_unknown(words, UNSEEN_INPUT);
                    }
                    self.check_nested_script(
                        words,
                        code.unwrap_or_default(),
                        CommandContext {
                            language,
                            is_from_stdin: true,
                            ..inside
                        },
                    );
                }
                CommandEffect::Sets { name, is_number } => self.check_assignment(&name, is_number),
                CommandEffect::Arithmetic(expression) => {
                    self.check_arithmetic(&expression, context)
                }
                CommandEffect::UnknownIfStrict(_) if !self.is_strict() => {}
                CommandEffect::Unknown(what) | CommandEffect::UnknownIfStrict(what) => {
                    self.add_unknown(words, what)
                }
            }
        }
    }

    /// Checks code that the command `words` hands to a shell.
    fn check_nested_script(&mut self, words: &[Word], code: &str, context: CommandContext) {
        if self.is_stopped {
            return;
        }
        if code.contains(EXPANSION_MARK) {
            self.add_unknown(words, "shell code that comes from an expansion");
        }
        // The known part may be enough to deny it.
        self.check_script(&code.replace(EXPANSION_MARK, "${_}"), context);
    }

    /// Gives one command the verdict of the first rule that matches it: deny, then ask, then allow.
    fn apply_rules(&mut self, program: &str, words: &[Word]) {
        let rules = self.rules;
        let mut possible_match = None;
        let bytes = words.iter().map(|word| word.text.len()).sum();
        if !self.charge_matching(rules.deny.len() + rules.ask.len() + rules.allow.len()) {
            return;
        }
        for (list, verdict) in [(&rules.deny, Verdict::Deny), (&rules.ask, Verdict::Ask)] {
            for rule in list.iter().filter(|rule| rule.may_name(program)) {
                if !self.charge_matching(rule.name_cost(program)) {
                    return;
                }
                if !rule.names(program) {
                    continue;
                }
                if !self.charge_matching(rule.cost(words.len(), bytes)) {
                    return;
                }
                match rule.covers(program, &words[1..]) {
                    // An ask rule must not soften a deny rule that may match.
                    Match::Yes if verdict == Verdict::Deny || possible_match.is_none() => {
                        return self.add_finding(words, verdict, &rule.reason);
                    }
                    Match::Maybe => possible_match = possible_match.or(Some(rule)),
                    Match::Yes | Match::No => {}
                }
            }
        }
        if let Some(rule) = possible_match {
            return self.add_unknown(
                words,
                &format!(
                    "an expansion that could make a command that {}",
                    rule.reason
                ),
            );
        }
        for rule in rules.allow.iter().filter(|rule| rule.may_begin(words)) {
            if !self.charge_matching(rule.begin_cost(words)) {
                return;
            }
            if rule.begins(words) {
                return self.add_finding(words, Verdict::Allow, &rule.reason);
            }
        }
        self.add_finding(words, rules.default, rules.default_reason());
    }
}
