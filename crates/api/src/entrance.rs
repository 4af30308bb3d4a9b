//! The entrance that a caller came through, and what each of the policy's options is called there.

use std::fmt;
use std::sync::OnceLock;

use crate::names::named_enum;
use crate::text::{shell_word, visible};

named_enum! {
    /// How this process is used. That decides the words of its notes and remedies.
    Entrance, "entrance" {
        CommandLine = "command-line",
        /// `shutfast mcp`. A model reads the notes, and its operator gives the flags.
        Mcp = "mcp",
        /// A private server whose policy is the keywords of a Python call.
        Python = "python",
        /// The same, behind an adapter that shows the notes to a model.
        PythonAdapter = "python-adapter",
        /// A private server whose policy is a Python call's `config_file`.
        PythonConfig = "python-config",
        Server = "server",
    }
}

static CURRENT: OnceLock<Entrance> = OnceLock::new();

/// The language in which an operator states a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vocabulary {
    Flags,
    Keywords,
    ConfigKeys,
}

impl Entrance {
    /// A process has one entrance for its whole life, so only the first call counts.
    pub fn set_for_process(self) {
        CURRENT.get_or_init(|| self);
    }

    /// The default is the entrance that is told least about the host.
    pub fn current() -> Self {
        CURRENT.get().copied().unwrap_or(Self::Server)
    }

    pub fn vocabulary(self) -> Vocabulary {
        match self {
            Self::CommandLine | Self::Mcp => Vocabulary::Flags,
            Self::Python | Self::PythonAdapter => Vocabulary::Keywords,
            Self::PythonConfig | Self::Server => Vocabulary::ConfigKeys,
        }
    }

    /// Whether the reader sets the policy. Any other reader must learn nothing of the host's files.
    pub fn is_operator(self) -> bool {
        matches!(self, Self::CommandLine | Self::Python | Self::PythonConfig)
    }
}

/// A change of policy, as an order to the operator or as information for anyone else.
pub fn policy_advice(action: impl fmt::Display) -> String {
    match Entrance::current().is_operator() {
        true => action.to_string(),
        false => format!("the operator can {action}"),
    }
}

/// What an option takes.
#[derive(Clone, Copy, PartialEq)]
enum OptionShape {
    One,
    List,
    /// Each value is `NAME=VALUE`.
    Table,
}

macro_rules! policy_options {
    ($($variant:ident: $shape:ident, $flag:expr, $keyword:expr, $key:literal;)+) => {
        /// An option of the policy. It is displayed by the name that it has at this process's entrance.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum PolicyOption { $($variant,)+ }

        impl PolicyOption {
            /// The option that a config file's key sets.
            pub fn of_key(key: &str) -> Option<Self> {
                match key {
                    $($key => Some(Self::$variant),)+
                    _ => None,
                }
            }

            fn shape(self) -> OptionShape {
                match self { $(Self::$variant => OptionShape::$shape,)+ }
            }

            /// An option that a vocabulary lacks is set in a config file.
            fn name_in(self, vocabulary: Vocabulary) -> (Vocabulary, &'static str) {
                let (flag, keyword, key) = match self { $(Self::$variant => ($flag, $keyword, $key),)+ };
                match (vocabulary, flag, keyword) {
                    (Vocabulary::Flags, Some(name), _) | (Vocabulary::Keywords, _, Some(name)) => (vocabulary, name),
                    _ => (Vocabulary::ConfigKeys, key),
                }
            }
        }
    };
}

