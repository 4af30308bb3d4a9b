//! Notes about a path that is absent from the sandbox, or read-only in it.

use std::path::{Path, PathBuf};

use shutfast_api::{Entrance, Feature, PolicyOption, policy_advice};
use shutfast_backends::is_system_path;

use super::failure::{FailedRun, has_any};
use super::host_files::{
    HostFiles, is_kernels, is_too_wide, may_be_granted, may_hold_credentials, shown,
    why_not_advised,
};
use super::named_paths::{implied_by, is_about_writing, module_files, paths_in, writes_to};
use super::view::{SandboxView, without_dots};
use super::{beside_grants, patterns};

const CANNOT_RUN: i32 = 126;
const READ_ONLY: [&str; 2] = ["read-only file system", "readonly database"];
/// A protected file is a mount point, which cannot be replaced.
const BUSY: &str = "resource busy";
const DENIED: [&str; 2] = ["permission denied", "accessdeniedexception"];
const ABSENT: [&str; 4] = [
    "no such file",
    "nosuchfileexception",
    "directory nonexistent",
    "can't cd to",
];
#[rustfmt::skip]
const PERHAPS_ABSENT: [&str; 10] = [
    "not exist", "not found", "cannot find", "could not find", "non-existent", "no files found",
    "unable to access", "filenotfounderror", "no module named", "not a directory",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PathFault {
    Absent,
    /// The words are also used of things that are not files, so the host must confirm the path.
    PerhapsAbsent,
    Denied,
    ReadOnly,
    Busy,
}

/// One failed use of a path.
pub(super) struct PathUse<'a> {
    pub named: &'a str,
    pub fault: PathFault,
    pub is_write: bool,
}

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    let fault = fault_in(line)?;
    let is_not_executable = fault == PathFault::Denied && run.exit_code == CANNOT_RUN;
    if !run.may_search() {
        return None;
    }
    let mut candidates = implied_by(line).map_or_else(|| paths_in(line), |path| vec![path]);
    // Only a workspace makes a module importable, and only the command line is advised to take one.
    let modules = module_files(line);
    if line.contains("No module named ") {
        candidates.clear();
    }
    if Entrance::current() == Entrance::CommandLine && run.view.policy.workspace.is_none() {
        candidates.extend(modules.iter().map(String::as_str));
    }
    let explained = candidates.into_iter().find_map(|named| {
        let path = run.view.resolve(named);
        if is_not_executable && (run.view.is_granted(&path) || is_system_path(&path)) {
            return None;
        }
        let is_write = is_about_writing(line) || run.texts().any(|code| writes_to(code, named));
        explain_use(
            run.view,
            &PathUse {
                named,
                fault,
                is_write,
            },
        )
    });
    match (explained, fault) {
        (None, PathFault::ReadOnly | PathFault::Busy) => unplaced_read_only(run, line, fault),
        (explained, _) => explained,
    }
}

/// The note for a working folder that the sandbox lacks.
pub(crate) fn explain_missing_folder(view: &SandboxView, named: &str) -> Option<String> {
    let used = PathUse {
        named,
        fault: PathFault::Absent,
        is_write: false,
    };
    view.capabilities
        .confines
        .then(|| explain_use(view, &used))?
}

fn fault_in(line: &str) -> Option<PathFault> {
    let lower = line.to_ascii_lowercase();
    if lower.starts_with("warning") || lower.starts_with("w: ") {
        None
    } else if has_any(&lower, &READ_ONLY) {
        Some(PathFault::ReadOnly)
    } else if lower.contains(BUSY) {
        Some(PathFault::Busy)
    } else if has_any(&lower, &DENIED) {
        Some(PathFault::Denied)
    } else if has_any(&lower, &ABSENT) {
        Some(PathFault::Absent)
    } else if has_any(&lower, &PERHAPS_ABSENT) || implied_by(line).is_some() {
        Some(PathFault::PerhapsAbsent)
    } else {
        None
    }
}

