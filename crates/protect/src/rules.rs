//! The built-in lists: what host programs run unasked, and what holds credentials.
//!
//! An entry matches at any depth and in any letter case, since some file systems ignore case. It is the start
//! of a name if it ends in `*`, and the end of one if it starts with `*`. docs/projects.md repeats the lists.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

#[rustfmt::skip]
pub(crate) const PROTECTED: &[&str] = &[
    // Editors and debuggers
    ".vscode", "*.code-workspace", ".idea", ".zed", ".helix", ".devcontainer", ".devcontainer.json",
    ".exrc", ".vimrc", ".vim", ".nvimrc", ".nvim.lua", ".lazy.lua", ".dir-locals.el", ".emacs", ".emacs.d",
    ".gdbinit", ".lldbinit", ".pdbrc", ".rprofile",
    // Agents
    ".mcp.json", ".claude", ".claude.json", ".codex", ".gemini", ".qwen", ".cursor", ".windsurf", ".continue",
    ".kiro", ".roo", ".amazonq", ".opencode", "opencode.json", "opencode.jsonc", ".aider.conf.yml",
    ".github/hooks",
    // Shells, and what they run on entering a folder
    ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".zshrc", ".zshenv",
    ".zprofile", ".zlogin", ".zlogout", ".oh-my-zsh", ".cshrc", ".tcshrc", ".kshrc", ".inputrc", ".tmux.conf",
    ".envrc", ".direnv", "mise.toml", "mise.local.toml", ".mise.toml", ".mise.local.toml",
    // Version control, and the settings of hook managers
    ".gitconfig", ".githooks", ".husky", ".pre-commit-config.yaml", ".pre-commit-config.yml", "lefthook.yml",
    "lefthook.yaml", "lefthook-local.yml", ".lefthook*", ".hgrc", ".hg/hgrc", ".jj/repo/config.toml",
    // What Python imports as it starts, from any folder on its path
    "sitecustomize.py", "sitecustomize.pyc", "sitecustomize", "usercustomize.py", "usercustomize.pyc", "usercustomize",
    // The rest of a home folder
    ".ssh", ".xprofile", ".xinitrc", ".xsession", ".xsessionrc", ".pam_environment", ".ipython/profile_default/startup",
    ".local/bin", ".local/lib", ".local/share/applications", ".local/share/systemd", ".cargo/bin", ".cargo/env",
    ".local/share/shutfast",
    ".config/autostart", ".config/systemd", ".config/environment.d", ".config/fish", ".config/zsh",
    ".config/git/config", ".config/nvim", ".config/emacs", ".config/tmux", ".config/direnv", ".config/mise",
    ".config/mise.toml", ".config/Code/User", ".config/zed", ".config/opencode",
];

#[rustfmt::skip]
pub(crate) const SECRETS: &[&str] = &[
    ".env", ".env.*", "*.set-aside-secret",
    ".ssh", ".gnupg", ".password-store", ".local/share/keyrings",
    ".aws", ".azure", ".config/gcloud", ".oci", ".kube", ".docker/config.json", ".config/containers/auth.json",
    ".vault-token", ".terraform.d/credentials.tfrc.json", ".config/rclone", ".config/sops", ".s3cfg",
    ".netrc", ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli",
    ".pgpass", ".my.cnf", ".pypirc", ".npmrc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials",
    ".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".streamlit/secrets.toml",
    ".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json",
    ".mozilla", ".config/google-chrome", ".config/chromium", ".local/state/shutfast",
    "etc/shadow", "etc/shadow-", "etc/gshadow", "etc/gshadow-", "etc/ssl/private", "etc/ssh/ssh_host_rsa_key",
    "etc/ssh/ssh_host_ecdsa_key", "etc/ssh/ssh_host_ed25519_key",
];

/// A `.env` file whose name has one of these parts is a sample, not a secret.
pub(crate) const SAMPLE_WORDS: [&str; 7] = [
    "example", "sample", "template", "dist", "defaults", "schema", "tpl",
];
/// Tools fill and empty these folders with other people's packages, and nobody opens one as a project.
const DEPENDENCY_FOLDERS: [&str; 5] = [
    "node_modules",
    "site-packages",
    "dist-packages",
    ".tox",
    ".nox",
];

pub(crate) const GIT_POINTER: &str = ".git";
pub(crate) const GIT_HEAD: &str = "HEAD";
pub(crate) const VENV_CONFIG: &str = "pyvenv.cfg";
pub(crate) const CONDA_RECORDS: &str = "conda-meta";
pub(crate) const PNPM_PACKAGES: &str = ".pnpm";
pub(crate) const SET_ASIDE_FOLDERS: &str = ".shutfast-set-aside-*";
/// Other names that a scan looks for. A venv may be a link by one of the last three.
pub(crate) const MARKER_NAMES: &[&str] = &[
    GIT_POINTER,
    GIT_HEAD,
    VENV_CONFIG,
    CONDA_RECORDS,
    PNPM_PACKAGES,
    SET_ASIDE_FOLDERS,
    ".venv",
    "venv",
    "env",
];

/// A rule's first component, and the path beneath that.
pub(crate) fn split(rule: &str) -> (&str, &str) {
    rule.split_once('/').unwrap_or((rule, ""))
}

pub(crate) fn name_matches(pattern: &str, name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    let same = |part: Option<&[u8]>, text: &str| {
        part.is_some_and(|part| part.eq_ignore_ascii_case(text.as_bytes()))
    };
    if let Some(start) = pattern.strip_suffix('*') {
        return same(name.get(..start.len()), start);
    }
    if let Some(end) = pattern.strip_prefix('*') {
        return same(name.get(name.len().saturating_sub(end.len())..), end);
    }
    same(Some(name), pattern)
}

/// The paths that `rules` name, starting from the last component of `path`. They need not exist.
pub(crate) fn paths_from<'a>(
    rules: &'a [&str],
    path: &'a Path,
) -> impl Iterator<Item = PathBuf> + 'a {
    let name = path.file_name().unwrap_or_default();
    rules
        .iter()
        .map(|rule| split(rule))
        .filter(move |(first, _)| name_matches(first, name))
        .map(|(_, rest)| {
            if rest.is_empty() {
                path.to_owned()
            } else {
                path.join(rest)
            }
        })
}

/// Whether the built-in list of secrets names the path, or a folder above it.
pub fn is_named_as_secret(path: &Path) -> bool {
    let mut secrets = path
        .ancestors()
        .flat_map(|folder| paths_from(SECRETS, folder));
    secrets.any(|secret| path.starts_with(secret))
}

pub(crate) fn is_in_dependencies(relative: &Path) -> bool {
    relative
        .iter()
        .any(|name| DEPENDENCY_FOLDERS.iter().any(|folder| name == *folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(path: &str) -> Vec<PathBuf> {
        paths_from(PROTECTED, Path::new(path)).collect()
    }

    #[test]
    fn a_rule_matches_a_whole_name_in_any_case() {
        assert_eq!(named("/a/.VSCode"), [Path::new("/a/.VSCode")]);
        assert_eq!(
            named("/a/app.code-workspace"),
            [Path::new("/a/app.code-workspace")]
        );
        assert!(named("/a/.vscodeignore").is_empty());
    }

    #[test]
    fn a_rule_with_a_folder_names_the_path_beneath() {
        assert_eq!(named("/a/.hg"), [Path::new("/a/.hg/hgrc")]);
    }
}
