//! Rewrites a notebook's syntax as calls of the interpreter's `__notebook__`, and keeps every line's number.

use shutfast_api::{Code, Error, Language};

use super::python::{dotted_name_length, literal, python_length, starts_escape};
use super::template::LineTemplate;
use crate::word::EXPANSION_MARK;

/// Longer code is taken for plain Python.
const MAX_SOURCE_BYTES: usize = 4 << 20;
/// Shell lines, magics and the values in them, together.
const MAX_ESCAPES: usize = 10_000;
const MAX_NESTING: usize = 4;
const MAX_LINE_BYTES: usize = 128 << 10;

/// These magics run the program of the same name.
const PROGRAMS: &[&str] = &[
    "cat",
    "conda",
    "cp",
    "ls",
    "mamba",
    "micromamba",
    "mkdir",
    "mv",
    "pip",
    "rm",
    "rmdir",
    "uv",
];
/// These magics take Python code, which may have shell lines of its own.
const TAKE_CODE: &[&str] = &["capture", "prun", "time", "timeit"];
/// With one of these, `pip` needs no `%`.
const PIP_COMMANDS: &[&str] = &["freeze", "install", "list", "show", "uninstall"];

/// Python code that uses a notebook's syntax.
#[derive(Debug, Default)]
pub struct NotebookCode {
    /// The same code as plain Python, line for line.
    pub python: String,
    /// All the shell code in `python`.
    pub scripts: Vec<(Language, String)>,
    /// The names that `%env` sets.
    pub(crate) variables: Vec<String>,
    escapes: usize,
}

impl NotebookCode {
    /// Returns `None` if the code has none of that syntax, as is true of all valid Python.
    pub fn parse(source: &[u8]) -> Result<Option<Self>, Error> {
        if source.len() > MAX_SOURCE_BYTES {
            return Ok(None);
        }
        let Ok(source) = str::from_utf8(source) else {
            return Ok(None);
        };
        let source = source.trim_start_matches('\u{feff}');
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let mut code = Self::default();
        code.python = code.rewrite(&source, 0)?;
        Ok((code.escapes > 0).then_some(code))
    }

    fn rewrite(&mut self, source: &str, depth: usize) -> Result<String, Error> {
        let mut python = String::with_capacity(source.len());
        let mut rest = source;
        while !rest.is_empty() {
            let statement = rest.trim_start_matches([' ', '\t', '\x0c']);
            let is_escape =
                starts_escape(statement) || is_bare_pip(statement) || help(statement).is_some();
            let length = if is_escape {
                0
            } else {
                python_length(statement)
            };
            let (plain, escape) = rest.split_at(rest.len() - statement.len() + length);
            python.push_str(plain);
            rest = escape;
            if rest.is_empty() || (!is_escape && plain.ends_with('\n')) {
                continue;
            }
            self.count_escapes(1)?;
            if depth >= MAX_NESTING {
                return Err(too_large(&format!(
                    "nests magics more than {MAX_NESTING} deep"
                )));
            }
            let (line, after) = continued_line(escape)?;
            let line_ends = escape[..escape.len() - after.len()].matches('\n').count();
            if let Some(magic) = line.strip_prefix("%%") {
                let call = self.cell_magic(magic, after, line_ends, depth)?;
                return Ok(python + &call);
            }
            let is_assigned = !is_escape;
            python.push_str(&self.line(&line, is_assigned, depth)?);
            python.push_str(&"\n".repeat(line_ends));
            rest = after;
        }
        Ok(python)
    }

    fn line(&mut self, line: &str, is_assigned: bool, depth: usize) -> Result<String, Error> {
        if let Some((name, magic)) = help(line) {
            return self.magic(magic, name, None);
        }
        if let Some(command) = line.strip_prefix("!!") {
            return self.shell_line("output_of", command);
        }
        if let Some(command) = line.strip_prefix('!') {
            let method = if is_assigned { "output_of" } else { "system" };
            return self.shell_line(method, command);
        }
        let line = line.strip_prefix('%').unwrap_or(line);
        let (name, arguments) = first_word(line);
        match name {
            "sx" | "system" => self.shell_line("output_of", arguments),
            "pip" => self.shell_line("pip", line),
            "ll" => self.shell_line("system", &format!("ls -l {arguments}")),
            _ if PROGRAMS.contains(&name) => self.shell_line("system", line),
            _ if TAKE_CODE.contains(&name) => {
                let (options, statement) = split_options(name, arguments);
                let code = self.rewrite(statement, depth + 1)?;
                Ok(code_magic(name, options, "", &code))
            }
            "env" | "set_env" => {
                self.note_variable(arguments);
                self.magic(name, arguments, None)
            }
            _ => self.magic(name, arguments, None),
        }
    }