policy_options! {
    Workspace: One, Some("--workspace"), Some("workspace"), "filesystem.workspace";
    Read: List, Some("--read"), Some("read"), "filesystem.read";
    Write: List, Some("--write"), Some("write"), "filesystem.write";
    Hide: List, Some("--hide"), Some("hide"), "filesystem.hide";
    Review: One, Some("--review"), Some("review"), "filesystem.review";
    Env: Table, Some("--env"), Some("env"), "env";
    Python: One, Some("--python"), Some("python"), "python.interpreter";
    Preload: List, Some("--preload"), Some("preload"), "python.preload";
    AllowHost: List, Some("--allow-host"), Some("allow_hosts"), "network.allow";
    Timeout: One, Some("--timeout"), Some("timeout"), "limits.timeout";
    Memory: One, Some("--memory"), Some("memory"), "limits.memory";
    Pids: One, Some("--pids"), Some("pids"), "limits.pids";
    Disk: One, Some("--disk"), Some("disk"), "limits.disk";
    Output: One, Some("--output-limit"), Some("output_limit"), "limits.output";
    Cpus: One, Some("--cpus"), Some("cpus"), "limits.cpus";
    CpuTime: One, Some("--cpu-time"), Some("cpu_time"), "limits.cpu_time";
    Backend: One, Some("--backend"), Some("backend"), "backend";
    Image: One, Some("--image"), None, "image";
    Waive: List, Some("--waive"), Some("waive"), "waive";
}

impl PolicyOption {
    /// The option with one value, ready to be pasted.
    pub fn set_to(self, value: impl ToString) -> String {
        self.set_to_all([value])
    }

    pub fn set_to_all<T: ToString>(self, values: impl IntoIterator<Item = T>) -> String {
        let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
        self.written_in(Entrance::current().vocabulary(), &values)
    }

    /// Joins options that must be given together.
    pub fn together(options: &[String]) -> String {
        options.join(match Entrance::current().vocabulary() {
            Vocabulary::Flags => " ",
            Vocabulary::Keywords => ", ",
            Vocabulary::ConfigKeys => " and ",
        })
    }

    fn written_in(self, vocabulary: Vocabulary, values: &[String]) -> String {
        let (vocabulary, name) = self.name_in(vocabulary);
        let written = match vocabulary {
            Vocabulary::Flags => {
                let flag = |value: &String| format!("{name} {}", shell_word(value));
                values.iter().map(flag).collect::<Vec<_>>().join(" ")
            }
            Vocabulary::Keywords => format!("{name}={}", self.literal(values, ": ")),
            Vocabulary::ConfigKeys => format!("`{name} = {}`", self.literal(values, " = ")),
        };
        visible(&written).replace('\n', "\\n")
    }

    /// Python and TOML write these alike, but for the `separator` in a table.
    fn literal(self, values: &[String], separator: &str) -> String {
        let string =
            |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
        let item = |value: &String| match value.split_once('=') {
            Some((name, value)) if self.shape() == OptionShape::Table => {
                format!("{}{separator}{}", string(name), string(value))
            }
            _ => string(value),
        };
        let items = values.iter().map(item).collect::<Vec<_>>().join(", ");
        match self.shape() {
            OptionShape::One => items,
            OptionShape::List => format!("[{items}]"),
            OptionShape::Table => format!("{{{items}}}"),
        }
    }
}

impl fmt::Display for PolicyOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name_in(Entrance::current().vocabulary()) {
            (Vocabulary::Flags, name) => f.write_str(name),
            (Vocabulary::Keywords, name) => write!(f, "`{name}=`"),
            (Vocabulary::ConfigKeys, name) => write!(f, "`{name}`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(option: PolicyOption, values: &[&str]) -> [String; 3] {
        let values: Vec<_> = values.iter().map(ToString::to_string).collect();
        [
            Vocabulary::Flags,
            Vocabulary::Keywords,
            Vocabulary::ConfigKeys,
        ]
        .map(|vocabulary| option.written_in(vocabulary, &values))
    }

    #[test]
    fn values_stay_text_in_every_vocabulary() {
        assert_eq!(
            written(PolicyOption::Read, &["/a", "/$(b) \"c\""]),
            [
                r#"--read /a --read '/$(b) "c"'"#,
                r#"read=["/a", "/$(b) \"c\""]"#,
                r#"`filesystem.read = ["/a", "/$(b) \"c\""]`"#,
            ]
        );
        assert_eq!(
            written(PolicyOption::Env, &["A=b=c"]),
            [
                "--env A=b=c",
                r#"env={"A": "b=c"}"#,
                r#"`env = {"A" = "b=c"}`"#
            ]
        );
    }

    #[test]
    fn an_option_with_no_keyword_is_given_as_its_key() {
        assert_eq!(written(PolicyOption::Image, &["x"])[1], "`image = \"x\"`");
    }
}