pub(super) fn explain_use(view: &SandboxView, used: &PathUse) -> Option<String> {
    let path = view.resolve(used.named);
    let is_absent = matches!(used.fault, PathFault::Absent | PathFault::PerhapsAbsent);
    if is_absent && let Some(needed) = patterns::path_needed_by(used.named) {
        let used = PathUse {
            named: &needed,
            ..*used
        };
        return outside(view, &used, &view.resolve(&needed));
    }
    if used.is_write
        && matches!(used.fault, PathFault::Denied | PathFault::Busy)
        && let Some(note) = beside_grants::explain_lone_file(view, &path)
    {
        return Some(note);
    }
    if used.fault == PathFault::Denied
        && let Some(note) = beside_grants::explain_creation(view, &path)
    {
        return Some(note);
    }
    // Hidden paths have a note of their own in every result.
    if view.is_hidden(&path) {
        return None;
    }
    // Without a root of its own, a sandbox meets some walls as a denied permission.
    let denial_is_ours = !view.has(Feature::PrivateRoot);
    match used.fault {
        PathFault::Busy => view.protected_path_at(&path).map(protected),
        PathFault::ReadOnly => read_only(view, &path, true),
        PathFault::Denied if denial_is_ours => {
            read_only(view, &path, used.is_write).or_else(|| outside(view, used, &path))
        }
        PathFault::Denied if used.is_write => read_only(view, &path, true),
        PathFault::Denied => None,
        PathFault::Absent | PathFault::PerhapsAbsent => outside(view, used, &path),
    }
}

fn read_only(view: &SandboxView, path: &Path, is_write: bool) -> Option<String> {
    if view.has(Feature::PrivateRoot)
        && let Some(path) = view.protected_path_at(path)
    {
        return Some(protected(path));
    }
    if let Some(grant) = view.read_grant_at(path) {
        return Some(read_grant(view, grant));
    }
    let is_systems = is_system_path(path) || (is_write && path.starts_with("/etc"));
    is_systems.then(|| {
        format!(
            "{} is part of the system, which is read-only; write in the workspace or the home folder instead",
            shown(path)
        )
    })
}

/// The complaint names no path, or one that is relative to a folder that the program moved to.
fn unplaced_read_only(run: &FailedRun, line: &str, fault: PathFault) -> Option<String> {
    let view = run.view;
    let grants = &view.report.grants;
    let is_in_line = |path: &&String| {
        let relative = path.strip_prefix(&view.report.workspace).unwrap_or(path);
        line.contains(relative.trim_start_matches('/'))
    };
    if let Some(path) = grants.protected.iter().find(is_in_line) {
        return Some(protected(Path::new(path)));
    }
    if fault == PathFault::Busy {
        return beside_grants::explain_replacement(run);
    }
    let mut read = grants.read.iter();
    match read.find(|grant| run.request.contains(*grant)) {
        Some(grant) => Some(read_grant(view, Path::new(grant))),
        // SQLite says this when it cannot make its journal.
        None if line.contains("readonly database") => beside_grants::explain_replacement(run),
        None => None,
    }
}

fn protected(path: &Path) -> String {
    let cause = format!(
        "{} is read-only, since programs on the host run it unasked",
        shown(path)
    );
    if may_hold_credentials(path) {
        return format!("{cause}; change it on the host");
    }
    format!("{cause}; {}", allow_changes(path))
}

fn read_grant(view: &SandboxView, grant: &Path) -> String {
    let name = shown(grant);
    let is_grant = |given: &PathBuf| given.canonicalize().is_ok_and(|real| real == grant);
    if !view.policy.read.iter().any(is_grant) || grant.ends_with("site-packages") {
        return format!(
            "{name} belongs to an interpreter, and is read-only; write in the workspace instead"
        );
    }
    if !may_be_granted(grant) {
        return format!("{name} is granted read-only; write in the workspace instead");
    }
    format!("{name} is granted read-only; {}", allow_changes(grant))
}

fn allow_changes(path: &Path) -> String {
    let option = PolicyOption::Write.set_to(path.display());
    policy_advice(format_args!("allow changes with {option}"))
}

/// The note for a path that the sandbox may lack only because it was not granted.
fn outside(view: &SandboxView, used: &PathUse, path: &Path) -> Option<String> {
    if !view.capabilities.is_local {
        return None;
    }
    let is_in_image = !view.capabilities.uses_host_programs()
        && (path.starts_with("/etc") || path.starts_with("/var"));
    // Of /etc the sandbox sees only a part, so a complaint about it is believed.
    let is_shown = is_system_path(path) && !path.starts_with("/etc");
    if is_in_image || is_shown || is_kernels(path) || path.parent().is_none() {
        return None;
    }
    match HostFiles::for_reader() {
        Some(host) => on_host(view, &host, used, path),
        None => perhaps_on_host(view, used, path),
    }
}

