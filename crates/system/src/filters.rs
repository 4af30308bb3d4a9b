//! Reduces a file that no package shipped to what its format is for.

use crate::rules::FileFormat;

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
        FileFormat::Settings => settings(contents),
        FileFormat::Keys(keys) => {
            let kept = settings(contents)?;
            let lines = kept.split_inclusive(|byte| *byte == b'\n');
            let is_listed = |line: &&[u8]| keys.iter().any(|key| line.starts_with(key.as_bytes()));
            Some(lines.filter(is_listed).collect::<Vec<_>>().concat())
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
    let has_url = |line: &str| !is_comment(line) && has_url_with_password(line);
    text.contains("PRIVATE KEY-----") || (text.contains('@') && text.lines().any(has_url))
}

fn has_url_with_password(line: &str) -> bool {
    line.split("://").skip(1).any(|rest| {
        let ends_authority = |c: char| c.is_whitespace() || "/\"'<>".contains(c);
        let authority = rest.split(ends_authority).next().unwrap_or(rest);
        let user = authority.rsplit_once('@').map(|(user, _)| user);
        user.is_some_and(|user| user.contains(':'))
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

/// Drops the comments, and each setting that names a secret.
fn settings(contents: &[u8]) -> Option<Vec<u8>> {
    if contents.contains(&0) {
        return None;
    }
    let mut text = String::from_utf8_lossy(contents).into_owned();
    if text.trim_start().starts_with('<') {
        text = without_xml_comments(&text);
    }
    if text.contains("PRIVATE KEY-----") {
        return None;
    }
    let mut kept = String::new();
    let mut setting = String::new();
    for line in text.lines() {
        if line.trim_start().starts_with('#') {
            continue;
        }
        setting += line;
        setting.push('\n');
        // A backslash continues the setting on the next line.
        if !line.ends_with('\\') {
            if !names_secret(&setting) {
                kept += &setting;
            }
            setting.clear();
        }
    }
    Some(kept.into_bytes())
}

fn names_secret(setting: &str) -> bool {
    let setting = setting.trim().to_ascii_lowercase();
    // Without its heading, a section's settings would join the section before it.
    if setting.starts_with('[') && setting.ends_with(']') {
        return false;
    }
    let key = setting.split('=').next().unwrap_or_default();
    let mut words = key.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| word == "pin")
        || SECRET_WORDS.iter().any(|word| setting.contains(word))
        || has_url_with_password(&setting)
}

fn without_xml_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, comment)) = text.split_once("<!--") {
        kept += before;
        text = comment.split_once("-->").map_or("", |(_, after)| after);
    }
    kept + text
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
    fn an_example_in_a_comment_is_no_credential() {
        assert!(holds_credential(b"index = https://me:word@example.test/\n"));
        assert!(!holds_credential(b"# https://me:word@example.test/\n"));
        assert!(!holds_credential(b"https://example.test:1/a@b\n"));
    }
}
