//! Python venvs, and the installs that they borrow from.

use std::fs;
use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::caller::HostEnvironment;
use crate::files::has_real_entry;
use crate::layout::InstallLayout;
use crate::names::is_python;
use crate::python::libraries;
use crate::toolchain::Toolchain;
use crate::writable::WritableFolders;
use crate::{files, install};

/// The venv that holds this path, together with its base install.
pub(crate) fn containing(
    caller: &HostEnvironment,
    program: &Path,
    writable: &WritableFolders,
) -> Result<Option<Toolchain>, Error> {
    let Some(prefix) =
        files::prefix_of(program).filter(|prefix| has_real_entry(prefix, "pyvenv.cfg"))
    else {
        return Ok(None);
    };
    let python = if is_python(files::name(program)) {
        program.to_owned()
    } else {
        prefix.join("bin/python")
    };
    let base = base(caller, prefix, &python, writable)?.ok_or_else(|| {
        Error::invalid(
            format!(
                "{} does not lead to a Python install",
                quoted(&python.to_string_lossy())
            ),
            "make the venv again with `python3 -m venv`, or name another interpreter",
        )
    })?;
    // The layout lists no files as the venv's own, since in a shared prefix they cannot be told from the user's.
    let layout = InstallLayout {
        extra: &["pyvenv.cfg"],
        variable: Some("VIRTUAL_ENV"),
        ..InstallLayout::default()
    };
    let Some(mut tool) = layout.grant(caller, prefix, program) else {
        return Ok(None);
    };
    for path in base {
        if !tool.read.iter().any(|part| path.starts_with(part)) {
            tool.read.push(path);
        }
    }
    tool.venv_library = libraries(prefix).next();
    Ok(Some(tool))
}

/// What a venv's interpreter needs from outside the venv, if that is recognised as a Python.
fn base(
    caller: &HostEnvironment,
    prefix: &Path,
    python: &Path,
    writable: &WritableFolders,
) -> Result<Option<Vec<PathBuf>>, Error> {
    let mut chain = files::link_chain(python);
    if let Some(copy) = chain
        .last()
        .filter(|last| last.starts_with(prefix) && !last.is_symlink())
    {
        let Some(original) = original_of(copy, prefix) else {
            // It runs if its standard library is the system's, or is granted by hand.
            return Ok(files::is_executable(copy).then(Vec::new));
        };
        chain = files::link_chain(&original);
    }
    let Some(last) = chain.last().filter(|last| is_python(files::name(last))) else {
        return Ok(None);
    };
    let mut read = if files::leads_into_system(last) {
        Vec::new()
    } else {
        let Some(install) = install::containing(caller, last) else {
            return Ok(None);
        };
        install.read
    };
    for folder in chain.iter().filter_map(|step| step.parent()) {
        writable.check_links_to(folder)?;
    }
    // The links on the way must exist too. Each ends at the interpreter, so they show nothing more.
    read.extend(chain);
    Ok(Some(read))
}

/// The interpreter that `venv --copies` copied. `home` only says where to look: the file there must
/// match the copy in size and in its headers, which hold the build ID, and is then checked as any other.
fn original_of(copy: &Path, prefix: &Path) -> Option<PathBuf> {
    let config = files::text(&prefix.join("pyvenv.cfg"))?;
    let home = files::setting(&config, "home")
        .map(Path::new)
        .filter(|home| home.is_absolute())?;
    let home = files::without_dots(home)?;
    let fingerprint = |path: &Path| Some((fs::metadata(path).ok()?.len(), files::head(path)?));
    let wanted = fingerprint(copy)?;
    let mut candidates = files::names_in(&home)
        .into_iter()
        .filter(|name| is_python(name))
        .map(|name| home.join(name));
    candidates.find(|path| fingerprint(path).as_ref() == Some(&wanted))
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    const VENV: [&str; 3] = ["work/venv/bin", "work/venv/lib", "work/venv/pyvenv.cfg"];

    #[test]
    fn a_venv_brings_its_base_and_the_links_to_it() {
        let host = FakeHost::new();
        host.link("home/.local/bin/python3", host.python("base"));
        host.venv("work/venv", host.at("home/.local/bin/python3"));
        host.link("work/venv/lib64", "lib");
        host.program("work/venv/bin/pytest", "");
        let tool = host.find(&["work/venv/bin"], "pytest").unwrap().unwrap();
        let outside = ["base/bin", "base/lib", "home/.local/bin/python3"];
        assert_eq!(
            host.read(&tool),
            [&outside[..], &VENV[..2], &["work/venv/lib64", VENV[2]]].concat()
        );
        assert_eq!(tool.program, host.at("work/venv/bin/pytest"));
    }

    #[test]
    fn a_rewritten_config_and_linked_folders_widen_nothing() {
        let host = FakeHost::new();
        host.python("other");
        host.venv("work/venv", host.python("base"));
        host.file(
            "work/venv/pyvenv.cfg",
            &format!("home = {}", host.at("other/bin").display()),
        );
        for part in ["lib64", "include", "libexec"] {
            host.link(&format!("work/venv/{part}"), host.at("home"));
        }
        let tool = host.find(&["work/venv/bin"], "python").unwrap().unwrap();
        assert_eq!(
            host.read(&tool),
            [&["base/bin", "base/lib"][..], &VENV].concat()
        );
    }

    #[test]
    fn a_link_to_what_is_no_python_is_refused() {
        let host = FakeHost::new();
        host.venv("work/venv", host.program("private/bin/python3", ""));
        host.link(
            "private/lib",
            host.python("base").parent().unwrap().with_file_name("lib"),
        );
        let error = host.find(&["work/venv/bin"], "python").unwrap_err();
        assert!(
            error.message.contains("does not lead to a Python install"),
            "{error}"
        );
    }

    #[test]
    fn a_copy_gets_only_the_install_it_was_copied_from() {
        let host = FakeHost::new();
        host.python("other");
        let original = std::fs::read_to_string(host.python("base")).unwrap();
        host.program("work/venv/bin/python", &original);
        host.file("work/venv/lib/x", "");
        let read_with = |home| {
            host.file(
                "work/venv/pyvenv.cfg",
                &format!("home = {}", host.at(home).display()),
            );
            host.read(&host.find(&["work/venv/bin"], "python").unwrap().unwrap())
        };
        assert_eq!(
            read_with("base/bin"),
            [&["base/bin", "base/lib"][..], &VENV].concat()
        );
        assert_eq!(read_with("other/bin"), VENV);
    }
}
