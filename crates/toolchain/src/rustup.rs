//! What a rustup proxy would run. The toolchain is used directly, so that `~/.cargo`, which holds
//! registry tokens, is never shown.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::caller::HostEnvironment;
use crate::writable::WritableFolders;
use crate::{files, names};

/// Whether the program is a proxy, which is a hard or symbolic link to `rustup`.
pub(crate) fn is_proxy(program: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    names::RUST.contains(&files::name(program))
        && identity(&program.with_file_name("rustup"))
            .is_some_and(|rustup| identity(program) == Some(rustup))
}

/// The program that the proxy of this name would run.
pub(crate) fn target(
    caller: &HostEnvironment,
    name: &str,
    writable: &WritableFolders,
) -> Result<PathBuf, Error> {
    let home = caller
        .rustup_home
        .clone()
        .or_else(|| Some(caller.home.as_ref()?.join(".rustup")));
    let unset = || {
        Error::invalid(
            "rustup has no default toolchain",
            "run `rustup default stable`, or set RUSTUP_HOME",
        )
    };
    let home = home.ok_or_else(unset)?;
    let toolchain = chosen(caller, &home, writable).ok_or_else(unset)?;
    // Only the operator's variable may be a path: a file may have been written by a workload.
    let prefix = if toolchain.starts_with('/') && caller.rustup_toolchain.is_some() {
        Some(PathBuf::from(&toolchain))
    } else {
        installed(&home.join("toolchains"), &toolchain)
    };
    prefix
        .map(|prefix| prefix.join("bin").join(name))
        .filter(|path| files::is_executable(path))
        .ok_or_else(|| {
            Error::invalid(
                format!(
                    "`{name}` is not installed for the Rust toolchain {}",
                    quoted(&toolchain)
                ),
                "install it with rustup, or set RUSTUP_TOOLCHAIN to one of `rustup toolchain list`",
            )
        })
}

/// The name of the toolchain that rustup would choose.
fn chosen(caller: &HostEnvironment, home: &Path, writable: &WritableFolders) -> Option<String> {
    if caller.rustup_toolchain.is_some() {
        return caller.rustup_toolchain.clone();
    }
    let settings = files::text(&home.join("settings.toml")).unwrap_or_default();
    for folder in caller.folders_upward() {
        // `rustup override` keeps its choices under each folder's path.
        if let Some(name) = folder
            .to_str()
            .and_then(|key| files::setting(&settings, key))
        {
            return Some(name.into());
        }
        for file in ["rust-toolchain", "rust-toolchain.toml"] {
            if let Some(name) = pinned_in(&folder.join(file), writable) {
                return Some(name);
            }
        }
    }
    files::setting(&settings, "default_toolchain").map(String::from)
}

/// The toolchain that a `rust-toolchain` file names.
fn pinned_in(file: &Path, writable: &WritableFolders) -> Option<String> {
    let text = writable.text(file)?;
    if let Some(channel) = files::setting(&text, "channel") {
        return Some(channel.into());
    }
    // The older form of the file is the bare name.
    let name = text.trim();
    let is_bare_name = !name.is_empty() && !name.contains(['\n', '[']);
    is_bare_name.then(|| name.into())
}

/// A toolchain's folder. Its name ends with the host's triple, which the toolchain's name usually leaves out.
fn installed(toolchains: &Path, toolchain: &str) -> Option<PathBuf> {
    let with_host = format!("{toolchain}-{}", std::env::consts::ARCH);
    let names = files::names_in(toolchains)
        .into_iter()
        .filter(|name| name == toolchain || name.starts_with(&with_host));
    names.min().map(|name| toolchains.join(name))
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn a_proxy_leads_to_the_chosen_toolchain_alone() {
        let host = FakeHost::new();
        let prefix = |name| {
            format!(
                "home/.rustup/toolchains/{name}-{}-linux",
                std::env::consts::ARCH
            )
        };
        for name in ["stable", "nightly", "nightly-2025-01-01", "1.80"] {
            host.program(&format!("{}/bin/rustc", prefix(name)), "");
            host.file(&format!("{}/lib/rustlib/components", prefix(name)), "");
        }
        host.program("home/.cargo/bin/rustup", "");
        host.link("home/.cargo/bin/rustc", "rustup");
        let read = |variable: Option<&str>| {
            let mut caller = host.caller(&["home/.cargo/bin"]);
            caller.rustup_toolchain = variable.map(String::from);
            caller
                .interpreter("rustc".as_ref(), &[])
                .ok()
                .map(|tool| host.read(&tool.unwrap()))
        };
        let parts = |name| {
            Some(
                ["bin", "lib"]
                    .map(|part| format!("{}/{part}", prefix(name)))
                    .to_vec(),
            )
        };
        assert_eq!(read(None), None);
        host.file(
            "home/.rustup/settings.toml",
            "default_toolchain = \"stable\"\n",
        );
        assert_eq!(read(None), parts("stable"));
        host.file(
            "work/rust-toolchain.toml",
            "[toolchain]\nchannel = \"1.80\"\n",
        );
        assert_eq!(read(None), parts("1.80"));
        assert_eq!(read(Some("nightly")), parts("nightly"));
        host.file(
            "work/rust-toolchain",
            host.at(&prefix("stable")).to_str().unwrap(),
        );
        assert_eq!(read(None), None);
    }
}
