//! Python venvs, and the installs that they borrow from.

use std::fs;
use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;

use super::files::{self, holds};
use super::layout::Layout;
use super::python::{is_interpreter, libraries};
use super::writable::Writable;
use super::{Caller, Toolchain, install};

/// The venv that this very path lies in, with the install that it borrows from.
pub(crate) fn around(
    caller: &Caller,
    program: &Path,
    writable: &Writable,
) -> Result<Option<Toolchain>, Error> {
    let Some(prefix) = files::prefix_of(program).filter(|prefix| holds(prefix, "pyvenv.cfg"))
    else {
        return Ok(None);
    };
    let python = if is_interpreter(files::name(program)) {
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
    // `own` stays empty: in a shared prefix nothing tells a venv's files from the user's.
    let layout = Layout {
        extra: &["pyvenv.cfg"],
        variable: Some("VIRTUAL_ENV"),
        ..Layout::default()
    };
    Ok(layout.grant(caller, prefix, program).map(|mut tool| {
        for path in base {
            if !tool.read.iter().any(|part| path.starts_with(part)) {
                tool.read.push(path);
            }
        }
        Toolchain {
            venv_library: libraries(prefix, is_interpreter).next(),
            ..tool
        }
    }))
}

/// What a venv's interpreter needs from outside the venv, if that is proved to be a Python.
fn base(
    caller: &Caller,
    prefix: &Path,
    python: &Path,
    writable: &Writable,
) -> Result<Option<Vec<PathBuf>>, Error> {
    let mut hops = files::hops(python);
    if let Some(copy) = hops
        .last()
        .filter(|last| last.starts_with(prefix) && !last.is_symlink())
    {
        let Some(original) = original_of(copy, prefix) else {
            // It runs if its standard library is the system's, or is granted by hand.
            return Ok(files::is_executable(copy).then(Vec::new));
        };
        hops = files::hops(&original);
    }
    let Some(last) = hops.last().filter(|last| is_interpreter(files::name(last))) else {
        return Ok(None);
    };
    let mut read = if last
        .canonicalize()
        .is_ok_and(|real| files::is_system(&real))
    {
        Vec::new()
    } else {
        let Some(install) = install::around(caller, last) else {
            return Ok(None);
        };
        install.read
    };
    for folder in hops.iter().filter_map(|hop| hop.parent()) {
        writable.check_route(folder)?;
    }
    // The links on the way must exist too. Each ends at the interpreter, so they show nothing more.
    read.extend(hops);
    Ok(Some(read))
}

/// The interpreter that `venv --copies` copied. `home` only says where to look: the file there must
/// match the copy in size and in its headers, which hold the build ID, and is then proved as any other.
fn original_of(copy: &Path, prefix: &Path) -> Option<PathBuf> {
    let config = files::text(&prefix.join("pyvenv.cfg"))?;
    let home = files::setting(&config, "home")
        .map(Path::new)
        .filter(|home| home.is_absolute())?;
    let home = files::without_dots(home)?;
    let print = |path: &Path| Some((fs::metadata(path).ok()?.len(), files::head(path)?));
    let wanted = print(copy)?;
    let mut candidates = files::names_in(&home)
        .filter(|name| is_interpreter(name))
        .map(|name| home.join(name));
    candidates.find(|path| print(path).as_ref() == Some(&wanted))
}

#[cfg(test)]
mod tests {
    use super::super::fixture::Host;

    const VENV: [&str; 3] = ["work/venv/bin", "work/venv/lib", "work/venv/pyvenv.cfg"];

    #[test]
    fn a_venv_brings_its_base_and_the_links_to_it() {
        let host = Host::new();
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
        let host = Host::new();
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
        let host = Host::new();
        host.venv("work/venv", host.program("private/bin/python3", ""));
        host.link(
            "private/lib",
            host.python("base").parent().unwrap().with_file_name("lib"),
        );
        let refusal = host.find(&["work/venv/bin"], "python").unwrap_err();
        assert!(
            refusal
                .message
                .contains("does not lead to a Python install"),
            "{refusal}"
        );
    }

    #[test]
    fn a_copy_gets_only_the_install_it_was_copied_from() {
        let host = Host::new();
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
