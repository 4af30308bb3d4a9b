//! The files that git's settings lead to: included settings, a hooks folder, and scripts that it runs.

use std::path::{Path, PathBuf};

use super::config::GitSetting;
use super::repository::{Repository, parent, read_config};
use crate::errors::DeferredError;

/// git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;
/// Settings whose value is a command that git runs in the course of other work.
#[rustfmt::skip]
const COMMANDS: &[&str] = &[
    "core.fsmonitor", "core.pager", "core.editor", "core.sshcommand", "core.askpass", "core.gitproxy",
    "core.alternaterefscommand", "sequence.editor", "interactive.difffilter", "pager.*", "hook.*.command",
    "filter.*.clean", "filter.*.smudge", "filter.*.process", "diff.external", "diff.*.command", "diff.*.textconv",
    "merge.*.driver", "credential.helper", "credential.*.helper", "gpg.program", "gpg.*.program",
];

/// Settings with their includes expanded, whatever an include's condition.
#[derive(Clone, Default)]
pub(crate) struct ExpandedGitConfig {
    settings: Vec<GitSetting>,
    /// The files that were included, and for the user's own settings the first ones too. They need not exist.
    pub files: Vec<PathBuf>,
}

impl ExpandedGitConfig {
    /// The system's and the user's settings, which apply in every repository.
    pub fn of_user(errors: &mut DeferredError) -> Self {
        let variable = |name| {
            std::env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let home = std::env::home_dir();
        let config_home =
            variable("XDG_CONFIG_HOME").or(home.as_ref().map(|home| home.join(".config")));
        let files = [
            Some(variable("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".into())),
            config_home.map(|folder| folder.join("git/config")),
            home.map(|home| home.join(".gitconfig")),
            variable("GIT_CONFIG_GLOBAL"),
        ];
        let mut all = Self::default();
        for file in files.into_iter().flatten() {
            all.add(&file, errors);
            all.files.push(file);
        }
        all
    }

    /// Adds the settings of a file, and of the files that it includes.
    pub fn add(&mut self, file: &Path, errors: &mut DeferredError) {
        self.add_at_depth(file, 0, errors);
    }

    fn add_at_depth(&mut self, file: &Path, depth: usize, errors: &mut DeferredError) {
        let config = errors.or_default(read_config(file));
        for setting in config.settings {
            if setting.is("include.path") || setting.is("includeif.*.path") {
                let included = resolve(Path::new(setting.text()), parent(file));
                if depth < MAX_INCLUDE_DEPTH && !self.files.contains(&included) {
                    self.files.push(included.clone());
                    self.add_at_depth(&included, depth + 1, errors);
                }
            } else {
                self.settings.push(setting);
            }
        }
    }

    /// The folders that `core.hooksPath` names. With no repository, only absolute paths mean anything.
    pub fn hook_folders(&self, repository: Option<&Repository>) -> Vec<PathBuf> {
        self.hook_folders_from(working_folder(repository))
    }

    /// The same, for a git that works in `start`.
    pub fn hook_folders_from(&self, start: &Path) -> Vec<PathBuf> {
        let named = self
            .settings
            .iter()
            .filter(|setting| setting.is("core.hookspath"));
        named
            .map(|setting| resolve(Path::new(setting.text()), start))
            .collect()
    }

    /// The files that the words of a command name.
    pub fn scripts(&self, repository: Option<&Repository>) -> Vec<PathBuf> {
        let mut scripts = Vec::new();
        for setting in self
            .settings
            .iter()
            .filter(|setting| COMMANDS.iter().any(|key| setting.is(key)))
        {
            let command = setting.text().to_string_lossy();
            let words = command.split(|c: char| c.is_whitespace() || "!\"';&|()".contains(c));
            let paths = words
                .chain([&*command])
                .map(|word| resolve(Path::new(word), working_folder(repository)));
            scripts.extend(paths.filter(|path| path.is_file()));
        }
        scripts
    }
}

/// Where git runs hooks and commands.
fn working_folder(repository: Option<&Repository>) -> &Path {
    match repository {
        Some(repository) => repository
            .work_tree
            .as_ref()
            .unwrap_or(&repository.git_folder),
        None => Path::new("/"),
    }
}

fn resolve(path: &Path, start: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => start.join(path),
    }
}
