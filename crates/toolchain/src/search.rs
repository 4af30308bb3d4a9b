//! From a program's name, or a language, to a toolchain.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Error, Language};

use crate::caller::{HostEnvironment, has_slash};
use crate::toolchain::Toolchain;
use crate::writable::WritableFolders;
use crate::{env_managers, files, install, names, rustup, standalone, tool_versions, venv, volta};

impl HostEnvironment {
    /// What `run -- PROGRAM` needs. `None` means that it runs as given, with no grant.
    pub fn interpreter(
        &self,
        program: &OsStr,
        writable: &[PathBuf],
    ) -> Result<Option<Toolchain>, Error> {
        // A relative path means a file in the sandbox's working folder, not in ours.
        if has_slash(program) && Path::new(program).is_relative() {
            return Ok(None);
        }
        let writable = WritableFolders(writable);
        let Some(found) = self.resolve_shims(program, &writable)? else {
            return Ok(None);
        };
        let Some(tool) = self.find_toolchain(&found, &writable)? else {
            return Ok(None);
        };
        let sandbox_finds_the_same = if has_slash(program) {
            tool.program == found && found == program && files::is_system(&found)
        } else {
            files::in_system_bin(&tool.program) && tool.program.ends_with(program)
        };
        let is_known = !tool.bin.is_empty() || names::is_known(files::name(&found));
        let is_needed = !tool.read.is_empty() || (is_known && !sandbox_finds_the_same);
        Ok(is_needed.then_some(tool))
    }

    /// What runs source code in this language. `python` is the operator's choice of interpreter.
    pub fn toolchain(
        &self,
        language: Language,
        python: Option<&Path>,
        writable: &[PathBuf],
    ) -> Result<Toolchain, Error> {
        let writable = WritableFolders(writable);
        if let (Language::Python, Some(python)) = (language, python) {
            return self.named_python(python, &writable);
        }
        let names = program_names(language);
        // A program that cannot be shown, such as an unknown manager's shim, gives way to the system's.
        let mut usual_bins = Vec::new();
        if let Some(java_home) = &self.java_home {
            usual_bins.push(java_home.join("bin"));
        }
        usual_bins.extend(files::SYSTEM_BINS.map(PathBuf::from));
        usual_bins.push("/usr/local/go/bin".into());
        let on_path = names.iter().map(PathBuf::from);
        let elsewhere = usual_bins
            .iter()
            .flat_map(|bin| names.iter().map(move |name| bin.join(name)));
        for candidate in on_path.chain(elsewhere) {
            let Some(found) = self.resolve_shims(candidate.as_os_str(), &writable)? else {
                continue;
            };
            let Some(tool) = self.find_toolchain(&found, &writable)? else {
                continue;
            };
            match language {
                Language::Java if !has_compiler(&tool.program) => continue,
                Language::Rust if !has_linker(&tool) => {
                    return Err(Error::invalid(
                        "rustc links with `cc`, which is not installed on this host",
                        "install it, for example with `apt install gcc`",
                    ));
                }
                _ => return Ok(tool),
            }
        }
        Err(self.not_found(language))
    }

    /// Explains why no program runs this language.
    fn not_found(&self, language: Language) -> Error {
        let name = if language == Language::Java {
            "javac"
        } else {
            program_names(language)[0]
        };
        let package = debian_package(language);
        let remedy = format!("install it, for example with `apt install {package}`");
        match self.locate(name.as_ref()) {
            Some(path) => Error::invalid(
                format!(
                    "cannot run {language}: {} is in no install that can be shown to a sandbox",
                    quoted(&path.to_string_lossy())
                ),
                format!("put the real install's bin folder first on PATH, or {remedy}"),
            ),
            None => Error::invalid(
                format!("cannot run {language}: `{name}` is not installed on this host"),
                remedy,
            ),
        }
    }

