//! Lists, pipelines and commands.

use std::borrow::Cow;

use super::input::StdinText;
use super::parser::{ShellParser, ends_word};
use super::script::{Dialect, ForkKind, ParseError, ParseResult, ParsedScript, ScriptItem};
use super::words::WordToken;
use crate::word::{Word, name_length};

const CLOSING_KEYWORDS: &[&str] = &["then", "elif", "else", "fi", "do", "done", "esac", "}"];
const OPENING_KEYWORDS: &[&str] = &["if", "while", "until", "for", "case", "{", "!", "in"];
const BASH_OPENING_KEYWORDS: &[&str] = &["[[", "function", "select", "time", "coproc"];

/// Parses a script. `depth` is the nesting already used, and `steps` the words and operators still allowed.
pub fn parse(text: &str, dialect: Dialect, depth: usize, steps: &mut usize) -> ParsedScript {
    // Shells differ on whether a NUL is dropped or ends the text. Dropping it finds more.
    let syntax_error_at = text.find('\0');
    let text = match syntax_error_at {
        Some(_) => Cow::Owned(text.replace('\0', "")),
        None => Cow::Borrowed(text),
    };
    let mut script = ParsedScript {
        items: Vec::new(),
        stop: None,
        syntax_error_at,
        has_bash_syntax: false,
    };
    let mut parser = ShellParser {
        text: &text,
        at: 0,
        origin: 0,
        dialect,
        depth,
        steps,
        script: &mut script,
        pending_here_documents: Vec::new(),
        in_substitution: false,
    };
    script.stop = parser.commands(None).err();
    script
}

