//! Reads and writes git's config files, by the grammar in git-config(1).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

pub(crate) const MAX_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GitSetting {
    /// In lower case, as is `name`.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
    /// A name with no value means true.
    pub value: Option<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct GitConfig {
    pub settings: Vec<GitSetting>,
    /// The text after the last setting is not understood.
    pub is_malformed: bool,
}

impl GitSetting {
    /// `key` is `section.name` or `section.*.name`. A name of `*` stands for any.
    pub fn is(&self, key: &str) -> bool {
        let Some((section, rest)) = key.split_once('.') else {
            return false;
        };
        let name = rest.strip_prefix("*.");
        section == self.section
            && name.is_some() == self.subsection.is_some()
            && ["*", &*self.name].contains(&name.unwrap_or(rest))
    }

    pub fn text(&self) -> &OsStr {
        OsStr::from_bytes(self.value.as_deref().unwrap_or_default())
    }
}

impl GitConfig {
    pub fn parse(bytes: &[u8]) -> Self {
        let mut parser = GitConfigParser {
            rest: bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes),
        };
        let mut settings = Vec::new();
        // git's own keys end at a NUL, so it would read such a file differently.
        let is_malformed = parser.read_all(&mut settings).is_none() || bytes.contains(&0);
        Self {
            settings,
            is_malformed,
        }
    }

    pub fn last(&self, key: &str) -> Option<&OsStr> {
        self.settings
            .iter()
            .rfind(|setting| setting.is(key))
            .map(GitSetting::text)
    }
}

/// A file that holds just these settings.
pub(crate) fn write<'a>(settings: impl IntoIterator<Item = &'a GitSetting>) -> Vec<u8> {
    let mut text = Vec::new();
    let mut open_section = None;
    for setting in settings {
        let section = Some((&setting.section, &setting.subsection));
        if open_section != section {
            text.extend(format!("[{}", setting.section).bytes());
            if let Some(subsection) = &setting.subsection {
                text.push(b' ');
                push_quoted(&mut text, subsection);
            }
            text.extend(b"]\n");
            open_section = section;
        }
        text.extend(format!("\t{}", setting.name).bytes());
        if let Some(value) = &setting.value {
            text.extend(b" = ");
            push_quoted(&mut text, value);
        }
        text.push(b'\n');
    }
    text
}

fn push_quoted(text: &mut Vec<u8>, word: &[u8]) {
    text.push(b'"');
    for byte in word {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', *byte]),
            b'\n' => text.extend(b"\\n"),
            _ => text.push(*byte),
        }
    }
    text.push(b'"');
}

/// Each method returns `None` where git would report a bad line.
struct GitConfigParser<'a> {
    rest: &'a [u8],
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

