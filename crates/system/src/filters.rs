//! Reduces a file that no package shipped to what its format is for.

use crate::rules::FileFormat;
use crate::xml;

/// A setting that holds one of these, in any case, is dropped.
const SECRET_WORDS: [&str; 10] = [
    "password",
    "passwd",
    "passphrase",
    "pass:",
    "secret",
    "token",
    "apikey",
    "api_key",
    "pin-value",
    "private key",
];
/// So is one whose name has a word that ends in one of these, as `dbpass` does.
const SECRET_ENDINGS: [&str; 4] = ["pass", "pwd", "credential", "credentials"];
/// These count only as whole words in the name of an assignment.
const SECRET_NAMES: [&str; 5] = ["auth", "key", "pat", "psk", "pw"];
const PUBLIC_PEM_LABELS: [&str; 3] = ["CERTIFICATE", "TRUSTED CERTIFICATE", "X509 CRL"];
const JKS_MAGIC: &[u8] = b"\xfe\xed\xfe\xed";
/// The object identifiers that mark a private or secret key in a Java key store.
const KEY_MARKERS: [&[u8]; 4] = [
    // 1.3.6.1.4.1.42.2.17.1.1: a key in JKS.
    b"\x06\x0a\x2b\x06\x01\x04\x01\x2a\x02\x11\x01\x01",
    // 1.2.840.113549.1.12.10.1.{1,2,5}: PKCS #12's bags for a key, an encrypted key and a secret.
    b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x01",
    b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x02",
    b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x05",
];

/// What may be shown of a file, or `None` if it is not in this format.
pub(crate) fn filter(format: FileFormat, contents: &[u8]) -> Option<Vec<u8>> {
    match format {
        FileFormat::Certificates => certificates(contents),
        FileFormat::Settings => settings(contents, &[]).map(String::into_bytes),
        FileFormat::Commented(marks) => settings(contents, marks).map(String::into_bytes),
        FileFormat::Keys(keys) => {
            let kept = settings(contents, &[";"])?;
            let is_listed = |line: &&str| {
                line.split_once('=')
                    .is_some_and(|(key, _)| keys.contains(&key.trim()))
            };
            let listed: String = kept.split_inclusive('\n').filter(is_listed).collect();
            Some(listed.into_bytes())
        }
        FileFormat::Binary(magics) => {
            let is_in_format = magics.iter().any(|magic| contents.starts_with(magic));
            is_in_format.then(|| contents.to_vec())
        }
        FileFormat::Links => None,
    }
}

/// Whether a file plainly holds a private key or a URL with a password, as one from a private package may.
pub(crate) fn holds_credential(contents: &[u8]) -> bool {
    let text = String::from_utf8_lossy(contents);
    let is_comment = |line: &str| line.trim_start().starts_with(['#', ';', '%']);
    let has_url = |line: &str| !is_comment(line) && url_users(line).any(|user| user.contains(':'));
    text.contains("PRIVATE KEY-----") || (text.contains('@') && text.lines().any(has_url))
}

/// The part before the `@` of each URL that has one.
fn url_users(line: &str) -> impl Iterator<Item = &str> {
    line.split("://").skip(1).filter_map(|rest| {
        let ends_authority = |c: char| c.is_whitespace() || "/\"'<>".contains(c);
        let authority = rest.split(ends_authority).next().unwrap_or(rest);
        authority.rsplit_once('@').map(|(user, _)| user)
    })
}

fn certificates(contents: &[u8]) -> Option<Vec<u8>> {
    match contents {
        // In DER, a version 3 certificate.
        [0x30, 0x82, _, _, 0x30, 0x82, _, _, 0xa0, 3, 2, 1, 2, ..] => Some(contents.to_vec()),
        // In DER, a PKCS #12 store.
        [0x30, 0x82, _, _, 2, 1, 3, ..] | [0x30, 0x83, _, _, _, 2, 1, 3, ..] => key_store(contents),
        _ if contents.starts_with(JKS_MAGIC) => key_store(contents),
        _ => public_pem_blocks(&String::from_utf8_lossy(contents)),
    }
}

fn key_store(contents: &[u8]) -> Option<Vec<u8>> {
    let has_key = KEY_MARKERS
        .iter()
        .any(|marker| memchr::memmem::find(contents, marker).is_some());
    (!has_key).then(|| contents.to_vec())
}

/// A server's key is often kept in one file with its certificate.
fn public_pem_blocks(text: &str) -> Option<Vec<u8>> {
    let mut kept = String::new();
    for block in text.split("-----BEGIN ").skip(1) {
        let Some((label, rest)) = block.split_once("-----") else {
            continue;
        };
        let end = format!("-----END {label}-----");
        if PUBLIC_PEM_LABELS.contains(&label)
            && let Some((body, _)) = rest.split_once(&end)
        {
            kept += &format!("-----BEGIN {label}-----{body}{end}\n");
        }
    }
    (!kept.is_empty()).then(|| kept.into_bytes())
}

