//! Notes about a write that needs the folder around a grant.

use std::path::{Path, PathBuf};

use shutfast_api::{PolicyOption, policy_advice};
use shutfast_backends::is_sandboxes_own;

use super::failure::FailedRun;
use super::host_files::{HostFiles, may_be_granted, shown, why_not_advised};
use super::view::SandboxView;

/// For a path that could not be made, if it is in a folder that only leads to a grant.
pub(super) fn explain_creation(view: &SandboxView, path: &Path) -> Option<String> {
    if !view.capabilities.is_local || view.is_granted(path) {
        return None;
    }
    let grants = &view.report.grants;
    let leads_to_grant = |folder: &&Path| {
        let mut granted = grants.read.iter().chain(&grants.write);
        granted.any(|grant| Path::new(grant).starts_with(folder))
    };
    let leading = path.ancestors().skip(1).find(leads_to_grant)?;
    let is_systems = leading.starts_with("/etc") || shutfast_backends::is_system_path(leading);
    if is_systems || is_sandboxes_own(leading, view.policy, &view.layout.workspace) {
        return None;
    }
    let folder = match HostFiles::for_reader() {
        Some(_) => path.ancestors().find(|folder| folder.is_dir())?,
        None => leading,
    };
    Some(format!(
        "{} is not granted, so nothing written there would reach the host; {}",
        shown(folder),
        grant_folder(folder)
    ))
}

/// A file that is granted alone is a mount point, and its folder is not the host's.
pub(super) fn explain_replacement(run: &FailedRun) -> Option<String> {
    let granted = run.view.report.grants.write.iter().map(Path::new);
    let file = granted.filter(|path| path.is_file()).find(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        run.texts().any(|text| text.contains(&*name))
    })?;
    explain_lone_file(run.view, file)
}

/// For a file that could not be replaced, if it is granted alone.
pub(super) fn explain_lone_file(view: &SandboxView, file: &Path) -> Option<String> {
    let mut granted = view.report.grants.write.iter();
    let is_named = granted.any(|grant| Path::new(grant) == file);
    if !is_named || !file.is_file() || view.is_granted(file.parent()?) {
        return None;
    }
    Some(format!(
        "{} is granted without its folder, so it can only be changed in place; {}",
        shown(file),
        grant_folder(file.parent()?)
    ))
}

/// For the files that a run wrote beside a database that is granted alone.
pub(crate) fn explain_unsaved(files: &[PathBuf]) -> Option<String> {
    let first = files.first()?;
    let others = match files.len() - 1 {
        0 => String::new(),
        count => format!(" (with {count} more)"),
    };
    Some(format!(
        "{}{others} is not saved on the host, since only the database in its folder is granted; {}",
        shown(first),
        grant_folder(first.parent()?)
    ))
}

fn grant_folder(folder: &Path) -> String {
    let may_grant = match HostFiles::for_reader() {
        Some(host) => host.may_grant(folder),
        None => may_be_granted(folder),
    };
    if !may_grant {
        return why_not_advised(folder).into();
    }
    let option = PolicyOption::Write.set_to(folder.display());
    policy_advice(format_args!("grant the folder with {option}"))
}
