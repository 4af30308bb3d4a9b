//! Names the right form for a shell line, a script or code that was given as a program's name.

use std::path::Path;

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{Entrance, Language};

const SHELL_BUILTINS: [&str; 8] = [
    "cd", "export", "source", ".", "set", "ulimit", "umask", "exit",
];
const CODE_STARTS: [&str; 6] = [
    "print(",
    "import ",
    "from ",
    "def ",
    "console.log(",
    "#include",
];
/// Longer text is not repeated in the advice.
const MAX_REPEATED_BYTES: usize = 120;

/// The advice for a program that was not found, if its name shows what was meant.
pub fn for_missing(name: &str) -> Option<String> {
    if CODE_STARTS.iter().any(|start| name.starts_with(start)) {
        return Some(format!("it looks like code, so {}", give_code(name)));
    }
    let is_shell_line = name.contains(|c: char| c.is_whitespace() || "|&;<>$*=(".contains(c));
    if is_shell_line || SHELL_BUILTINS.contains(&name) {
        return Some(format!(
            "no shell reads the command, so {}",
            give_shell_line(name)
        ));
    }
    is_source_file(name).then(|| format!("it looks like a source file, so {}", give_file(name)))
}

fn is_source_file(name: &str) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    extension.to_string_lossy().parse::<Language>().is_ok()
}

fn give_shell_line(line: &str) -> String {
    // A builtin or an assignment is only the line's first word.
    let is_first_word =
        SHELL_BUILTINS.contains(&line) || (line.contains('=') && !line.contains(' '));
    let line = if is_first_word {
        "LINE".into()
    } else {
        repeated(line, "LINE")
    };
    match Entrance::current() {
        Entrance::CommandLine => format!("use `shutfast run -- sh -c {line}`"),
        Entrance::Python | Entrance::PythonAdapter | Entrance::PythonConfig => {
            "give the line as `code`, with language=\"bash\"".into()
        }
        Entrance::Mcp | Entrance::Server => {
            "put `sh -c` before it, or send it as `code` in the language `bash`".into()
        }
    }
}

pub fn give_code(code: &str) -> String {
    match Entrance::current() {
        Entrance::CommandLine => {
            let language = if code.starts_with("console.log(") {
                " --lang js"
            } else {
                ""
            };
            format!(
                "pipe it in: `printf %s {} | shutfast run --code -{language}`",
                repeated(code, "CODE")
            )
        }
        _ => "give it as `code`".into(),
    }
}

pub fn give_file(name: &str) -> String {
    match Entrance::current() {
        Entrance::CommandLine => format!("use `shutfast run --code {}`", repeated(name, "FILE")),
        _ => "name its interpreter first, or give its text as `code`".into(),
    }
}

/// The text as a shell word, or the placeholder if it would not read well.
fn repeated(text: &str, placeholder: &str) -> String {
    let is_plain = quoted(text).len() == text.len() + 2 && !text.contains('`');
    if is_plain && text.len() <= MAX_REPEATED_BYTES {
        shell_word(text).into_owned()
    } else {
        placeholder.into()
    }
}
