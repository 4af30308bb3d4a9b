//! Where pip and npm put packages, so that they last as long as the workspace, and where they get them.

use std::collections::BTreeMap;
use std::path::Path;

use shutfast_api::Guarantee;
use shutfast_backends::capabilities_for;
use shutfast_policy::{Destination, Policy};
use shutfast_toolchain::Toolchain;

const FOLDER: &str = ".packages";

pub fn has_network(policy: &Policy) -> bool {
    !policy.network.allow.is_empty()
        || !policy.requires(Guarantee::Network)
        || !capabilities_for(policy).confines
}

/// Adds to a workload's environment. `python` is the interpreter that pip would belong to.
pub fn add_package_env(
    env: &mut BTreeMap<String, String>,
    policy: &Policy,
    workspace: &Path,
    python: Option<&Toolchain>,
) {
    let folder = workspace.join(FOLDER).to_string_lossy().into_owned();
    // On the host, the caller's own packages stay where they are. A search path cannot hold a colon.
    if !capabilities_for(policy).confines || folder.contains(':') {
        return;
    }
    let mut append = |name: &str, entry: String| {
        env.entry(name.into())
            .and_modify(|list| *list += &format!(":{entry}"))
            .or_insert(entry);
    };
    append("PATH", format!("{folder}/bin"));
    // A venv has no user site, so the same place is named outright.
    let library = python.and_then(|python| python.venv_library.as_ref());
    if let Some(library) = library {
        append("PYTHONPATH", format!("{folder}/{library}/site-packages"));
    }
    let mut set = |name: &str, value: &str| {
        env.insert(name.into(), value.into());
    };
    set("PYTHONUSERBASE", &folder);
    if !has_network(policy) {
        return;
    }
    if library.is_some() {
        set("PIP_PREFIX", &folder);
    }
    set("NPM_CONFIG_PREFIX", &folder);
    // The system is read-only, so pip cannot break it.
    for name in [
        "PIP_BREAK_SYSTEM_PACKAGES",
        "PIP_DISABLE_PIP_VERSION_CHECK",
        "PIP_NO_CACHE_DIR",
    ] {
        set(name, "1");
    }
    for name in [
        "NPM_CONFIG_AUDIT",
        "NPM_CONFIG_FUND",
        "NPM_CONFIG_UPDATE_NOTIFIER",
    ] {
        set(name, "false");
    }
    if let Some(url) = &policy.packages.npm_registry {
        set("NPM_CONFIG_REGISTRY", url);
    }
    if let Some(url) = &policy.packages.pip_index {
        set("PIP_INDEX_URL", url);
        let is_plain = url.to_ascii_lowercase().starts_with("http:");
        // The config was checked when it was loaded, so the URL has a host.
        if is_plain && let Ok(index) = Destination::of_url(url) {
            set("PIP_TRUSTED_HOST", &index.host.to_string());
        }
    }
}
