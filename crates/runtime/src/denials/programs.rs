//! Notes about a program or a shared library that the host has and the sandbox lacks.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Entrance, PolicyOption};
use shutfast_backends::is_system_path;

use super::failure::{FailedRun, after};
use super::host_files::{HostFiles, shown};
use super::view::{SandboxView, without_dots};

const NO_LIBRARY: &str = ": cannot open shared object file";
/// What stands before and after a program's name when a shell or a language cannot start it.
const NOT_FOUND: [(&str, &str); 10] = [
    ("command not found: ", ""),
    (": ", ": command not found"),
    (": ", ": not found"),
    (": ", ": bad interpreter"),
    (": ", ": No such file or directory"),
    (": ", ": Permission denied"),
    ("No such file or directory: ", ""),
    (" ", " ENOENT"),
    ("exec: ", ": executable file not found"),
    ("Cannot run program ", ": error=2"),
];
/// An executable's search path is near its start, and the loader's cache is smaller than this.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
const MAX_LIBRARY_FOLDERS: usize = 64;

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    if !run.view.capabilities.uses_host_programs() {
        return None;
    }
    if let Some((before, _)) = line.split_once(NO_LIBRARY) {
        return run
            .may_search()
            .then(|| missing_library(run.view, before))?;
    }
    let name = NOT_FOUND.iter().find_map(|(start, end)| {
        let before = if end.is_empty() {
            line
        } else {
            line.split_once(end)?.0
        };
        let (_, name) = before.rsplit_once(start)?;
        Some(name.trim_matches(['\'', '"', '‘', '’']))
    })?;
    // The same words are used of a data file that happens to be named like a program.
    let is_about_starting = matches!(run.exit_code, 126 | 127)
        || line.contains("not found")
        || run.says(&["_execute_child", "spawn", "Cannot run program", "Error 127"]);
    (is_about_starting && run.may_search()).then(|| explain_missing_program(run.view, name))?
}

/// The note for a program that the operator's own shell would find.
pub(crate) fn explain_missing_program(view: &SandboxView, name: &str) -> Option<String> {
    let is_bare = !name.contains('/');
    if !view.capabilities.uses_host_programs() || !view.capabilities.confines {
        return None;
    }
    let host = HostFiles::for_reader()?;
    let program = host.caller.locate(name.as_ref())?;
    let cause = format!("{} is on the host but not in the sandbox", quoted(name));
    if !is_bare && !name.starts_with('/') && view.policy.workspace.is_none() {
        let folder = host.caller.cwd.as_ref()?;
        if Entrance::current() == Entrance::CommandLine
            && program.starts_with(folder)
            && host.may_grant(folder)
        {
            let option = PolicyOption::Workspace.set_to(".");
            return Some(format!("{cause}; work in this folder with {option}"));
        }
    }
    let mut needed = host.caller.folders_needed_by(&program);
    needed.retain(|path| !view.is_granted(path) && !is_system_path(path));
    if !needed
        .iter()
        .all(|path| host.may_grant(path) || is_only_a_program(path))
    {
        return Some(format!(
            "{cause}; it lies among files that may hold credentials, so install it elsewhere"
        ));
    }
    let is_found_by_name = is_bare || name.starts_with('/');
    let by_path = format!("call it as {}", shown(&program));
    let option = PolicyOption::Read.set_to_all(needed.iter().map(|path| path.display()));
    match (needed.is_empty(), is_found_by_name) {
        (false, true) => Some(format!("{cause}; show it with {option}")),
        (false, false) => Some(format!("{cause}; show it with {option}, and {by_path}")),
        (true, _) if is_bare && view.is_granted(&program) => Some(format!(
            "{} is not on the sandbox's PATH; {by_path}",
            quoted(name)
        )),
        (true, _) => None,
    }
}

/// Installers put programs in folders such as `~/.tool/bin`, beside the tool's settings.
fn is_only_a_program(path: &Path) -> bool {
    let is_in_bin =
        |path: &Path| path.ends_with("bin") || path.parent().is_some_and(|up| up.ends_with("bin"));
    let is_installed = |real: PathBuf| {
        let is_package = real.ends_with("lib") || real.ends_with("node_modules");
        (is_in_bin(&real) || is_package) && !shutfast_protect::is_named_as_secret(&real)
    };
    path.canonicalize().is_ok_and(is_installed)
}

/// `before` is the complaint up to the library's name, as in `tool: error while loading shared libraries: libx.so`.
fn missing_library(view: &SandboxView, before: &str) -> Option<String> {
    let host = HostFiles::for_reader()?;
    let name = before.rsplit(' ').next()?;
    if name.is_empty() || name.contains('/') {
        return None;
    }
    let is_missing = |folder: &PathBuf| {
        host.has(&folder.join(name)) && !is_system_path(folder) && host.may_grant(folder)
    };
    let cause = format!(
        "the library {} is on the host but not in the sandbox",
        quoted(name)
    );
    let program = before
        .split_once(": error while loading")
        .map(|(program, _)| program);
    let known = folders_known_to_the_loader(&host, program, name);
    if let Some(folder) = known
        .iter()
        .find(|folder| is_missing(folder) && !view.is_granted(folder))
    {
        return Some(format!(
            "{cause}; show it with {}",
            PolicyOption::Read.set_to(folder.display())
        ));
    }
    let search_path = std::env::var_os("LD_LIBRARY_PATH")?;
    let folder = std::env::split_paths(&search_path)
        .find(|folder| folder.is_absolute() && is_missing(folder))?;
    let options = [
        PolicyOption::Read.set_to(folder.display()),
        PolicyOption::Env.set_to(format_args!("LD_LIBRARY_PATH={}", folder.display())),
    ];
    Some(format!(
        "{cause}; show it with {}",
        PolicyOption::together(&options)
    ))
}

/// The program's own search path, and where the loader's cache has the library.
fn folders_known_to_the_loader(
    host: &HostFiles,
    program: Option<&str>,
    library: &str,
) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    let program = program.and_then(|name| host.caller.locate(name.as_ref()));
    if let Some(program) = program.and_then(|path| path.canonicalize().ok()) {
        let origin = program.parent().unwrap_or(&program);
        let strings = strings_in(&program);
        let entries = strings.iter().flat_map(|list| list.split(':'));
        let expand = |entry: &str| match after(entry, "$ORIGIN").or(after(entry, "${ORIGIN}")) {
            Some(rest) => Some(without_dots(&origin.join(rest.trim_start_matches('/')))),
            None => entry.starts_with('/').then(|| PathBuf::from(entry)),
        };
        folders.extend(entries.filter_map(expand).take(MAX_LIBRARY_FOLDERS));
    }
    for cached in strings_in(Path::new("/etc/ld.so.cache")) {
        if let Some((folder, name)) = cached.rsplit_once('/')
            && name == library
        {
            folders.push(folder.into());
        }
    }
    folders
}

/// The strings with a slash or a `$` near the start of a binary file. One that cannot be read has none.
fn strings_in(path: &Path) -> Vec<String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_SEARCHED_BYTES).read_to_end(&mut bytes));
    if read.is_err() {
        return Vec::new();
    }
    let strings = bytes.split(|byte| *byte == 0);
    let paths = strings.filter(|string| string.starts_with(b"/") || string.starts_with(b"$"));
    paths
        .map(|path| String::from_utf8_lossy(path).into_owned())
        .collect()
}