/// Drops the comments, and each setting that names a secret. `marks` begin a comment, as `#` does.
fn settings(contents: &[u8], marks: &[&str]) -> Option<String> {
    let text = String::from_utf8_lossy(contents);
    if text.contains('\0') || text.contains("PRIVATE KEY-----") {
        return None;
    }
    let start = text.trim_start_matches('\u{feff}').trim_start();
    if start.starts_with('<') && !start.starts_with("<?php") {
        return xml::without_secrets(&text, names_secret);
    }
    let mut kept = String::new();
    let mut setting = String::new();
    let mut is_secret = false;
    let mut is_in_block_comment = false;
    for line in text.lines() {
        if is_in_block_comment {
            is_in_block_comment = !line.contains("*/");
            continue;
        }
        let (code, comment) = split_comment(line, marks);
        is_in_block_comment = comment.starts_with("/*") && !comment.contains("*/");
        if code.is_empty() && !comment.is_empty() {
            continue;
        }
        // A comment may be all that tells what the value beside it is.
        is_secret |= names_secret(line);
        setting += code;
        setting.push('\n');
        // A backslash continues the setting on the next line.
        if !line.ends_with('\\') {
            if !is_secret {
                kept += &setting;
            }
            setting.clear();
            is_secret = false;
        }
    }
    Some(kept)
}

/// A comment begins at the start of a line or after white space.
fn split_comment<'a>(line: &'a str, marks: &[&str]) -> (&'a str, &'a str) {
    if line.trim_start().starts_with(';') {
        return ("", line);
    }
    let starts_comment = |at: &usize| {
        let (before, rest) = line.split_at(*at);
        let has_mark = rest.starts_with('#') || marks.iter().any(|mark| rest.starts_with(mark));
        has_mark && (before.is_empty() || before.ends_with(char::is_whitespace))
    };
    match line.char_indices().map(|(at, _)| at).find(starts_comment) {
        Some(at) => (line[..at].trim_end(), &line[at..]),
        None => (line, ""),
    }
}

fn names_secret(setting: &str) -> bool {
    let setting = setting.trim().to_ascii_lowercase();
    // Without its heading, a section's settings would join the section before it.
    if setting.starts_with('[') && setting.ends_with(']') {
        return false;
    }
    let key = setting.split('=').next().unwrap_or_default();
    let is_assignment = key.len() < setting.len();
    let is_secret_name = |word: &str| {
        word == "pin"
            || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending))
            || (is_assignment && SECRET_NAMES.contains(&word))
    };
    key.split(|c: char| !c.is_ascii_alphanumeric())
        .any(is_secret_name)
        || SECRET_WORDS.iter().any(|word| setting.contains(word))
        || url_users(&setting).next().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(format: FileFormat, text: &str) -> Option<String> {
        filter(format, text.as_bytes()).map(|kept| String::from_utf8(kept).unwrap())
    }

    #[test]
    fn only_the_certificates_of_a_pem_file_are_kept() {
        let block = |label| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
        let certificate = block("CERTIFICATE");
        let key = block("EC PRIVATE KEY");
        let both = format!("a note\n{key}{certificate}{key}");
        assert_eq!(filtered(FileFormat::Certificates, &both), Some(certificate));
        assert_eq!(filtered(FileFormat::Certificates, &key), None);
    }

    #[test]
    fn a_key_store_with_a_key_is_dropped() {
        assert!(filter(FileFormat::Certificates, JKS_MAGIC).is_some());
        let with_key = [JKS_MAGIC, KEY_MARKERS[0]].concat();
        assert_eq!(filter(FileFormat::Certificates, &with_key), None);
    }

    #[test]
    fn settings_lose_comments_and_secrets() {
        let text = "# a\n[token]\nb = 1,\\\n 2\nproxyPassword = \\\n c\nPIN = 1\nmapping = 1\nu = http://a:b@c/\n";
        let kept = "[token]\nb = 1,\\\n 2\nmapping = 1\n";
        assert_eq!(filtered(FileFormat::Settings, text).unwrap(), kept);
        let xml = "<a><!-- one\ntwo --><b/></a>\n";
        assert_eq!(
            filtered(FileFormat::Settings, xml).unwrap(),
            "<a><b/></a>\n"
        );
    }

    #[test]
    fn each_format_loses_its_own_comments_and_secrets() {
        let declared = "<!DOCTYPE m [\n<!ATTLIST m name NMTOKEN #IMPLIED>\n]>\n<m/>\n";
        let cases = [
            ("/etc/ImageMagick-6/policy.xml", declared, declared),
            (
                "/etc/ImageMagick-6/policy.xml",
                "<m><policy name=\"shared-secret\"\n value=\"a>b\"/><p><n>password</n>\n<v>c</v></p><policy name=\"d\"/></m>",
                "<m><policy name=\"d\"/></m>",
            ),
            (
                "/etc/R/Renviron.site",
                "R_GITHUB_PAT=a\nR_DB_PWD=b\nR_LIBS_X=c\nR_BROWSER=https://d@host/\nR_LIBS=/e\n",
                "R_LIBS=/e\n",
            ),
            (
                "/etc/texmf/web2c/texmf.cnf",
                "% a\nb = 1 % c\nd = 2 # e\n",
                "b = 1\nd = 2\n",
            ),
            (
                "/etc/java/java.policy",
                "/* a\nb */\ngrant { // c\n};\n",
                "grant {\n};\n",
            ),
            (
                "/etc/php/php.ini",
                "memory_limit = 1G ; a\n",
                "memory_limit = 1G\n",
            ),
        ];
        for (path, text, kept) in cases {
            let format = crate::rules::format_of(path.as_ref()).unwrap();
            assert_eq!(filtered(format, text).unwrap(), kept);
        }
    }

    #[test]
    fn an_example_in_a_comment_is_no_credential() {
        assert!(holds_credential(b"index = https://me:word@example.test/\n"));
        assert!(!holds_credential(b"# https://me:word@example.test/\n"));
        assert!(!holds_credential(b"https://example.test:1/a@b\n"));
    }
}