/// For the operator, who is told only of a path that the host really has.
fn on_host(view: &SandboxView, host: &HostFiles, used: &PathUse, path: &Path) -> Option<String> {
    let is_relative = Path::new(used.named).is_relative() && !used.named.starts_with('~');
    let in_workspace = path.strip_prefix(&view.layout.workspace);
    if view.is_granted(path) {
        // A link in a grant may lead out of it.
        if let Ok(real) = path.canonicalize() {
            let is_seen = view.is_granted(&real) || is_system_path(&real);
            return (!is_seen).then(|| not_granted(host, &real, used.is_write, None));
        }
        return is_relative.then(|| in_callers_folder(view, host, used, Path::new(used.named)))?;
    }
    if let Ok(relative) = in_workspace {
        return in_callers_folder(view, host, used, relative);
    }
    if is_relative {
        return in_callers_folder(view, host, used, Path::new(used.named));
    }
    if let Some(own_home) = view.home()
        && let Ok(rest) = path.strip_prefix(own_home)
    {
        let home = host.caller.home.as_ref()?;
        let path = home.join(rest);
        let is_wanted = !used.is_write && path != *home && host.has(&path);
        return is_wanted.then(|| not_granted(host, &path, false, Some(home)));
    }
    if host.has(path) {
        let is_vague = used.fault == PathFault::PerhapsAbsent && is_too_wide(path);
        return (!is_vague).then(|| not_granted(host, path, used.is_write, None));
    }
    let folder = path.parent()?;
    let is_creation = used.is_write || (used.fault == PathFault::Denied && !path.exists());
    (is_creation && host.has(folder)).then(|| not_granted(host, folder, true, None))
}

fn in_callers_folder(
    view: &SandboxView,
    host: &HostFiles,
    used: &PathUse,
    relative: &Path,
) -> Option<String> {
    let folder = host.caller.cwd.as_ref()?;
    let mut path = without_dots(&folder.join(relative));
    if used.is_write && !host.has(&path) {
        path.pop();
    }
    if path == *folder || !host.has(&path) {
        return None;
    }
    let name = shown(relative);
    let cause = format!("{name} is in your folder, which the sandbox does not work in");
    // Python refuses a workspace that its caller imports from, as the working folder often is.
    let can_work_there = Entrance::current() == Entrance::CommandLine
        && view.policy.workspace.is_none()
        && path.starts_with(folder)
        && host.may_grant(folder);
    if can_work_there {
        return Some(format!(
            "{cause}; work there with {}",
            PolicyOption::Workspace.set_to(".")
        ));
    }
    if view.is_granted(&path) {
        let is_same_folder = view.layout.workspace == *folder;
        return (!is_same_folder).then(|| format!("{cause}; use its full path, {}", shown(&path)));
    }
    let note = not_granted(host, &path, used.is_write, None);
    Some(match host.may_grant(&path) {
        true => format!("{note}, and use that full path"),
        false => note,
    })
}

/// `home` is given if the workload found the path through `~`, which must then mean the host's home.
fn not_granted(host: &HostFiles, path: &Path, is_write: bool, home: Option<&Path>) -> String {
    let cause = format!("{} is on the host but not in the sandbox", shown(path));
    if !host.may_grant(path) {
        return format!("{cause}; {}", why_not_advised(path));
    }
    let mut options = vec![grant_option(is_write).set_to(path.display())];
    if let Some(home) = home {
        options.push(PolicyOption::Env.set_to(format_args!("HOME={}", home.display())));
    }
    format!("{cause}; show it with {}", PolicyOption::together(&options))
}

/// For a tenant or a model. The note is the same whether or not the host has the path.
fn perhaps_on_host(view: &SandboxView, used: &PathUse, path: &Path) -> Option<String> {
    let is_own = path.starts_with(&view.layout.workspace)
        || view.home().is_some_and(|home| path.starts_with(home))
        || path.parent() == Some(Path::new("/tmp"));
    let is_wall = match used.fault {
        PathFault::Absent => view.capabilities.uses_host_programs(),
        fault => fault == PathFault::Denied,
    };
    if is_own || !is_wall || view.is_granted(path) || !used.named.starts_with('/') {
        return None;
    }
    let cause = format!(
        "{} is outside what the sandbox sees of the host",
        shown(path)
    );
    let target = if used.is_write { path.parent()? } else { path };
    if !may_be_granted(target) {
        return Some(format!("{cause}; {}", why_not_advised(target)));
    }
    let option = grant_option(used.is_write).set_to(target.display());
    let advice = policy_advice(format_args!("show it with {option}"));
    Some(format!("{cause}; if the host has it, {advice}"))
}

fn grant_option(is_write: bool) -> PolicyOption {
    if is_write {
        PolicyOption::Write
    } else {
        PolicyOption::Read
    }
}