impl ShellParser<'_> {
    /// Reads commands, up to whatever cannot begin one.
    pub(super) fn list(&mut self) -> ParseResult {
        loop {
            self.skip_newlines()?;
            if self.ends_list() {
                return Ok(());
            }
            let start = self.at;
            let first = self.script.items.len();
            let read = self.and_or_list();
            if self.recover(start, read)? {
                self.skip_command()?;
            } else if self.eat("&") {
                self.mark_forked(first, ForkKind::Background);
            } else if self.sees(";;") || self.sees(";&") {
                return Ok(());
            } else if !(self.eat(";") || self.sees("\n") || self.ends_list()) {
                self.record_syntax_error(self.at);
                self.skip_command()?;
            }
        }
    }

    fn ends_list(&mut self) -> bool {
        matches!(self.peek(), None | Some(')' | ';')) || self.at_closer().is_some()
    }

    pub(super) fn at_closer(&mut self) -> Option<&'static str> {
        self.sees_any(CLOSING_KEYWORDS)
    }

    fn and_or_list(&mut self) -> ParseResult {
        self.pipeline()?;
        while self.eat("&&") || self.eat("||") {
            self.skip_newlines()?;
            self.pipeline()?;
        }
        Ok(())
    }

    fn pipeline(&mut self) -> ParseResult {
        let first = self.script.items.len();
        let mut piped = false;
        self.command()?;
        while !self.sees("||") && (self.eat_bash("|&") || self.eat("|")) {
            piped = true;
            let written = self.script.items[first..]
                .last()
                .and_then(ScriptItem::piped_output);
            self.skip_newlines()?;
            let next = self.script.items.len();
            self.command()?;
            if let Some(ScriptItem::Command {
                input: input @ None,
                ..
            }) = self.script.items[next..].last_mut()
            {
                *input = written;
            }
        }
        if piped {
            self.mark_forked(first, ForkKind::Pipeline);
        }
        Ok(())
    }

    /// Marks the commands from item `first` on as running beside others.
    fn mark_forked(&mut self, first: usize, how: ForkKind) {
        for item in &mut self.script.items[first..] {
            if let ScriptItem::Command { fork, .. } = item {
                *fork = how.max(*fork);
            }
        }
    }

    fn eat_keyword(&mut self, word: &str) -> bool {
        self.skip_blanks();
        let start = self.at;
        let found = self.eat(word)
            && self.peek().is_none_or(ends_word)
            && !self.sees_process_substitution();
        if !found {
            self.at = start;
        }
        found
    }

    /// The one of these keywords that is next, if any.
    fn sees_any(&mut self, words: &[&'static str]) -> Option<&'static str> {
        self.skip_blanks();
        let next = self.peek()?;
        let start = self.at;
        let begins = |word: &&str| char::from(word.as_bytes()[0]) == next;
        let found = words
            .iter()
            .copied()
            .filter(begins)
            .find(|word| self.eat_keyword(word));
        self.at = start;
        found
    }

    fn list_until(&mut self, end: &str) -> ParseResult {
        self.list()?;
        if self.eat_keyword(end) {
            Ok(())
        } else {
            Err(ParseError::Syntax)
        }
    }

    fn opener(&mut self) -> Option<&'static str> {
        self.sees_any(OPENING_KEYWORDS)
            .or_else(|| {
                self.sees_any(BASH_OPENING_KEYWORDS)
                    .filter(|_| self.allows_bash_syntax())
            })
            .or_else(|| self.sees("(").then_some("("))
    }

    fn command(&mut self) -> ParseResult {
        self.count_step()?;
        match self.opener() {
            Some(opener) => self.nested(|parser| parser.compound_command(opener))?,
            None if self.at_closer().is_some() => return Err(ParseError::Syntax),
            None => self.simple_command()?,
        }
        self.skip_blanks();
        while self.redirect(&mut None)? {
            self.skip_blanks();
        }
        Ok(())
    }

    fn compound_command(&mut self, opener: &str) -> ParseResult {
        if self.eat_bash("((") {
            return self.arithmetic("))");
        }
        self.expect(opener)?;
        match opener {
            "(" => {
                self.list()?;
                self.expect(")")
            }
            "{" => self.list_until("}"),
            "!" => self.command(),
            "if" => self.if_clause(),
            "while" | "until" => {
                self.list_until("do")?;
                self.list_until("done")
            }
            "for" | "select" => self.for_loop(),
            "case" => self.case_clause(),
            "[[" => self.double_brackets(),
            "time" => self.time_clause(),
            "function" => {
                self.skip_blanks();
                let name = self.token()?.word.text;
                self.skip_blanks();
                let start = self.at;
                // A parenthesis here may instead open the body.
                if !self.empty_parentheses() {
                    self.at = start;
                }
                self.function_body(name)
            }
            "coproc" => {
                self.record(ScriptItem::Unknown("a coprocess"));
                self.command()
            }
            _ => Err(ParseError::Syntax),
        }
    }

    fn time_clause(&mut self) -> ParseResult {
        self.eat_keyword("-p");
        self.eat_keyword("--");
        self.skip_blanks();
        if self.peek() != Some('-') {
            return self.command();
        }
        // With other options, bash in POSIX mode runs the program of that name.
        self.arguments(vec![Word::new("time")], None)
    }

    fn if_clause(&mut self) -> ParseResult {
        loop {
            self.list_until("then")?;
            self.list()?;
            if !self.eat_keyword("elif") {
                self.eat_keyword("else");
                return self.list_until("fi");
            }
        }
    }

    fn for_loop(&mut self) -> ParseResult {
        self.skip_blanks();
        if self.eat_bash("((") {
            self.arithmetic("))")?;
        } else {
            let name = self.token()?.word.text;
            self.skip_newlines()?;
            let listed = self.eat_keyword("in");
            let mut all_numbers = listed;
            self.skip_blanks();
            while listed && self.sees_word() {
                all_numbers &= is_number(self.token()?.source);
                self.skip_blanks();
            }
            self.record(ScriptItem::Assignment {
                name,
                is_number: all_numbers,
            });
        }
        self.skip_blanks();
        self.eat(";");
        self.skip_newlines()?;
        if self.eat_keyword("do") {
            self.list_until("done")
        } else if self.eat_keyword("{") {
            self.list_until("}")
        } else {
            Err(ParseError::Syntax)
        }
    }

    fn case_clause(&mut self) -> ParseResult {
        self.skip_blanks();
        self.token()?;
        self.skip_newlines()?;
        if !self.eat_keyword("in") {
            return Err(ParseError::Syntax);
        }
        loop {
            self.skip_newlines()?;
            if self.eat_keyword("esac") {
                return Ok(());
            }
            self.eat("(");
            loop {
                self.skip_blanks();
                self.token()?;
                self.skip_blanks();
                if !self.eat("|") {
                    break;
                }
            }
            self.expect(")")?;
            self.list()?;
            if !(self.eat(";;&") || self.eat(";;") || self.eat(";&")) {
                return if self.eat_keyword("esac") {
                    Ok(())
                } else {
                    Err(ParseError::Syntax)
                };
            }
        }
    }

    /// The inside of `[[ ]]`.
    fn double_brackets(&mut self) -> ParseResult {
        let mut previous = "";
        let mut numeric = false;
        loop {
            self.skip_newlines()?;
            if self.eat_keyword("]]") {
                return Ok(());
            }
            if previous == "=~" {
                self.regular_expression()?;
                previous = "";
            } else if self.sees_word() {
                let WordToken { source, word, .. } = self.token()?;
                if numeric || (previous == "-v" && name_length(source) < source.len()) {
                    self.record(ScriptItem::Arithmetic(source.into()));
                }
                numeric = matches!(&*word.text, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge");
                if numeric {
                    self.record(ScriptItem::Arithmetic(previous.into()));
                }
                previous = source;
            } else if !["&&", "||", "(", ")", "<", ">"]
                .iter()
                .any(|operator| self.eat(operator))
            {
                return Err(ParseError::Syntax);
            }
        }
    }

    fn empty_parentheses(&mut self) -> bool {
        if !self.eat("(") {
            return false;
        }
        self.skip_blanks();
        self.eat(")")
    }

    /// Reads a function's body, and records a fork bomb if it is one.
    fn function_body(&mut self, name: String) -> ParseResult {
        self.skip_newlines()?;
        let first = self.script.items.len();
        self.command()?;
        let own_call = |item: &ScriptItem| match item {
            ScriptItem::Command { words, fork, .. } if words[0].text == name => Some(*fork),
            _ => None,
        };
        let calls: Vec<ForkKind> = self.script.items[first..]
            .iter()
            .filter_map(own_call)
            .collect();
        // One call in a pipeline is plain recursion, as in walking a tree.
        let piped = calls
            .iter()
            .filter(|fork| **fork == ForkKind::Pipeline)
            .count();
        if piped > 1 || calls.contains(&ForkKind::Background) {
            self.record(ScriptItem::ForkBomb(name));
        }
        Ok(())
    }

    fn simple_command(&mut self) -> ParseResult {
        let start = self.at;
        let mut input = None;
        loop {
            self.skip_blanks();
            if !(self.redirect(&mut input)? || self.assignment()?) {
                break;
            }
        }
        if !self.sees_word() {
            return if self.at == start {
                Err(ParseError::Syntax)
            } else {
                Ok(())
            };
        }
        let program = self.token()?.word;
        self.skip_blanks();
        if !self.sees("(") {
            self.arguments(vec![program], input)
        } else if self.empty_parentheses() {
            self.nested(|parser| parser.function_body(program.text))
        } else {
            Err(ParseError::Syntax)
        }
    }

    /// Reads the rest of a simple command, whose first words are given, and records it.
    fn arguments(&mut self, mut words: Vec<Word>, mut input: Option<StdinText>) -> ParseResult {
        words.reserve(7);
        let result = self.read_arguments(&mut words, &mut input);
        // Even half a command may show enough to deny it.
        self.record(ScriptItem::Command {
            words,
            input,
            fork: ForkKind::No,
        });
        result
    }

    fn read_arguments(
        &mut self,
        words: &mut Vec<Word>,
        input: &mut Option<StdinText>,
    ) -> ParseResult {
        let declares = matches!(
            &*words[0].text,
            "declare" | "typeset" | "local" | "export" | "readonly"
        );
        loop {
            self.skip_blanks();
            if self.redirect(input)? {
                continue;
            }
            if !self.sees_word() {
                return Ok(());
            }
            let WordToken { mut word, source } = self.token()?;
            let value = &source[name_length(source)..];
            if declares && (value.starts_with('=') || value.starts_with("+=")) {
                // The shell neither splits nor globs an assignment.
                word.may_split = false;
                word.may_repeat = false;
                if source.ends_with('=') && self.eat_bash("(") {
                    self.array()?;
                    // The array's elements have been read, and this text stands for them.
                    word.text.push_str("array");
                }
            }
            words.push(word);
        }
    }

    /// Reads `NAME=value`, `NAME+=value`, `NAME[index]=value` or `NAME=(...)`, if that is next.
    fn assignment(&mut self) -> ParseResult<bool> {
        let start = self.at;
        let name = self.name();
        if name.starts_with(|c: char| !c.is_ascii_digit()) {
            let indexed = self.eat_bash("[");
            if indexed {
                self.nested(|parser| parser.arithmetic("]"))?;
            }
            if self.eat("=") || self.eat_bash("+=") {
                let is_number = if self.eat_bash("(") {
                    self.array()?
                } else {
                    !self.sees_word() || is_number(self.token()?.source)
                };
                self.record(ScriptItem::Assignment {
                    name: name.into(),
                    is_number,
                });
                return Ok(true);
            }
            if indexed {
                return Err(ParseError::Syntax);
            }
        }
        self.at = start;
        Ok(false)
    }

    /// Reads the elements after `(`, and tells whether all are numbers.
    fn array(&mut self) -> ParseResult<bool> {
        let mut numbers = true;
        loop {
            self.skip_newlines()?;
            if self.eat(")") {
                // With text straight after it, bash takes the whole for one word.
                return if self.sees_word() {
                    Err(ParseError::Syntax)
                } else {
                    Ok(numbers)
                };
            }
            if self.eat("[") {
                self.nested(|parser| parser.arithmetic("]"))?;
                let source = self.token()?.source;
                numbers &= is_number(source.strip_prefix('=').unwrap_or(source));
            } else {
                numbers &= is_number(self.token()?.source);
            }
        }
    }
}

/// Whether source text can only give numbers: digits, a numeric range or one arithmetic expansion.
fn is_number(source: &str) -> bool {
    let source = source.trim_matches('"');
    let sum = source
        .strip_prefix("$((")
        .and_then(|rest| rest.strip_suffix("))"));
    sum.is_some_and(|sum| !sum.contains("))"))
        || matches!(source, "$?" | "$#" | "$$" | "$!")
        || source
            .chars()
            .all(|c| c.is_ascii_digit() || "-{.,}".contains(c))
}
