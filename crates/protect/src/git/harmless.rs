//! Which of git's settings a workload may leave behind. The list allows, so an unknown setting is removed.

use std::path::Path;

use shutfast_launcher::ResolvedPath;

use super::config::{GitConfig, GitSetting};

/// What `git init`, `clone`, `submodule` and `switch` write, and preferences that name no program or file.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase",
    "core.precomposeunicode", "core.symlinks", "core.autocrlf", "core.eol", "core.safecrlf", "core.quotepath",
    "core.abbrev", "core.sparsecheckout", "core.sparsecheckoutcone", "core.sharedrepository",
    "extensions.objectformat", "extensions.refstorage", "extensions.worktreeconfig", "extensions.relativeworktrees",
    "user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email",
    "init.defaultbranch", "commit.gpgsign", "tag.gpgsign", "merge.conflictstyle", "pull.rebase", "pull.ff",
    "push.default", "push.autosetupremote", "fetch.prune", "gc.auto", "maintenance.auto", "index.sparse",
    "color.*", "advice.*", "lfs.repositoryformatversion", "receive.denynonfastforwards",
    "branch.*.merge", "branch.*.rebase", "branch.*.description", "branch.*.vscode-merge-base",
    "remote.*.fetch", "remote.*.tagopt", "remote.*.prune", "remote.*.promisor", "remote.*.partialclonefilter",
    "remote.*.gh-resolved", "submodule.active", "submodule.*.active", "submodule.*.branch",
];
const ADDRESSES: [&str; 3] = ["remote.*.url", "submodule.*.url", "branch.*.remote"];

/// Where a config file is.
#[derive(Clone, Copy)]
pub(crate) struct ConfigLocation<'a> {
    pub git_folder: &'a Path,
    /// The writable grant that holds it.
    pub root: &'a Path,
}

pub(crate) fn is_harmless(setting: &GitSetting, location: ConfigLocation) -> bool {
    // git ends a key at a NUL, so a subsection could spell out another key.
    if setting
        .subsection
        .iter()
        .chain(&setting.value)
        .any(|text| text.contains(&0))
    {
        return false;
    }
    if ADDRESSES.iter().any(|key| setting.is(key)) {
        // `helper::address` names a program.
        let address = setting.text().to_string_lossy();
        return !address.starts_with('-') && !address.contains("::");
    }
    if setting.is("core.worktree") {
        let resolved_path = ResolvedPath::follow(&location.git_folder.join(setting.text()));
        return resolved_path.is_ok_and(|resolved_path| {
            !resolved_path.has_links() && resolved_path.real.starts_with(location.root)
        });
    }
    HARMLESS.iter().any(|key| setting.is(key))
}

pub(crate) fn is_all_harmless(config: &GitConfig, location: ConfigLocation) -> bool {
    !config.is_malformed
        && config
            .settings
            .iter()
            .all(|setting| is_harmless(setting, location))
}

/// Whether two versions of a file differ only in harmless settings, with no remote sent elsewhere.
pub(crate) fn is_harmless_change(
    old: &GitConfig,
    new: &GitConfig,
    location: ConfigLocation,
) -> bool {
    let had_address = |setting: &GitSetting| {
        let is_same_remote =
            |other: &GitSetting| other.is("remote.*.url") && other.subsection == setting.subsection;
        setting.is("remote.*.url") && old.settings.iter().any(is_same_remote)
    };
    let matters = |setting: &&GitSetting| had_address(setting) || !is_harmless(setting, location);
    let is_same = old
        .settings
        .iter()
        .filter(matters)
        .eq(new.settings.iter().filter(matters));
    is_same && !old.is_malformed && !new.is_malformed
}

/// Whether `new` keeps every setting of `old` but those of branches, and has no branch follow a new remote.
pub(crate) fn only_adds(old: &GitConfig, new: &GitConfig) -> bool {
    let is_old_key = |setting: &&GitSetting| {
        let has_same_key = |other: &GitSetting| {
            (&other.section, &other.subsection, &other.name)
                == (&setting.section, &setting.subsection, &setting.name)
        };
        setting.section != "branch" && old.settings.iter().any(has_same_key)
    };
    let keeps_the_old = old
        .settings
        .iter()
        .filter(is_old_key)
        .eq(new.settings.iter().filter(is_old_key));
    let remotes: Vec<_> = old
        .settings
        .iter()
        .filter(|setting| setting.is("remote.*.url"))
        .collect();
    let follows_old_remote = |setting: &GitSetting| {
        let is_old_remote = remotes
            .iter()
            .any(|remote| remote.subsection == setting.value);
        remotes.is_empty()
            || is_old_remote
            || setting.text() == "."
            || old.settings.contains(setting)
    };
    keeps_the_old
        && new
            .settings
            .iter()
            .filter(|setting| setting.is("branch.*.remote"))
            .all(follows_old_remote)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str =
        "[core]\nbare = false\npager = less\n[remote \"origin\"]\nurl = https://example.com/a\n";

    fn may_add(text: &str) -> bool {
        let location = ConfigLocation {
            git_folder: Path::new("/no-such/.git"),
            root: Path::new("/no-such"),
        };
        let new = GitConfig::parse(format!("{OLD}{text}").as_bytes());
        is_harmless_change(&GitConfig::parse(OLD.as_bytes()), &new, location)
    }

    #[test]
    fn tracking_a_branch_and_naming_a_user_are_harmless() {
        assert!(may_add(
            "[branch \"x\"]\nremote = origin\nmerge = refs/heads/x\n[user]\nname = A"
        ));
        assert!(may_add("[remote \"fork\"]\nurl = git@example.com:b"));
    }

    #[test]
    fn an_addition_may_not_override_a_setting_or_redirect_a_push() {
        let adds = |text| {
            only_adds(
                &GitConfig::parse(OLD.as_bytes()),
                &GitConfig::parse(format!("{OLD}{text}").as_bytes()),
            )
        };
        assert!(adds("[branch \"x\"]\nremote = origin\n[user]\nname = A"));
        assert!(!adds("[core]\nbare = true"));
        assert!(!adds("[branch \"main\"]\nremote = /elsewhere"));
    }

    #[test]
    fn programs_includes_and_new_addresses_are_not() {
        for text in [
            "[core]\nfsmonitor = x",
            "[core]\nworktree = /",
            "[include]\npath = x",
            "[alias]\nst = !x",
            "[color \"x\"]\nunknown = 1",
            "[remote \"origin\"]\nurl = https://example.com/b",
            "[remote \"fork\"]\nurl = ext::sh",
            "[unclosed",
        ] {
            assert!(!may_add(text), "{text}");
        }
    }
}
