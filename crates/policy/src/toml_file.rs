//! Turns the config file's text into typed sections. No error quotes a value that may be a secret.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use shutfast_api::text::{is_hidden, quoted};
use shutfast_api::{Cause, Entrance, Error, PolicyOption, Vocabulary};
use toml::{Table, Value};

use crate::profile::SECRET_KEYS;

/// Tables whose keys are the user's own names, and so keep their letter case.
const NAME_TABLES: [&str; 4] = ["env", "profiles", "secrets", "tenants"];

/// What word processors and web pages put in place of `"` and `'`.
const CURLY_QUOTES: [char; 10] = ['“', '”', '„', '‘', '’', '‚', '«', '»', '＂', '＇'];

/// Parses the text, with its keys in lower case.
pub(crate) fn parse(text: &str) -> Result<Table, Error> {
    let table = text.parse().map_err(|error| syntax_error(text, &error))?;
    let table = lower_case_keys(table, false)?;
    // A character that is written as an escape is meant.
    let pasted: BTreeSet<char> = text
        .chars()
        .filter(|c| is_hidden(*c) && *c != '\r')
        .collect();
    if !pasted.is_empty() {
        check_patterns(&table, &pasted, false)?;
    }
    Ok(table)
}

/// Refuses an invisible character in a key, a gate rule or a `hide` pattern, where it would only keep that
/// from ever matching. In any other value it is either data, or causes an error that shows it.
fn check_patterns(table: &Table, pasted: &BTreeSet<char>, is_gate: bool) -> Result<(), Error> {
    let check = |text: &str| match text.chars().find(|c| pasted.contains(c)) {
        Some(invisible) => Err(Error::invalid(
            format!(
                "{} has the invisible character {}",
                quoted(text),
                quoted(&invisible.to_string())
            ),
            "replace that with a plain space or remove it, or write it as a \\u escape if it is meant",
        )),
        None => Ok(()),
    };
    for (key, value) in table {
        check(key)?;
        match value {
            Value::Table(inner) => check_patterns(inner, pasted, key == "gate")?,
            Value::Array(items) if is_gate || key == "hide" => {
                items.iter().filter_map(Value::as_str).try_for_each(check)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    let before = text.bytes().take(offset);
    let line_number = before.filter(|byte| *byte == b'\n').count() + 1;
    let line = text.lines().nth(line_number - 1).unwrap_or_default();
    // Only the key is shown: a value may be a secret.
    let key = quoted(line.split('=').next().unwrap_or_default().trim());
    let mut message = format!("line {line_number}, at {key}: {}", error.message());
    let mut remedy = String::from(
        "write TOML: one `key = value` a line, with text in straight quotes, as in memory = \"512M\"",
    );
    // Text that is pasted from a web page often has a no-break space, which looks like a plain one.
    if let Some(invisible) = line.chars().find(|c| is_hidden(*c)) {
        let invisible = quoted(&invisible.to_string());
        message.push_str(&format!(
            "; the line has the invisible character {invisible}"
        ));
        remedy.insert_str(0, "replace that with a plain space or remove it, and ");
    }
    if let Some(quote) = line.chars().find(|c| CURLY_QUOTES.contains(c)) {
        message.push_str(&format!("; the line has the curly quote `{quote}`"));
    }
    Error::invalid(message, remedy).caused_by(Cause::ConfigSyntax { line: line_number })
}

/// Lower-cases keys at every depth, except the names that users chose.
fn lower_case_keys(table: Table, keys_are_names: bool) -> Result<Table, Error> {
    let mut folded = Table::new();
    for (key, value) in table {
        let key = if keys_are_names {
            key
        } else {
            key.to_ascii_lowercase()
        };
        let value = match value {
            Value::Table(inner) => Value::Table(lower_case_keys(
                inner,
                !keys_are_names && NAME_TABLES.contains(&key.as_str()),
            )?),
            other => other,
        };
        if folded.insert(key.clone(), value).is_some() {
            let message = format!(
                "the key {} is given twice, in different letter case",
                quoted(&key)
            );
            return Err(Error::invalid(message, "keep one of them"));
        }
    }
    Ok(folded)
}

/// Removes a section from the top-level table and reads it. A missing section gives the defaults.
pub(crate) fn take_section<T: DeserializeOwned + Default>(
    top: &mut Table,
    name: &str,
) -> Result<T, Error> {
    match top.remove(name) {
        Some(section) => read_keys(section, name),
        None => Ok(T::default()),
    }
}

/// Reads a table. `section` is its name, or empty for the top level.
pub(crate) fn read_keys<T: DeserializeOwned>(value: Value, section: &str) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let key = format!("{section}.{}", error.path());
        // The usual message quotes the value, which under `env` and `secrets` may be a secret.
        let cause = if key.split('.').any(|step| step == "env") {
            "expected a table of text, as in env = { NAME = \"value\" }".into()
        } else if is_value_in_secrets(section, error.path()) {
            "expected a table with host, and file or variable".into()
        } else {
            error
                .inner()
                .message()
                .replace("unknown field", "unknown key")
        };
        let key = key.trim_matches('.');
        // The Python package writes its keywords to a config file, which its caller never sees.
        let message = match PolicyOption::of_key(key.split('[').next().unwrap_or(key)) {
            Some(option) if Entrance::current().vocabulary() == Vocabulary::Keywords => {
                format!("{option}: {cause}")
            }
            _ => format!("{}: {cause}", quoted(key)),
        };
        Error::invalid(message, "correct or remove it")
    })
}

/// Whether the mistake at `path` is a value under `network.secrets`, and not a key that is unknown there.
fn is_value_in_secrets(section: &str, path: &serde_path_to_error::Path) -> bool {
    let mut keys = Vec::new();
    for segment in path {
        let Segment::Map { key } = segment else { break };
        keys.push(key.as_str());
    }
    let in_profile = match (section, &keys[..]) {
        ("", keys) | ("profiles", [_, keys @ ..]) => keys,
        _ => return false,
    };
    match in_profile {
        ["network", "secrets", _name, key, ..] => SECRET_KEYS.contains(key),
        ["network", "secrets", ..] => true,
        _ => false,
    }
}
