//! Where pip and npm put packages, so that they last as long as the workspace, and where they get them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shutfast_api::Guarantee;
use shutfast_backends::{Layout, capabilities_for};
use shutfast_policy::{Destination, Policy};
use shutfast_toolchain::Toolchain;

const FOLDER: &str = ".packages";
const PYTHON_HOOK: &str = include_str!("sitecustomize.py");
/// The system is read-only or the sandbox's own, so pip cannot break the host's.
const INSTALLER_SETTINGS: [(&str, &str); 6] = [
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("PIP_NO_CACHE_DIR", "1"),
    ("NPM_CONFIG_AUDIT", "false"),
    ("NPM_CONFIG_FUND", "false"),
    ("NPM_CONFIG_UPDATE_NOTIFIER", "false"),
];
/// npm, pnpm, Bun and Yarn 1 read the first. Later Yarns and Corepack have their own.
const NPM_REGISTRY_VARIABLES: [&str; 3] = [
    "NPM_CONFIG_REGISTRY",
    "YARN_NPM_REGISTRY_SERVER",
    "COREPACK_NPM_REGISTRY",
];
const PIP_INDEX_VARIABLES: [&str; 2] = ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"];
const SEARCH_PATHS: [&str; 2] = ["PYTHONPATH", "NODE_PATH"];
/// With these, the hook gives a Python both the operator's user site and the workspace's.
const OPERATORS_BASE: &str = "SHUTFAST_USER_BASE";
const WORKSPACES_BASE: &str = "SHUTFAST_PACKAGES";

type Environment = BTreeMap<String, String>;

pub fn has_network(policy: &Policy) -> bool {
    !policy.network.allow.is_empty()
        || !policy.requires(Guarantee::Network)
        || !capabilities_for(policy).confines
}

/// The module that Python loads at its start, and its place, if the sandbox needs it.
pub(crate) fn python_hook(
    policy: &Policy,
    layout: &Layout,
    implicit_reads: &[PathBuf],
) -> Option<(PathBuf, &'static str)> {
    let capabilities = capabilities_for(policy);
    let has_user_site = implicit_reads
        .iter()
        .any(|path| path.ends_with("site-packages"));
    let is_needed = capabilities.confines
        && capabilities.uses_host_programs()
        && (has_network(policy) || has_user_site);
    is_needed.then(|| (hook_folder(layout).join("sitecustomize.py"), PYTHON_HOOK))
}

fn hook_folder(layout: &Layout) -> PathBuf {
    layout.scripts.join("site")
}

/// Adds to a workload's environment. `python` is the interpreter that pip would belong to.
pub fn add_package_env(
    env: &mut Environment,
    policy: &Policy,
    layout: &Layout,
    python: Option<&Toolchain>,
) {
    // Packages go where the image has its own, which another folder would hide.
    if layout.is_system_writable {
        return add_installer_settings(env, policy);
    }
    let folder = layout.workspace.join(FOLDER);
    // On the host, the caller's own packages stay where they are. A search path cannot hold a colon.
    if !capabilities_for(policy).confines || folder.to_string_lossy().contains(':') {
        return;
    }
    append(env, "PATH", &folder.join("bin"));
    set(env, "PYTHONUSERBASE", &folder);
    // A venv has no user site, so the same place is named outright.
    if let Some(library) = python.and_then(|python| python.venv_library.as_ref()) {
        append(
            env,
            "PYTHONPATH",
            &folder.join(library).join("site-packages"),
        );
    }
    let user_site = python.and_then(|python| python.user_packages.as_ref());
    // The site is `lib/pythonX.Y/site-packages` beneath its base.
    if let Some(base) = user_site.and_then(|site| site.ancestors().nth(3)) {
        set(env, OPERATORS_BASE, base);
        set(env, WORKSPACES_BASE, &folder);
        set(env, "SHUTFAST_USER_SITE_HOOK", &hook_folder(layout));
        append(env, "PYTHONPATH", &hook_folder(layout));
        // A command that replaces PYTHONPATH loses the hook and keeps one site. With no network, few install anything.
        if !has_network(policy) {
            set(env, "PYTHONUSERBASE", base);
        }
    }
    if !has_network(policy) {
        return;
    }
    if let Some(venv) = python.and_then(Toolchain::venv)
        && !is_writable(venv, policy)
    {
        set(env, "PIP_PREFIX", &folder);
        set(env, "SHUTFAST_READ_ONLY_VENV", venv);
        append(env, "PYTHONPATH", &hook_folder(layout));
    }
    set(env, "NPM_CONFIG_PREFIX", &folder);
    add_installer_settings(env, policy);
}