    fn cell_magic(
        &mut self,
        line: &str,
        body: &str,
        header_lines: usize,
        depth: usize,
    ) -> Result<String, Error> {
        let (name, arguments) = first_word(line);
        match name {
            "!" | "sx" | "system" => self.shell_line("output_of", body.trim()),
            "script" => self.script(arguments, body),
            "bash" | "sh" | "perl" | "ruby" | "python3" => self.script(line, body),
            "python" => self.script(&format!("python3 {arguments}"), body),
            _ if TAKE_CODE.contains(&name) => {
                let (options, setup) = match name {
                    "capture" => (arguments, ""),
                    _ => split_options(name, arguments),
                };
                let setup = self.rewrite(setup, depth + 1)?;
                // The interpreter counts the code's lines from the header.
                let code = "\n".repeat(header_lines) + &self.rewrite(body, depth + 1)?;
                Ok(code_magic(name, options, &setup, &code))
            }
            _ => self.magic(name, arguments, Some(body)),
        }
    }

    /// A magic that runs no shell code. The interpreter knows which there are.
    fn magic(&mut self, name: &str, arguments: &str, body: Option<&str>) -> Result<String, Error> {
        let mut template = LineTemplate::default();
        template.push_line(arguments);
        self.count_escapes(template.value_count())?;
        Ok(format!(
            "__notebook__.magic({}, {}, {})",
            literal(name),
            template.to_python(),
            body.map_or("None".into(), literal)
        ))
    }

    fn shell_line(&mut self, method: &str, command: &str) -> Result<String, Error> {
        let mut template = LineTemplate::default();
        template.push_line(command.trim_start());
        let script = self.add_script(Language::Bash, &template)?;
        Ok(format!("__notebook__.{method}({script})"))
    }

    /// A cell that is given to a program, as in `%%bash` and `%%script perl -w`.
    fn script(&mut self, line: &str, body: &str) -> Result<String, Error> {
        let (command, options) = split_script_options(line);
        let (program, rest) = first_word(&command);
        let (language, template) = match (program, first_word(rest)) {
            ("bash", ("", _)) => (Language::Bash, LineTemplate::fixed(body)),
            ("sh", ("", _)) => (Language::Sh, LineTemplate::fixed(body)),
            ("bash", ("-s", words)) => (Language::Bash, with_arguments(words, body)),
            ("sh", ("-s", words)) => (Language::Sh, with_arguments(words, body)),
            _ => (Language::Bash, with_input(&command, body)),
        };
        let script = self.add_script(language, &template)?;
        let shell = literal(language.name());
        let options = literal(&options);
        Ok(format!("__notebook__.script({shell}, {script}, {options})"))
    }

    /// The one place where shell code enters the Python, which is also where it is listed for the gate.
    fn add_script(&mut self, language: Language, template: &LineTemplate) -> Result<String, Error> {
        self.count_escapes(template.value_count())?;
        self.scripts.push((language, template.script()));
        Ok(template.to_python())
    }

    /// Notes the variable that `%env NAME=VALUE` or `%env NAME VALUE` sets.
    fn note_variable(&mut self, arguments: &str) {
        let name = arguments.split(['=', ' ', '\t']).next().unwrap_or_default();
        if name.contains(['{', '$']) {
            self.variables.push(EXPANSION_MARK.into());
        } else if name != arguments {
            self.variables.push(name.into());
        }
    }

    fn count_escapes(&mut self, count: usize) -> Result<(), Error> {
        self.escapes += count;
        if self.escapes > MAX_ESCAPES {
            return Err(too_large(
                "has more than 10,000 shell lines, magics and values in them",
            ));
        }
        Ok(())
    }
}

fn too_large(fault: &str) -> Error {
    Error::new(
        Code::TooLarge,
        format!("nothing ran: the code {fault}"),
        "split it into several runs, or send the shell code as `bash` code",
    )
}

