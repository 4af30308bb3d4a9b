//! Takes files out of what an install shows. A grant has no exceptions, so a folder gives way to its other entries.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::files::{self, COMMON_FOLDERS, has_real_entry};
use crate::names;

/// Version managers keep each install in a folder of its own, one or two levels beneath one of these.
const MANAGERS_FOLDERS: [&str; 6] = [
    "candidates",
    "installs",
    "tools/image",
    "toolchains",
    "uv/python",
    "versions",
];
/// These mark an environment, all of which its package manager installed.
const ENVIRONMENT_MARKERS: [&str; 2] = ["conda-meta", "pyvenv.cfg"];
/// These mark a JDK, Go, Maven and Gradle. Each comes as a whole tree, to which a user adds only in `bin`.
const TREE_MARKERS: [&str; 4] = ["release", "pkg/tool", "bin/m2.conf", "lib/plugins"];
/// What toolchains put in the common folders beside their well-known programs, without version numbers.
const OWN_NAMES: &str = "dtrace erb gradle gradle.bat idle itcl keytool m2.conf mvn mvn.cmd mvnDebug mvnDebug.cmd \
                         mvnyjp node_modules pip pkgconfig pydoc racc rbs rdbg rdoc ri rust-gdb rust-gdbgui rust-lldb \
                         rustlib tcl thread tk";
/// The script that pip writes for a package's command is a few lines long.
const MAX_ENTRY_POINT_BYTES: usize = 1024;

/// The same paths without those in `left_out`.
pub(crate) fn without(paths: Vec<PathBuf>, left_out: &[PathBuf]) -> Vec<PathBuf> {
    if left_out.is_empty() {
        return paths;
    }
    // A grant of a link shows its target, so one is kept only if that is shown anyway.
    let (mut links, mut pending): (Vec<_>, Vec<_>) = paths
        .into_iter()
        .partition(|path| path.is_symlink() && (path.is_dir() || library_holding(path).is_some()));
    let mut kept = Vec::new();
    while let Some(path) = pending.pop() {
        if !left_out.iter().any(|other| other.starts_with(&path)) {
            kept.push(path);
        } else if !left_out.contains(&path) {
            let (inner_links, others): (Vec<_>, Vec<_>) =
                entries_of(&path).partition(|entry| entry.is_symlink());
            links.extend(inner_links);
            pending.extend(others);
        }
    }
    let shown: Vec<_> = kept
        .iter()
        .filter_map(|path| path.canonicalize().ok())
        .collect();
    let is_shown = |real: PathBuf| shown.iter().any(|path| real.starts_with(path));
    links.retain(|link| link.canonicalize().is_ok_and(is_shown));
    kept.extend(links);
    kept.sort();
    kept
}

/// The same paths without what a user keeps beside a toolchain, in a prefix such as `~/tools`.
pub(crate) fn without_unrelated(paths: Vec<PathBuf>) -> Vec<PathBuf> {
    // `lib` may have given way to its entries already.
    let libraries = paths.iter().filter_map(|path| library_holding(path));
    let folders: BTreeSet<_> = paths
        .iter()
        .map(PathBuf::as_path)
        .chain(libraries)
        .collect();
    let unrelated: Vec<_> = folders.into_iter().flat_map(unrelated_in).collect();
    without(paths, &unrelated)
}

fn library_holding(entry: &Path) -> Option<&Path> {
    entry.parent().filter(|folder| folder.ends_with("lib"))
}

fn unrelated_in(folder: &Path) -> Vec<PathBuf> {
    let name = files::name(folder);
    let Some(prefix) = folder.parent().filter(|_| COMMON_FOLDERS.contains(&name)) else {
        return Vec::new();
    };
    let has = |marker: &&str| has_real_entry(prefix, marker);
    if is_managed(prefix)
        || ENVIRONMENT_MARKERS.iter().any(has)
        || (name != "bin" && TREE_MARKERS.iter().any(has))
    {
        return Vec::new();
    }
    let is_unrelated =
        |entry: &PathBuf| !has_own_name(entry) && !entry.is_symlink() && !is_entry_point(entry);
    let unrelated: Vec<_> = entries_of(folder).filter(is_unrelated).collect();
    // Compiled programs alone are no reason to spend a mount on each entry.
    if unrelated.iter().all(|entry| files::is_compiled(entry)) {
        return Vec::new();
    }
    unrelated
}

fn is_managed(prefix: &Path) -> bool {
    let mut above = prefix.ancestors().skip(1).take(2);
    above.any(|folder| MANAGERS_FOLDERS.iter().any(|each| folder.ends_with(each)))
}

fn has_own_name(entry: &Path) -> bool {
    let name = files::name(entry);
    let is_library = name.starts_with("lib") && (name.contains(".so") || name.ends_with(".a"));
    let name = name.trim_end_matches("-config");
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-".contains(c));
    let is_own =
        |name| names::is_known(name) || OWN_NAMES.split_whitespace().any(|own| own == name);
    is_library || is_own(name) || is_own(stem) || name.starts_with("2to3")
}

/// Whether pip or RubyGems wrote this script to start a package's command.
fn is_entry_point(entry: &Path) -> bool {
    files::text(entry).is_some_and(|text| {
        let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let is_pips = text.len() <= MAX_ENTRY_POINT_BYTES
            && text.lines().filter(is_code).all(is_entry_point_line);
        (is_pips && text.contains("sys.exit("))
            || text.contains("This file was generated by RubyGems")
    })
}

fn is_entry_point_line(line: &str) -> bool {
    let starts = [
        "'''exec'",
        "' '''",
        "import ",
        "from ",
        "if __name__",
        "if sys.argv[0]",
        "elif sys.argv[0]",
        "sys.argv[0] =",
        "sys.exit(",
    ];
    starts
        .iter()
        .any(|start| line.trim_start().starts_with(start))
}

fn entries_of(folder: &Path) -> impl Iterator<Item = PathBuf> {
    files::names_in(folder)
        .into_iter()
        .map(|name| folder.join(name))
}
