//! Passwords in a repository's config, where a clone by token or a CI checkout leaves them.

use super::config::{self, GitConfig, GitSetting};

/// The config without them, if it has any.
pub(crate) fn without_credentials(config: &GitConfig) -> Option<Vec<u8>> {
    let kept: Vec<_> = config.settings.iter().filter_map(cleaned).collect();
    (kept != config.settings).then(|| config::write(&kept))
}

fn cleaned(setting: &GitSetting) -> Option<GitSetting> {
    let is_secret_header = setting.section == "http" && setting.name == "extraheader";
    let has_secret_key = setting
        .subsection
        .as_deref()
        .and_then(without_user)
        .is_some();
    if is_secret_header || has_secret_key {
        return None;
    }
    let value = setting
        .value
        .as_ref()
        .map(|value| without_user(value).unwrap_or_else(|| value.clone()));
    Some(GitSetting {
        value,
        ..setting.clone()
    })
}

/// An HTTP address without the part before its `@`, if that could be a password or a token.
fn without_user(address: &[u8]) -> Option<Vec<u8>> {
    /// A token given as the user is longer than people's names are.
    const MIN_TOKEN_BYTES: usize = 30;
    let (scheme, rest) = str::from_utf8(address).ok()?.split_once("://")?;
    let authority = rest.split('/').next()?;
    let (user, _) = authority.rsplit_once('@')?;
    let is_secret =
        scheme.starts_with("http") && (user.contains(':') || user.len() >= MIN_TOKEN_BYTES);
    is_secret.then(|| format!("{scheme}://{}", &rest[user.len() + 1..]).into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clean(text: &str) -> Option<String> {
        without_credentials(&GitConfig::parse(text.as_bytes()))
            .map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn a_password_goes_and_its_address_stays() {
        let cleaned = clean(
            "[remote \"a\"]\nurl = https://me:secret@example.com/a@b\n[http]\nextraHeader = secret",
        );
        assert_eq!(
            cleaned.unwrap(),
            "[remote \"a\"]\n\turl = \"https://example.com/a@b\"\n"
        );
        assert_eq!(
            clean("[url \"https://x:secret@example.com/\"]\ninsteadOf = a").unwrap(),
            ""
        );
    }

    #[test]
    fn a_users_name_is_no_secret() {
        for address in [
            "git@example.com:a",
            "ssh://git@example.com/a",
            "https://me@example.com/a",
        ] {
            assert_eq!(clean(&format!("[remote \"a\"]\nurl = {address}")), None);
        }
    }
}
