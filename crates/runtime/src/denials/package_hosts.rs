//! The hosts that a package manager needs. Most download from a second host, which no error names in advance.

use std::fs;
use std::path::{Path, PathBuf};

use shutfast_api::decoding::read_text;
use shutfast_policy::{Destination, Host};

use super::destinations::urls_in;
use super::failure::{FailedRun, after};
use super::view::SandboxView;

/// Without a network pip is not told that it may install, so a distribution's pip stops before it connects.
pub(super) const PIP_REFUSES: &str = "externally-managed-environment";
const PIP: [&str; 3] = [
    "after connection broken by",
    "No matching distribution",
    PIP_REFUSES,
];
const CARGO: [&str; 2] = ["as a dependency of package", "spurious network error"];
/// The file in which pip defines its default index.
const PIP_INDEX_SOURCE: &str = "pip/_internal/models/index.py";
const MAX_SOURCE_BYTES: usize = 64 << 10;

pub(super) fn is_pip(run: &FailedRun) -> bool {
    run.says(&PIP)
}

/// Every host that the failed program needs, given the one that it was seen to want.
pub(super) fn needed(run: &FailedRun, wanted: Option<Destination>) -> Vec<Destination> {
    if is_pip(run) {
        return for_pip(run, wanted);
    }
    let Some(wanted) = wanted else {
        return Vec::new();
    };
    let sibling = |first: &str, second: &str| {
        let host = wanted.host.to_string();
        let domain = host.strip_prefix(first)?;
        Destination::parse(&format!("{second}{domain}"), wanted.port).ok()
    };
    let second = if run.says(&CARGO) {
        sibling("index.", "static.")
    } else if run.says(&["/@v/"]) {
        // Go checks each module against a database of checksums.
        sibling("proxy.", "sum.")
    } else if run.says(&["/simple/"]) {
        pip_defaults(run.view).and_then(|[index, files]| (index == wanted).then_some(files))
    } else {
        None
    };
    [Some(wanted), second].into_iter().flatten().collect()
}

fn for_pip(run: &FailedRun, wanted: Option<Destination>) -> Vec<Destination> {
    let listed = run
        .texts()
        .find_map(|line| after(line, "Looking in indexes: "));
    let mut hosts: Vec<_> = urls_in(listed.unwrap_or_default()).collect();
    let defaults = pip_defaults(run.view);
    if hosts.is_empty() {
        let names_an_index = run.request.contains("--index-url") || run.request.contains(" -i ");
        if !names_an_index && let Some([index, _]) = &defaults {
            hosts.push(index.clone());
        }
        if let Some(wanted) = wanted.filter(|wanted| !hosts.contains(wanted)) {
            hosts.push(wanted);
        }
    }
    if let Some([index, files]) = defaults
        && hosts.contains(&index)
        && !hosts.contains(&files)
    {
        hosts.push(files);
    }
    hosts
}

/// pip's default index and the host of its files, from a copy of pip that the sandbox can read and not change.
fn pip_defaults(view: &SandboxView) -> Option<[Destination; 2]> {
    let granted = view.report.grants.read.iter().map(PathBuf::from);
    let libraries = granted.flat_map(|grant| [grant.join("lib"), grant]);
    let mut libraries = libraries.chain(["/usr/local/lib".into(), "/usr/lib".into()]);
    let source = libraries.find_map(|library| pip_source_in(&library))?;
    let mut strings = after(&source, "\nPyPI = ")?.split('"').skip(1).step_by(2);
    let index = Destination::of_url(strings.next()?).ok()?;
    let host: Host = strings.next()?.parse().ok()?;
    let files = Destination {
        host,
        port: index.port,
    };
    Some([index, files])
}

/// A folder that cannot be read holds no pip that the sandbox could run.
fn pip_source_in(library: &Path) -> Option<String> {
    let entries = fs::read_dir(library).ok()?.flatten();
    let pythons =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    let sites = pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.path().join(site)));
    let mut sources = sites.map(|site| site.join(PIP_INDEX_SOURCE));
    read_text(&sources.find(|source| source.is_file())?, MAX_SOURCE_BYTES).ok()
}