fn add_installer_settings(env: &mut Environment, policy: &Policy) {
    if has_network(policy) {
        env.extend(INSTALLER_SETTINGS.map(|(name, value)| (name.into(), value.into())));
        add_indexes(env, policy);
    }
}

/// Adds the variables that a language needs. What an image has in a search path stays, after the new entries.
pub(crate) fn add_language_env(env: &mut Environment, added: Vec<(String, String)>) {
    for (name, value) in added {
        let old = env.insert(name.clone(), value);
        if let Some(old) = old.filter(|old| !old.is_empty())
            && SEARCH_PATHS.contains(&name.as_str())
        {
            append(env, &name, old.as_ref());
        }
    }
}

/// Puts the hook for the operator's user site back, if a request or a profile has replaced PYTHONPATH.
pub(crate) fn keep_user_site(env: &mut Environment, layout: &Layout) {
    let hook = hook_folder(layout);
    let has_hook = |list: &String| std::env::split_paths(list).any(|entry| entry == hook);
    if env.contains_key(OPERATORS_BASE) && !env.get("PYTHONPATH").is_some_and(has_hook) {
        append(env, "PYTHONPATH", &hook);
    }
}

/// A template has no hook. It adds the operator's user site itself, and its forks add the workspace's.
pub(crate) fn adapt_to_template(env: &mut Environment) {
    if let Some(folder) = env.get(WORKSPACES_BASE).cloned() {
        env.insert("PYTHONUSERBASE".into(), folder);
    }
}

/// Removes the first entry of PYTHONPATH, which is the workspace for Python code.
pub(crate) fn drop_workspace_from_imports(env: &mut Vec<(String, String)>) {
    let Some(at) = env.iter().position(|(name, _)| name == "PYTHONPATH") else {
        return;
    };
    let (name, entries) = env.remove(at);
    if let Some((_workspace, rest)) = entries.split_once(':') {
        env.push((name, rest.into()));
    }
}

/// A venv is protected unless the operator names the venv itself as writable.
fn is_writable(venv: &Path, policy: &Policy) -> bool {
    let Ok(venv) = venv.canonicalize() else {
        return false;
    };
    let mut grants = policy.write.iter();
    grants.any(|grant| grant.canonicalize().is_ok_and(|grant| grant == venv))
}

fn add_indexes(env: &mut Environment, policy: &Policy) {
    if let Some(url) = &policy.packages.npm_registry {
        env.extend(NPM_REGISTRY_VARIABLES.map(|name| (name.into(), url.clone())));
    }
    if let Some(url) = &policy.packages.pip_index {
        env.extend(PIP_INDEX_VARIABLES.map(|name| (name.into(), url.clone())));
        let is_plain = url.to_ascii_lowercase().starts_with("http:");
        // The config was checked when it was loaded, so the URL has a host.
        if is_plain && let Ok(index) = Destination::of_url(url) {
            env.insert("PIP_TRUSTED_HOST".into(), index.host.to_string());
        }
    }
}

fn set(env: &mut Environment, name: &str, path: &Path) {
    env.insert(name.into(), path.to_string_lossy().into_owned());
}

fn append(env: &mut Environment, name: &str, entry: &Path) {
    let list = env.entry(name.into()).or_default();
    if !list.is_empty() {
        list.push(':');
    }
    list.push_str(&entry.to_string_lossy());
}
