//! The bash script that restores a shell's state, runs the caller's code, and writes the new state.
//!
//! It is one line, so bash has read all of it before any runs, and the caller's code keeps its line numbers.

use std::ffi::OsString;
use std::fmt::Write;

use super::state::{OWN_PREFIX, ShellDefinition, ShellState};

/// Where a run writes the shell's state.
pub(super) struct StateFile {
    pub path: OsString,
    /// It tells this run's whole state from a part, and from an earlier run's.
    pub end_mark: String,
}

pub(super) fn build(state: &ShellState, code: &[u8], file: Option<&StateFile>) -> Vec<u8> {
    let mut commands = Vec::new();
    // Tracing is on for the caller's code alone.
    let save = format!("{{ {OWN_PREFIX}save; }} 2>/dev/null");
    if let Some(file) = file {
        commands.push(uncover_function());
        commands.push(save_function(file));
        // The file is made now, since the code may set a umask under which the host could not read it.
        commands.push(format!(": >| {}", word(file.path.as_encoded_bytes())));
    }
    if let Some(folder) = &state.folder {
        commands.push(format!(
            "cd -- {} 2>/dev/null || {OWN_PREFIX}lost=1",
            word(folder)
        ));
    }
    commands.extend(restore(state));
    if file.is_some() {
        commands.push(format!("builtin trap -- {} EXIT", word(save.as_bytes())));
    }
    if let Some(folder) = &state.folder {
        // Code that was meant for one folder must not run in another.
        let message =
            r"shutfast: nothing ran: the shell cannot enter its folder %s, and is now in %s\n";
        commands.push(format!(
            r#"if [[ ${{{OWN_PREFIX}lost-}} ]]; then builtin printf '{message}' {} "$PWD" >&2; builtin exit 1; fi"#,
            word(folder)
        ));
    }
    let traced = state.set_options.contains(&"xtrace");
    let tracing = if traced { "builtin set -x; " } else { "" };
    commands.push(format!(
        "builtin eval -- {}",
        word(&[tracing.as_bytes(), code].concat())
    ));
    commands.push(format!("{{ {OWN_PREFIX}status=$?; }} 2>/dev/null"));
    if file.is_some() {
        // The code may have replaced the trap.
        commands.push(save);
    }
    commands.push(format!(
        "{{ builtin set +x; }} 2>/dev/null; builtin exit ${OWN_PREFIX}status"
    ));
    // In POSIX mode no function can replace `exit`, so bash never reads what the code may have added to this file.
    commands.push("POSIXLY_CORRECT=1; exit 1\n".into());
    commands.join("; ").into_bytes()
}

fn restore(state: &ShellState) -> Vec<String> {
    // A function that was defined with extended patterns can be read only with them.
    let mut commands = vec!["shopt -s extglob".to_owned()];
    for definition in &state.definitions {
        let name = word(definition.name().as_bytes());
        let define = format!("builtin eval -- {}", word(definition.code()));
        match definition {
            ShellDefinition::Variable { attributes, .. } => {
                let before_value = attributes.replace('r', "");
                let options = if before_value.is_empty() {
                    "-"
                } else {
                    &before_value
                };
                commands.push(format!(
                    "builtin unset -v {name}; builtin declare -{options} {name}; {define}"
                ));
                if attributes.contains('r') {
                    commands.push(format!("builtin readonly {name}"));
                }
            }
            ShellDefinition::Unset { .. } => commands.push(format!("builtin unset -v {name}")),
            ShellDefinition::Function { is_exported, .. } => {
                commands.push(define);
                if *is_exported {
                    commands.push(format!("builtin export -f -- {name}"));
                }
            }
        }
    }
    commands.push("builtin shopt -u extglob".into());
    if let Some(umask) = state.umask {
        commands.push(format!("builtin umask {umask:04o}"));
    }
    for option in &state.shopt_options {
        commands.push(format!("builtin shopt -s {option}"));
    }
    for option in state
        .set_options
        .iter()
        .filter(|option| **option != "xtrace")
    {
        commands.push(format!("builtin set -o {option}"));
    }
    commands
}

/// Defines the function that writes the state as [`ShellState::parse`] reads it. That function acts once, and
/// starts no process, so it works at the limit on processes too.
fn save_function(file: &StateFile) -> String {
    let path = word(file.path.as_encoded_bytes());
    let initials = ('A'..='Z').chain('a'..='z').chain(['_']);
    let variables: Vec<_> = initials
        .map(|initial| format!(r#""${{!{initial}@}}""#))
        .collect();
    let variables = variables.join(" ");
    let end_mark = &file.end_mark;
    let own = OWN_PREFIX;
    [
        format!("{own}save() {{ [[ ${{{own}options-}} ]] && builtin return 0"),
        format!("{own}options=$SHELLOPTS"),
        "builtin set +eux".into(),
        "builtin local IFS=' '".into(),
        format!("builtin declare -F >| {path}"),
        format!("builtin mapfile -t {own}functions < {path}"),
        format!(r#"{{ builtin printf '%s\0' "${own}options" "$BASHOPTS""#),
        r"builtin pwd; builtin printf '\0'; builtin umask; builtin printf '\0'".into(),
        format!("for {own}each in {variables}"),
        format!(r#"do (( ${{#FUNCNAME[@]}} == 1 )) || {own}uncover "${own}each" || continue"#),
        format!(r#"builtin declare -p "${own}each"; builtin printf '\0'; done"#),
        format!(r#"for {own}each in "${{{own}functions[@]}}""#),
        format!(r#"do builtin printf '%s\n' "${own}each""#),
        format!(r#"builtin declare -f -- "${{{own}each##* }}"; builtin printf '\0'; done"#),
        format!("builtin printf '{end_mark}'; }} >| {path}; }}"),
    ]
    .join("; ")
}

/// Defines the function that removes the locals which hide a global variable, and fails if one is read-only. A script
/// that ends inside a function still has its locals. The global is told from them by the attribute `t`, which is not kept.
fn uncover_function() -> String {
    let own = OWN_PREFIX;
    [
        format!("{own}uncover() {{ case $1 in {own}* | _ | IFS | FUNCNAME | BASH*) builtin return 1;; esac"),
        r#"[[ -R $1 ]] && builtin unset -n "$1""#.into(),
        r#"builtin declare -gt "$1""#.into(),
        format!(r#"for {own}caller in "${{FUNCNAME[@]}}""#),
        format!(r#"do builtin eval "{own}attributes=\${{$1[@]@a}}\${{$1@a}}""#),
        format!("[[ ${own}attributes == *t* ]] && builtin return 0"),
        r#"builtin unset -v "$1" || builtin return 1; done; }"#.into(),
    ]
    .join("; ")
}

/// Quotes any bytes as one word of ASCII, which reads the same in every locale.
fn word(bytes: &[u8]) -> String {
    let mut text = String::from("$'");
    for byte in bytes {
        match byte {
            b' '..=b'~' if !b"'\\".contains(byte) => text.push(char::from(*byte)),
            _ => write!(text, "\\x{byte:02x}").expect("a string takes any text"),
        }
    }
    text + "'"
}
