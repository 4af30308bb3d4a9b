//! What a named shell keeps, and how that is read from the file that bash wrote. The file is hostile input.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use parking_lot::Mutex;
use shutfast_api::{Code, Error, Size};

/// The most that bash may write of one shell.
pub(super) const MAX_STATE_BYTES: usize = 1 << 20;
/// The most memory that all the shells of one sandbox may take on the host.
const MAX_TOTAL_BYTES: usize = 1 << 20;
/// About what a definition costs beyond its text.
const DEFINITION_OVERHEAD_BYTES: usize = 128;

/// The options of `set -o` and of `shopt` that are kept. Others change how code is read, or belong to one script.
const KEPT_SET_OPTIONS: &str = "allexport errexit noclobber noglob nounset pipefail xtrace";
const KEPT_SHOPT_OPTIONS: &str =
    "dotglob extglob failglob globstar nocaseglob nocasematch nullglob";
/// Bash sets these itself, or changes how it reads code by them. So it does with every `BASH_*`.
const OWN_VARIABLES: &str = "_ BASH BASHOPTS BASHPID COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID \
                             FUNCNAME GROUPS HISTCMD IFS LINENO OPTERR OPTIND PIPESTATUS POSIXLY_CORRECT PPID PS4 \
                             PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID";
/// Bash gives these a value if the environment has none, so they are kept only if they are exported.
const DEFAULTED_VARIABLES: &str = "HOSTNAME HOSTTYPE MACHTYPE OSTYPE SHELL TERM";
/// The script's own variables and functions begin so.
pub(super) const OWN_PREFIX: &str = "__shutfast_";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ShellDefinition {
    Variable {
        name: String,
        /// The letters of `declare`'s options.
        attributes: String,
        /// As in `NAME="value"`. It is empty for a variable that is declared with no value.
        assignment: Vec<u8>,
    },
    /// A variable of the sandbox's environment that the shell has removed.
    Unset { name: String },
    Function {
        name: String,
        is_exported: bool,
        code: Vec<u8>,
    },
}

impl ShellDefinition {
    pub fn name(&self) -> &str {
        let (Self::Variable { name, .. } | Self::Unset { name } | Self::Function { name, .. }) =
            self;
        name
    }

    pub fn variable(&self) -> Option<&str> {
        (!matches!(self, Self::Function { .. })).then(|| self.name())
    }

    /// The part that bash reads as code.
    pub fn code(&self) -> &[u8] {
        match self {
            Self::Variable { assignment, .. } => assignment,
            Self::Unset { .. } => &[],
            Self::Function { code, .. } => code,
        }
    }

    /// Whether it is an integer, or a reference to another variable.
    pub fn is_evaluated(&self) -> bool {
        matches!(self, Self::Variable { attributes, .. } if attributes.contains(['i', 'n']))
    }

    /// Reads what `declare -p` prints.
    fn parse_variable(record: &[u8]) -> Option<Self> {
        let (attributes, rest) = split_word(record.strip_prefix(b"declare -")?)?;
        let rest = rest.strip_suffix(b"\n")?;
        let name = rest.split(|byte| *byte == b'=').next()?;
        let name = str::from_utf8(name).ok().filter(|name| is_name(name))?;
        let assignment = if rest.len() > name.len() { rest } else { &[] };
        Some(Self::Variable {
            name: name.into(),
            attributes: attributes
                .chars()
                .filter(|c| "aAilnrux".contains(*c))
                .collect(),
            assignment: assignment.into(),
        })
    }

    /// Reads a line of `declare -F`, and then what `declare -f` prints.
    fn parse_function(record: &[u8]) -> Option<Self> {
        let (attributes, rest) = split_word(record.strip_prefix(b"declare -f")?)?;
        let line_end = memchr::memchr(b'\n', rest)?;
        Some(Self::Function {
            name: str::from_utf8(&rest[..line_end]).ok()?.into(),
            is_exported: attributes.contains('x'),
            code: rest[line_end + 1..].into(),
        })
    }

