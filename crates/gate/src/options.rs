//! The options of a program that runs another, read as getopt would.

use crate::word::{EXPANSION_MARK, Word};

/// No real cluster of short options is longer, and each letter costs memory.
const MAX_CLUSTER_LETTERS: usize = 32;

/// The options at the front of a command's arguments.
pub struct ParsedOptions<'a> {
    given: Vec<GivenOption<'a>>,
    /// The arguments after the options.
    pub rest: &'a [Word],
    /// An expansion could change where the options end.
    pub is_uncertain: bool,
}

struct GivenOption<'a> {
    /// The name, with its dashes.
    name: String,
    /// The value, or an empty string.
    value: &'a str,
}

impl<'a> ParsedOptions<'a> {
    /// Reads the options. `short` holds the letters that take a value, and `long` the names, between spaces.
    pub fn read(program: &str, short: &str, long: &str, arguments: &'a [Word]) -> Self {
        let mut options = Self {
            given: Vec::new(),
            rest: arguments,
            is_uncertain: false,
        };
        while let [word, after @ ..] = options.rest
            && word.text.starts_with('-')
            && (word.text != "-" || program == "env")
        {
            options.rest = after;
            if word.text == "--" {
                break;
            }
            let wants_value = match word.text.strip_prefix("--") {
                Some(option) => options.read_long(option, long),
                None => options.read_cluster(program, &word.text, short),
            };
            if word.may_be_several_words() || options.last_name().contains(EXPANSION_MARK) {
                options.is_uncertain = true;
            }
            if wants_value {
                options.read_value();
            }
            // The string that `env -S` splits may hold more options, so the rest must be read after it.
            let name = options.last_name();
            if program == "env" && (name == "-S" || name.starts_with("--s")) {
                break;
            }
        }
        options
    }

    /// Reads a long option without its dashes, and returns whether the next word is its value.
    fn read_long(&mut self, option: &'a str, valued: &str) -> bool {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        self.given.push(GivenOption {
            name: format!("--{name}"),
            value,
        });
        name == option && valued.split(' ').any(|full| full.starts_with(name))
    }

    /// Reads a word such as `-abc`, and returns whether the next word is its last option's value.
    fn read_cluster(&mut self, program: &str, cluster: &'a str, valued: &str) -> bool {
        // These letters take a value only when it is attached.
        let optionally_valued = if program == "xargs" { "eil" } else { "" };
        let mut first_letters = cluster.chars().take(MAX_CLUSTER_LETTERS);
        if cluster.len() > MAX_CLUSTER_LETTERS && !first_letters.any(|c| valued.contains(c)) {
            self.is_uncertain = true;
        }
        for (at, letter) in cluster.char_indices().skip(1).take(MAX_CLUSTER_LETTERS) {
            let takes_value = valued.contains(letter) || optionally_valued.contains(letter);
            let value = if takes_value { &cluster[at + 1..] } else { "" };
            self.given.push(GivenOption {
                name: format!("-{letter}"),
                value,
            });
            self.is_uncertain |= letter == EXPANSION_MARK;
            if takes_value {
                // An empty expansion would make the next word the value.
                self.is_uncertain |=
                    !value.is_empty() && value.chars().all(|c| c == EXPANSION_MARK);
                return value.is_empty() && valued.contains(letter);
            }
        }
        false
    }

    /// Takes the next word as the last option's value.
    fn read_value(&mut self) {
        if let [value, after @ ..] = self.rest
            && let Some(last) = self.given.last_mut()
        {
            last.value = &value.text;
            self.rest = after;
            self.is_uncertain |= value.may_be_several_words();
        }
    }

    fn last_name(&self) -> &str {
        self.given.last().map_or("", |option| &option.name)
    }

    /// The last value of any of these options. Long ones may be abbreviated.
    pub fn get(&self, names: &[&str]) -> Option<&'a str> {
        let spells =
            |given: &str, name: &str| given == name || (given.len() > 2 && name.starts_with(given));
        let is_wanted = |option: &&GivenOption| names.iter().any(|name| spells(&option.name, name));
        self.given
            .iter()
            .rfind(is_wanted)
            .map(|option| option.value)
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.get(names).is_some()
    }
}