fn code_magic(name: &str, options: &str, setup: &str, code: &str) -> String {
    let arguments = [name, options, setup, code].map(literal);
    format!("__notebook__.code_magic({})", arguments.join(", "))
}

fn is_bare_pip(statement: &str) -> bool {
    let Some(rest) = statement.strip_prefix("pip ") else {
        return false;
    };
    let command = rest.split([' ', '\n']).next().unwrap_or_default();
    PIP_COMMANDS.contains(&command)
}

/// For `name?`, `name??`, `?name` and `??name`: the name, and the magic that describes it.
fn help(statement: &str) -> Option<(&str, &'static str)> {
    let named = statement.trim_start_matches('?');
    let (name, after) = named.split_at(dotted_name_length(named));
    let end = after.trim_start_matches('?');
    let marks = statement.len() - name.len() - end.len();
    let next = end.trim_start_matches([' ', '\t']).chars().next();
    if name.is_empty() || !matches!(next, None | Some('\n' | '#')) {
        return None;
    }
    match marks {
        1 => Some((name, "pinfo")),
        2 => Some((name, "pinfo2")),
        _ => None,
    }
}

/// The first line, joined to those that a final backslash continues it with, and the text after them.
fn continued_line(text: &str) -> Result<(String, &str), Error> {
    let mut joined = String::new();
    let mut rest = text;
    loop {
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        rest = after;
        let continued = line.strip_suffix('\\');
        joined.push_str(continued.unwrap_or(line));
        if joined.len() > MAX_LINE_BYTES {
            return Err(too_large("has a shell line or a magic of over 128 KiB"));
        }
        if continued.is_none() {
            return Ok((joined.trim_end().into(), rest));
        }
        joined.push(' ');
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Separates the options of a magic such as `%timeit -n 10 f()` from its code.
fn split_options<'a>(name: &str, arguments: &'a str) -> (&'a str, &'a str) {
    let (flags, valued) = match name {
        "timeit" => ("oqtc", "nrp"),
        "prun" => ("q", "ls"),
        _ => ("", ""),
    };
    let mut code = arguments;
    loop {
        let (word, after) = first_word(code);
        let Some(letters) = word.strip_prefix('-') else {
            break;
        };
        let mut rest = letters.trim_start_matches(|c| flags.contains(c)).chars();
        code = match rest.next() {
            None => after,
            Some(c) if valued.contains(c) && rest.next().is_some() => after,
            Some(c) if valued.contains(c) => first_word(after).1,
            Some(_) => break,
        };
    }
    (&arguments[..arguments.len() - code.len()], code)
}

/// Separates the command of `%%script` from the options that are the magic's own.
fn split_script_options(line: &str) -> (String, String) {
    let mut command = Vec::new();
    let mut options = Vec::new();
    let mut words = line.split(' ');
    while let Some(word) = words.next() {
        match word.split('=').next().unwrap_or_default() {
            "--out" | "--err" if !word.contains('=') => {
                options.push(word);
                options.extend(words.next());
            }
            "--out" | "--err" | "--bg" | "--no-raise-error" => options.push(word),
            _ => command.push(word),
        }
    }
    (command.join(" ").trim().into(), options.join(" "))
}

/// A script that sets its own arguments. On a shell's command line a value could be an option, and the gate would
/// then not read the script.
fn with_arguments(words: &str, body: &str) -> LineTemplate {
    let mut template = LineTemplate::default();
    let words = words.strip_prefix("-- ").unwrap_or(words);
    template.push_line(&format!("set -- {words}"));
    template.push_text(&format!("\n{body}"));
    template
}

/// A command that is given `body` as a here-document.
fn with_input(command: &str, body: &str) -> LineTemplate {
    // A line of the body cannot end the document, since that would take a line longer than any of its own.
    let ends = body.lines().filter(|line| line.starts_with("END_"));
    let longest = ends.map(str::len).max().unwrap_or_default();
    let end = format!("END_{}", "_".repeat(longest));
    let mut template = LineTemplate::fixed(&format!("<<'{end}' "));
    template.push_line(command);
    let body = body.strip_suffix('\n').unwrap_or(body);
    template.push_text(&format!("\n{body}\n{end}\n"));
    template
}