    /// False if a new bash in this environment would have it so anyway, or must set it itself.
    fn is_worth_keeping(&self, base_env: &BTreeMap<String, String>) -> bool {
        let name = self.name();
        if name.starts_with(OWN_PREFIX) {
            return false;
        }
        if self.variable().is_some() && (name.starts_with("BASH_") || is_in(OWN_VARIABLES, name)) {
            return false;
        }
        let Self::Variable { attributes, .. } = self else {
            return true;
        };
        match base_env.get(name) {
            Some(value) => attributes != "x" || self.code() != printed(name, value).as_bytes(),
            None => attributes.contains('x') || !is_in(DEFAULTED_VARIABLES, name),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct ShellState {
    /// `None` for a new shell, which starts where any run would.
    pub folder: Option<Vec<u8>>,
    pub umask: Option<u32>,
    pub set_options: Vec<&'static str>,
    pub shopt_options: Vec<&'static str>,
    /// How the shell differs from a new bash.
    pub definitions: Vec<ShellDefinition>,
}

impl ShellState {
    /// `None` unless the dump is whole. Its records end in NUL: the options of `set` and of `shopt`, the folder,
    /// the umask, and then one for each variable and function. `end_mark` follows them.
    pub fn parse(dump: &[u8], end_mark: &str, base_env: &BTreeMap<String, String>) -> Option<Self> {
        let mut records = dump.split(|byte| *byte == 0);
        if records.next_back()? != end_mark.as_bytes() {
            return None;
        }
        let set_options = kept_options(KEPT_SET_OPTIONS, records.next()?);
        let shopt_options = kept_options(KEPT_SHOPT_OPTIONS, records.next()?);
        let folder = records.next()?.strip_suffix(b"\n");
        let umask = str::from_utf8(records.next()?).ok()?.trim_end();

        let mut definitions: Vec<_> = records
            .filter_map(|record| {
                ShellDefinition::parse_function(record)
                    .or_else(|| ShellDefinition::parse_variable(record))
            })
            .collect();
        let present: BTreeSet<_> = definitions
            .iter()
            .filter_map(ShellDefinition::variable)
            .collect();
        let removed: Vec<_> = base_env
            .keys()
            .filter(|name| is_name(name) && !present.contains(name.as_str()))
            .map(|name| ShellDefinition::Unset { name: name.clone() })
            .collect();
        definitions.extend(removed);
        definitions.retain(|definition| definition.is_worth_keeping(base_env));
        definitions.shrink_to_fit();
        Some(Self {
            folder: folder.map(Vec::from),
            umask: u32::from_str_radix(umask, 8).ok(),
            set_options,
            shopt_options,
            definitions,
        })
    }

    fn cost(&self) -> usize {
        let cost = |each: &ShellDefinition| {
            each.name().len() + each.code().len() + DEFINITION_OVERHEAD_BYTES
        };
        self.folder.as_ref().map_or(0, Vec::len) + self.definitions.iter().map(cost).sum::<usize>()
    }
}

/// The named shells of one sandbox. They outlast its instances.
#[derive(Default)]
pub struct ShellStates(Mutex<HashMap<String, ShellState>>);

impl ShellStates {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn remove(&self, name: &str) {
        self.0.lock().remove(name);
    }

    pub(super) fn get(&self, name: &str) -> ShellState {
        self.0.lock().get(name).cloned().unwrap_or_default()
    }

    pub(super) fn replace(&self, name: &str, state: ShellState) -> Result<(), Error> {
        let mut shells = self.0.lock();
        let others = shells.iter().filter(|(each, _)| *each != name);
        if others.map(|(_, other)| other.cost()).sum::<usize>() + state.cost() > MAX_TOTAL_BYTES {
            let limit = Size(MAX_TOTAL_BYTES as u64);
            let message = format!("the sandbox's shells together would hold over {limit}");
            return Err(Error::new(Code::TooLarge, message, "unset some variables"));
        }
        shells.insert(name.into(), state);
        Ok(())
    }
}

fn is_in(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|each| each == word)
}

fn is_name(text: &str) -> bool {
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_part)
}

/// The text before the first space, and the bytes after it.
fn split_word(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let space = memchr::memchr(b' ', bytes)?;
    Some((str::from_utf8(&bytes[..space]).ok()?, &bytes[space + 1..]))
}

/// Those of `kept` that are in a list such as `$SHELLOPTS`.
fn kept_options(kept: &'static str, list: &[u8]) -> Vec<&'static str> {
    let is_on = |option: &&str| {
        list.split(|byte| *byte == b':')
            .any(|each| each == option.as_bytes())
    };
    kept.split_whitespace().filter(is_on).collect()
}

/// An assignment as `declare -p` prints it, if the value has no control character.
fn printed(name: &str, value: &str) -> String {
    let mut text = format!("{name}=\"");
    for c in value.chars() {
        if "\"$`\\".contains(c) {
            text.push('\\');
        }
        text.push(c);
    }
    text + "\""
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(records: &[&str]) -> Option<ShellState> {
        let base_env =
            [("HOME", "/$h"), ("LANG", "C")].map(|(name, value)| (name.into(), value.into()));
        let head = [
            "errexit:keyword",
            "extglob:expand_aliases",
            "/a b\n",
            "0027\n",
        ];
        let dump = [&head, records].concat().join("\0");
        ShellState::parse(dump.as_bytes(), "end 7", &base_env.into())
    }

    #[test]
    fn only_what_differs_from_a_new_bash_is_kept() {
        let state = parse(&[
            "declare -x HOME=\"/\\$h\"\n",
            "declare -- TERM=\"dumb\"\n",
            "declare -i RANDOM=\"4\"\n",
            "declare -A BASH_CMDS=()\n",
            "declare -- a;b=\"1\"\n",
            "declare -rx a=\"1\"\n",
            "declare -fx f\nf () { :; }\n",
            "end 7",
        ]);
        let state = state.unwrap();
        let names: Vec<_> = state
            .definitions
            .iter()
            .map(ShellDefinition::name)
            .collect();
        assert_eq!(names, ["a", "f", "LANG"]);
        assert_eq!(state.folder.unwrap(), b"/a b");
        assert_eq!(state.umask, Some(0o27));
        assert_eq!(state.set_options, ["errexit"]);
        assert_eq!(state.shopt_options, ["extglob"]);
    }

    #[test]
    fn a_dump_that_is_cut_short_or_is_an_earlier_runs_is_not_read() {
        assert!(parse(&["declare -- a=\"1\"\n"]).is_none());
        assert!(parse(&["end 6"]).is_none());
    }
}
