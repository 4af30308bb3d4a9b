//! The marker files of a Python install.

use std::path::Path;

use crate::files;
use crate::files::has_real_entry;
use crate::layout::InstallLayout;
use crate::names::is_python;

/// The layout of a full install, for its interpreter or one of its scripts.
pub(crate) fn layout(prefix: &Path, program: &Path) -> Option<InstallLayout> {
    if !is_python(files::name(program)) && !is_script(program) {
        return None;
    }
    let stdlib = libraries(prefix).find(|lib| has_real_entry(prefix, &format!("{lib}/os.py")))?;
    let version = files::name(Path::new(&stdlib));
    let mut own = vec![format!("bin/{version}"), format!("include/{version}")];
    own.extend(["so", "so.1.0"].map(|suffix| format!("lib/lib{version}.{suffix}")));
    own.push(stdlib);
    Some(InstallLayout {
        own,
        ..InstallLayout::default()
    })
}

/// The folders in `lib` and `lib64` that are named for a Python version, such as `lib/python3.12`.
pub(crate) fn libraries(prefix: &Path) -> impl Iterator<Item = String> {
    ["lib", "lib64"]
        .into_iter()
        .filter(|lib| has_real_entry(prefix, lib))
        .flat_map(move |lib| {
            files::names_in(&prefix.join(lib))
                .into_iter()
                .filter(|name| is_python(name))
                .map(move |name| format!("{lib}/{name}"))
        })
}

/// Whether the file is a Python script. pip moves an interpreter's path to the second line when it is too long
/// for the first.
fn is_script(program: &Path) -> bool {
    files::text(program).is_some_and(|text| {
        text.starts_with("#!")
            && text
                .lines()
                .take(2)
                .any(|line| line.contains("python") || line.contains("pypy"))
    })
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn conda_adds_its_data_but_not_its_other_environments() {
        let host = FakeHost::new();
        host.python("conda");
        for file in [
            "conda-meta/history",
            "share/x",
            "ssl/cert.pem",
            "envs/x",
            ".condarc",
        ] {
            host.file(&format!("conda/{file}"), "");
        }
        host.program("conda/bin/pip", "#!/conda/bin/python\n");
        host.program("conda/bin/clear", "\x7fELF");
        let tool = host.find(&["conda/bin"], "pip").unwrap().unwrap();
        assert_eq!(
            host.read(&tool),
            ["conda/bin", "conda/lib", "conda/share", "conda/ssl"]
        );
        assert!(host.find(&["conda/bin"], "clear").unwrap().is_none());
    }

    #[test]
    fn an_install_in_a_home_shows_only_its_own_files() {
        let host = FakeHost::new();
        for prefix in ["home", "home/.local"] {
            host.python(prefix);
            let tool = host
                .find(&[&format!("{prefix}/bin")], "python3")
                .unwrap()
                .unwrap();
            let own = ["bin/python3", "bin/python3.12", "lib/python3.12"];
            assert_eq!(host.read(&tool), own.map(|part| format!("{prefix}/{part}")));
        }
    }
}
