//! Lists, pipelines and commands.

use super::words::Token;
use super::{Fork, Input, Item, Parser, Read, Stop, ends_word};
use crate::word::{Word, name_length};

const CLOSERS: &[&str] = &["then", "elif", "else", "fi", "do", "done", "esac", "}"];
const OPENERS: &[&str] = &["if", "while", "until", "for", "case", "{", "!", "in"];
const BASH_OPENERS: &[&str] = &["[[", "function", "select", "time", "coproc"];

impl Parser<'_> {
    /// Commands, up to whatever cannot begin one.
    pub(super) fn list(&mut self) -> Read {
        loop {
            self.newlines()?;
            if self.ends_list() {
                return Ok(());
            }
            let (start, first) = (self.at, self.script.items.len());
            let read = self.pipelines();
            if self.faulted(start, read)? {
                self.skip_command()?;
            } else if self.eat("&") {
                self.forked(first, Fork::Background);
            } else if self.sees(";;") || self.sees(";&") {
                return Ok(());
            } else if !(self.eat(";") || self.sees("\n") || self.ends_list()) {
                self.fault(self.at);
                self.skip_command()?;
            }
        }
    }

    fn ends_list(&mut self) -> bool {
        matches!(self.peek(), None | Some(')' | ';')) || self.at_closer().is_some()
    }

    pub(super) fn at_closer(&mut self) -> Option<&'static str> {
        self.sees_any(CLOSERS)
    }

    fn pipelines(&mut self) -> Read {
        self.pipeline()?;
        while self.eat("&&") || self.eat("||") {
            self.newlines()?;
            self.pipeline()?;
        }
        Ok(())
    }

    fn pipeline(&mut self) -> Read {
        let first = self.script.items.len();
        let mut piped = false;
        self.command()?;
        while !self.sees("||") && (self.eat_bash("|&") || self.eat("|")) {
            piped = true;
            let written = self.script.items[first..]
                .last()
                .and_then(Input::piped_from);
            self.newlines()?;
            let next = self.script.items.len();
            self.command()?;
            if let Some(Item::Command {
                input: input @ None,
                ..
            }) = self.script.items[next..].last_mut()
            {
                *input = written;
            }
        }
        if piped {
            self.forked(first, Fork::Pipeline);
        }
        Ok(())
    }

    fn forked(&mut self, first: usize, how: Fork) {
        for item in &mut self.script.items[first..] {
            if let Item::Command { fork, .. } = item {
                *fork = how.max(*fork);
            }
        }
    }

    fn keyword(&mut self, word: &str) -> bool {
        self.blanks();
        let start = self.at;
        let found = self.eat(word) && self.peek().is_none_or(ends_word) && !self.sees_process();
        if !found {
            self.at = start;
        }
        found
    }

    fn sees_any(&mut self, words: &[&'static str]) -> Option<&'static str> {
        self.blanks();
        let (next, start) = (self.peek()?, self.at);
        let begins = |word: &&str| char::from(word.as_bytes()[0]) == next;
        let found = words
            .iter()
            .copied()
            .filter(begins)
            .find(|word| self.keyword(word));
        self.at = start;
        found
    }

    fn body(&mut self, end: &str) -> Read {
        self.list()?;
        if self.keyword(end) {
            Ok(())
        } else {
            Err(Stop::Syntax)
        }
    }

    fn opener(&mut self) -> Option<&'static str> {
        self.sees_any(OPENERS)
            .or_else(|| self.sees_any(BASH_OPENERS).filter(|_| self.bash()))
            .or_else(|| self.sees("(").then_some("("))
    }

    fn command(&mut self) -> Read {
        self.step()?;
        match self.opener() {
            Some(opener) => self.nested(|parser| parser.compound(opener))?,
            None if self.at_closer().is_some() => return Err(Stop::Syntax),
            None => self.simple()?,
        }
        self.blanks();
        while self.redirect(&mut None)? {
            self.blanks();
        }
        Ok(())
    }

    fn compound(&mut self, opener: &str) -> Read {
        if self.eat_bash("((") {
            return self.arithmetic("))");
        }
        self.expect(opener)?;
        match opener {
            "(" => self.list().and_then(|()| self.expect(")")),
            "{" => self.body("}"),
            "!" => self.command(),
            "if" => self.conditional(),
            "while" | "until" => self.body("do").and_then(|()| self.body("done")),
            "for" | "select" => self.each(),
            "case" => self.case(),
            "[[" => self.test(),
            "time" => self.timed(),
            "function" => {
                self.blanks();
                let name = self.token()?.word.text;
                self.blanks();
                let start = self.at;
                // A parenthesis here may instead open the body.
                if !self.empty_parentheses() {
                    self.at = start;
                }
                self.function(name)
            }
            "coproc" => {
                self.found(Item::Unknown("a coprocess"));
                self.command()
            }
            _ => Err(Stop::Syntax),
        }
    }

    fn timed(&mut self) -> Read {
        self.keyword("-p");
        self.keyword("--");
        self.blanks();
        if self.peek() != Some('-') {
            return self.command();
        }
        // With other options, bash in POSIX mode runs the program of that name.
        self.arguments(vec![Word::new("time")], None)
    }

    fn conditional(&mut self) -> Read {
        loop {
            self.body("then")?;
            self.list()?;
            if !self.keyword("elif") {
                self.keyword("else");
                return self.body("fi");
            }
        }
    }

    fn each(&mut self) -> Read {
        self.blanks();
        if self.eat_bash("((") {
            self.arithmetic("))")?;
        } else {
            let name = self.token()?.word.text;
            self.newlines()?;
            let listed = self.keyword("in");
            let mut number = listed;
            self.blanks();
            while listed && self.sees_word() {
                number &= is_number(self.token()?.source);
                self.blanks();
            }
            self.found(Item::Assignment { name, number });
        }
        self.blanks();
        self.eat(";");
        self.newlines()?;
        if self.keyword("do") {
            self.body("done")
        } else if self.keyword("{") {
            self.body("}")
        } else {
            Err(Stop::Syntax)
        }
    }

    fn case(&mut self) -> Read {
        self.blanks();
        self.token()?;
        self.newlines()?;
        if !self.keyword("in") {
            return Err(Stop::Syntax);
        }
        loop {
            self.newlines()?;
            if self.keyword("esac") {
                return Ok(());
            }
            self.eat("(");
            loop {
                self.blanks();
                self.token()?;
                self.blanks();
                if !self.eat("|") {
                    break;
                }
            }
            self.expect(")")?;
            self.list()?;
            if !(self.eat(";;&") || self.eat(";;") || self.eat(";&")) {
                return if self.keyword("esac") {
                    Ok(())
                } else {
                    Err(Stop::Syntax)
                };
            }
        }
    }

    /// The inside of `[[ ]]`.
    fn test(&mut self) -> Read {
        let (mut previous, mut numeric) = ("", false);
        loop {
            self.newlines()?;
            if self.keyword("]]") {
                return Ok(());
            }
            if previous == "=~" {
                self.regular_expression()?;
                previous = "";
            } else if self.sees_word() {
                let Token { source, word, .. } = self.token()?;
                if numeric || (previous == "-v" && name_length(source) < source.len()) {
                    self.found(Item::Arithmetic(source.into()));
                }
                numeric = matches!(&*word.text, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge");
                if numeric {
                    self.found(Item::Arithmetic(previous.into()));
                }
                previous = source;
            } else if !["&&", "||", "(", ")", "<", ">"]
                .iter()
                .any(|operator| self.eat(operator))
            {
                return Err(Stop::Syntax);
            }
        }
    }

    fn empty_parentheses(&mut self) -> bool {
        self.eat("(") && {
            self.blanks();
            self.eat(")")
        }
    }

    fn function(&mut self, name: String) -> Read {
        self.newlines()?;
        let first = self.script.items.len();
        self.command()?;
        let own_call = |item: &Item| match item {
            Item::Command { words, fork, .. } if words[0].text == name => Some(*fork),
            _ => None,
        };
        let calls: Vec<Fork> = self.script.items[first..]
            .iter()
            .filter_map(own_call)
            .collect();
        // One call in a pipeline is plain recursion, as in walking a tree.
        let piped = calls.iter().filter(|fork| **fork == Fork::Pipeline).count();
        if piped > 1 || calls.contains(&Fork::Background) {
            self.found(Item::ForkBomb(name));
        }
        Ok(())
    }

    fn simple(&mut self) -> Read {
        let (start, mut input) = (self.at, None);
        loop {
            self.blanks();
            if !(self.redirect(&mut input)? || self.assignment()?) {
                break;
            }
        }
        if !self.sees_word() {
            return if self.at == start {
                Err(Stop::Syntax)
            } else {
                Ok(())
            };
        }
        let program = self.token()?.word;
        self.blanks();
        if !self.sees("(") {
            self.arguments(vec![program], input)
        } else if self.empty_parentheses() {
            self.nested(|parser| parser.function(program.text))
        } else {
            Err(Stop::Syntax)
        }
    }

    fn arguments(&mut self, mut words: Vec<Word>, mut input: Option<Input>) -> Read {
        let declares = matches!(
            &*words[0].text,
            "declare" | "typeset" | "local" | "export" | "readonly"
        );
        words.reserve(7);
        let result = (|| loop {
            self.blanks();
            if self.redirect(&mut input)? {
                continue;
            }
            if !self.sees_word() {
                return Ok(());
            }
            let Token {
                mut word, source, ..
            } = self.token()?;
            let value = &source[name_length(source)..];
            if declares && (value.starts_with('=') || value.starts_with("+=")) {
                // An assignment, so neither split nor globbed.
                (word.splits, word.many) = (false, false);
                if source.ends_with('=') && self.eat_bash("(") {
                    self.array()?;
                    // Its elements have been read, and this stands for them.
                    word.text.push_str("array");
                }
            }
            words.push(word);
        })();
        // Even half a command may show enough to deny it.
        self.found(Item::Command {
            words,
            input,
            fork: Fork::No,
        });
        result
    }

    /// Reads `NAME=value`, `NAME+=value`, `NAME[index]=value` or `NAME=(...)`, if that is next.
    fn assignment(&mut self) -> Read<bool> {
        let start = self.at;
        let name = self.name();
        if name.starts_with(|c: char| !c.is_ascii_digit()) {
            let indexed = self.eat_bash("[");
            if indexed {
                self.nested(|parser| parser.arithmetic("]"))?;
            }
            if self.eat("=") || self.eat_bash("+=") {
                let number = if self.eat_bash("(") {
                    self.array()?
                } else {
                    !self.sees_word() || is_number(self.token()?.source)
                };
                self.found(Item::Assignment {
                    name: name.into(),
                    number,
                });
                return Ok(true);
            }
            if indexed {
                return Err(Stop::Syntax);
            }
        }
        self.at = start;
        Ok(false)
    }

    /// Reads the elements after `(`, and tells whether all are numbers.
    fn array(&mut self) -> Read<bool> {
        let mut numbers = true;
        loop {
            self.newlines()?;
            if self.eat(")") {
                // With text straight after it, bash takes the whole for one word.
                return if self.sees_word() {
                    Err(Stop::Syntax)
                } else {
                    Ok(numbers)
                };
            }
            if self.eat("[") {
                self.nested(|parser| parser.arithmetic("]"))?;
            }
            numbers &= is_number(self.token()?.source);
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