    /// What a project's venv needs from outside itself. A venv that is broken, or whose base is no recognised
    /// install, gets nothing, and fails inside if it is used.
    pub fn base_of_venv(&self, folder: &Path, writable: &[PathBuf]) -> Vec<PathBuf> {
        let Ok(Some(tool)) =
            venv::containing(self, &folder.join("bin/python"), &WritableFolders(writable))
        else {
            return Vec::new();
        };
        tool.without_unrelated_files()
            .read
            .into_iter()
            .filter(|path| !path.starts_with(folder) && !files::is_system(path))
            .collect()
    }

    fn named_python(&self, python: &Path, writable: &WritableFolders) -> Result<Toolchain, Error> {
        let refuse = |problem| {
            Error::invalid(
                format!(
                    "the Python interpreter {} {problem}",
                    quoted(&python.to_string_lossy())
                ),
                "name the bin/python of a venv or an install, as `sys.executable` gives it",
            )
        };
        let found = self.resolve_shims(python.as_os_str(), writable)?;
        let found = found.ok_or_else(|| refuse("is missing or not executable"))?;
        self.find_toolchain(&found, writable)?
            .ok_or_else(|| refuse("is in no venv or Python install"))
    }

    /// The program that the host would end up running.
    pub(crate) fn resolve_shims(
        &self,
        program: &OsStr,
        writable: &WritableFolders,
    ) -> Result<Option<PathBuf>, Error> {
        let mut matches = self.matches(program);
        let Some(first) = matches.next() else {
            return Ok(None);
        };
        // A shim that was named by its path also falls back on PATH.
        let name = first.file_name().unwrap_or_default().to_owned();
        let on_path = self.matches(&name).take_while(|_| has_slash(program));
        for found in std::iter::once(first).chain(matches).chain(on_path) {
            if rustup::is_proxy(&found) {
                return rustup::target(self, files::name(&found), writable).map(Some);
            }
            let name = files::name(&found);
            let target = if let Some((manager, root)) = env_managers::of_shim(&found) {
                env_managers::target(self, manager, root, name, writable)?
            } else if let Some(installs) = tool_versions::installs_of_shim(&found) {
                tool_versions::target(self, &installs, name, writable)
            } else if let Some(root) = volta::root_of_shim(&found) {
                volta::target(self, root, name, writable)
            } else {
                return Ok(Some(found));
            };
            // A shim with no version chosen gives way to the next program of that name.
            if target.is_some() {
                return Ok(target);
            }
        }
        Ok(None)
    }

    /// Follows the program's links as far as the system, a venv or an install.
    pub(crate) fn find_toolchain(
        &self,
        program: &Path,
        writable: &WritableFolders,
    ) -> Result<Option<Toolchain>, Error> {
        let chain = files::link_chain(program);
        for (at, step) in chain.iter().enumerate() {
            let in_system = || {
                chain[at..].iter().all(|step| files::is_system(step))
                    && files::leads_into_system(step)
            };
            if files::in_system_bin(step) && in_system() {
                return Ok(Some(Toolchain::system(step.clone())));
            }
            if let Some(program) = files::in_nix_store(step) {
                return Ok(Some(Toolchain::system(program)));
            }
            // A link that a workload could have made may lead to an install, but not into a venv,
            // which may hold private code.
            let is_through_writable_link =
                chain[..at].iter().any(|link| writable.contains_entry(link));
            let venv = if is_through_writable_link {
                None
            } else {
                venv::containing(self, step, writable)?
            };
            let found = venv
                .or_else(|| install::containing(self, step))
                .or_else(|| standalone::containing(step).filter(|_| !is_through_writable_link));
            if let Some(mut tool) = found {
                for folder in chain[..=at].iter().filter_map(|step| step.parent()) {
                    writable.check_links_to(folder)?;
                }
                tool.read = without_redundant(tool.read);
                return Ok(Some(tool));
            }
            if in_system() {
                return Ok(Some(Toolchain::system(step.clone())));
            }
        }
        Ok(None)
    }
}