impl GitConfigParser<'_> {
    /// CRLF, and the end of the text, read as a newline.
    fn next(&mut self) -> u8 {
        let (byte, rest) = match self.rest {
            [b'\r', b'\n', rest @ ..] => (b'\n', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => (b'\n', self.rest),
        };
        self.rest = rest;
        byte
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> String {
        let length = self.rest.iter().take_while(|byte| wanted(**byte)).count();
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        String::from_utf8_lossy(taken).to_ascii_lowercase()
    }

    fn skip_line(&mut self) {
        while self.next() != b'\n' {}
    }

    fn read_all(&mut self, settings: &mut Vec<GitSetting>) -> Option<()> {
        let mut header = (String::new(), None);
        while let Some(first) = self.rest.first() {
            match first {
                b'#' | b';' => self.skip_line(),
                b'[' => header = self.header()?,
                b' ' | b'\t' | b'\r' | b'\n' => self.rest = &self.rest[1..],
                letter if letter.is_ascii_alphabetic() => {
                    let (section, subsection) = header.clone();
                    let name = self.take_while(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
                    self.take_while(|byte| byte == b' ' || byte == b'\t');
                    let value = match self.next() {
                        b'\n' => None,
                        b'=' => Some(self.value()?),
                        _ => return None,
                    };
                    settings.push(GitSetting {
                        section,
                        subsection,
                        name,
                        value,
                    });
                }
                _ => return None,
            }
        }
        Some(())
    }

    fn header(&mut self) -> Option<(String, Option<Vec<u8>>)> {
        self.next();
        let name =
            self.take_while(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'.');
        let has_blank = !self.take_while(is_blank).is_empty();
        match (self.next(), name.split_once('.')) {
            (b']', None) if !has_blank => Some((name, None)),
            // The older way to write a subsection.
            (b']', Some((section, subsection))) if !has_blank => {
                Some((section.into(), Some(subsection.into())))
            }
            (b'"', None) if has_blank => Some((name, Some(self.subsection()?))),
            (b'"', Some((section, start))) if has_blank => Some((
                section.into(),
                Some([start.as_bytes(), b".", &self.subsection()?].concat()),
            )),
            _ => None,
        }
    }

    fn subsection(&mut self) -> Option<Vec<u8>> {
        let mut subsection = Vec::new();
        loop {
            let byte = match self.next() {
                b'"' => return (self.next() == b']').then_some(subsection),
                b'\\' => self.next(),
                byte => byte,
            };
            if byte == b'\n' {
                return None;
            }
            subsection.push(byte);
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let mut value = Vec::new();
        // Blanks count only inside the value, so they wait here for what follows them.
        let mut blanks = Vec::new();
        let mut is_quoted = false;
        loop {
            let byte = self.next();
            match byte {
                b'\n' => return (!is_quoted).then_some(value),
                b'#' | b';' if !is_quoted => {
                    self.skip_line();
                    return Some(value);
                }
                _ if is_blank(byte) && !is_quoted => {
                    if !value.is_empty() {
                        blanks.push(byte);
                    }
                    continue;
                }
                _ => value.append(&mut blanks),
            }
            match byte {
                b'"' => is_quoted = !is_quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    escaped @ (b'\\' | b'"') => value.push(escaped),
                    _ => return None,
                },
                _ => value.push(byte),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value_of(text: &str, key: &str) -> Option<String> {
        let config = GitConfig::parse(text.as_bytes());
        assert!(!config.is_malformed, "{text}");
        config
            .last(key)
            .map(|value| value.to_string_lossy().into_owned())
    }

    #[test]
    fn every_way_to_write_a_setting_is_read() {
        for text in [
            "[core]\n\tfsmonitor = a b\n",
            "\u{feff}[CORE]\r\nFSMonitor=a b  \r\n",
            "[user] [core] fsmonitor = \"a b\" # note",
            "[user]\nname = x ; \\\n[core]\nfsmonitor = a \\\nb",
        ] {
            assert_eq!(
                value_of(text, "core.fsmonitor").as_deref(),
                Some("a b"),
                "{text}"
            );
        }
        assert_eq!(
            value_of("[filter.x \"y\"]\nclean = a", "filter.*.clean").as_deref(),
            Some("a")
        );
        assert_eq!(
            value_of("[filter.x]\nclean = a", "filter.*.clean").as_deref(),
            Some("a")
        );
    }

    #[test]
    fn a_continued_line_is_no_setting() {
        assert_eq!(
            value_of("[user]\nname = x\\\n[core] fsmonitor = a", "core.fsmonitor"),
            None
        );
    }

    #[test]
    fn what_git_refuses_is_malformed() {
        for text in [
            "[core",
            "[a \"b]",
            "[a]\nb = \"c",
            "[a]\nb c",
            "[a]\nb = \\q",
            "[a \"b\0\"]",
        ] {
            assert!(GitConfig::parse(text.as_bytes()).is_malformed, "{text}");
        }
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let config =
            GitConfig::parse(b"[a \"b\\\"]\\\\\"]\nc = \" x\\n[core]\\\\\"\nd\n[e]\nf = 1");
        assert_eq!(config.settings.len(), 3);
        assert_eq!(
            GitConfig::parse(&write(&config.settings)).settings,
            config.settings
        );
    }
}