/// Drops what the system or another of the paths already shows.
pub(crate) fn without_redundant(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.retain(|path| !(files::is_system(path) && files::leads_into_system(path)));
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

/// The programs that can run a language, best first.
fn program_names(language: Language) -> &'static [&'static str] {
    match language {
        Language::Python => &["python3", "python"],
        Language::Bash => &["bash"],
        Language::Sh => &["sh"],
        Language::JavaScript => &["node", "nodejs"],
        Language::C => &["cc", "gcc", "clang"],
        Language::Cpp => &["c++", "g++", "clang++"],
        Language::Java => &["java"],
        Language::Go => &["go"],
        Language::Rust => &["rustc"],
    }
}

fn debian_package(language: Language) -> &'static str {
    match language {
        Language::Python => "python3",
        Language::Bash => "bash",
        Language::Sh => "dash",
        Language::JavaScript => "nodejs",
        Language::C => "gcc",
        Language::Cpp => "g++",
        Language::Java => "default-jdk-headless",
        Language::Go => "golang-go",
        Language::Rust => "rustc",
    }
}

/// Whether `javac` is beside this `java`. A bare runtime cannot run source files.
fn has_compiler(java: &Path) -> bool {
    java.canonicalize()
        .is_ok_and(|java| java.with_file_name("javac").exists())
}

fn has_linker(rust: &Toolchain) -> bool {
    let system = files::SYSTEM_BINS.iter().map(Path::new);
    rust.bin
        .iter()
        .map(PathBuf::as_path)
        .chain(system)
        .any(|bin| files::is_executable(&bin.join("cc")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    #[test]
    fn system_programs_and_relative_paths_need_nothing() {
        let host = FakeHost::new();
        host.python("work/py");
        let caller = host.caller(&["/usr/bin", "/bin"]);
        for program in ["/bin/sh", "sh", "py/bin/python3", "no-such-program", "/"] {
            assert!(
                caller.interpreter(program.as_ref(), &[]).unwrap().is_none(),
                "{program}"
            );
        }
    }

    #[test]
    fn a_link_into_a_venv_is_followed_unless_a_workload_could_have_made_it() {
        let host = FakeHost::new();
        host.venv("pipx/black", host.python("base"));
        let script = host.program("pipx/black/bin/black", "");
        host.link("home/.local/bin/black", &script);
        host.link("work/bin/black", &script);
        assert_eq!(
            host.find(&["home/.local/bin"], "black")
                .unwrap()
                .unwrap()
                .program,
            script
        );
        assert!(host.find(&["work/bin"], "black").unwrap().is_none());
        host.link("work/venv", host.at("pipx/black"));
        assert!(host.find(&["work/venv/bin"], "python").is_err());
    }

    #[test]
    fn a_program_that_cannot_be_shown_gives_way_to_the_systems() {
        let host = FakeHost::new();
        host.program("shims/sh", "");
        let tool = host
            .caller(&["shims"])
            .toolchain(Language::Sh, None, &[])
            .unwrap();
        assert!(
            files::in_system_bin(&tool.program) && tool.read.is_empty(),
            "{tool:?}"
        );
    }

    #[test]
    fn a_named_python_is_never_swapped_for_another() {
        let host = FakeHost::new();
        host.python("base");
        host.program("work/wrapper", "");
        let caller = host.caller(&["base/bin"]);
        let named = |python| caller.toolchain(Language::Python, Some(Path::new(python)), &[]);
        assert_eq!(
            named("../base/bin/python3").unwrap().program,
            host.at("base/bin/python3")
        );
        assert!(
            named("./missing")
                .unwrap_err()
                .message
                .contains("is missing")
        );
        assert!(
            named("./wrapper")
                .unwrap_err()
                .message
                .contains("in no venv")
        );
    }
}
