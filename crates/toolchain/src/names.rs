//! The names of the programs of each toolchain.

pub(crate) const NODE: [&str; 4] = ["node", "npm", "npx", "corepack"];
pub(crate) const JAVA: [&str; 6] = ["java", "javac", "jar", "javadoc", "javap", "jshell"];
pub(crate) const GO: [&str; 2] = ["go", "gofmt"];
pub(crate) const RUBY: [&str; 6] = ["ruby", "gem", "bundle", "bundler", "rake", "irb"];
pub(crate) const RUST: [&str; 7] = [
    "rustc",
    "cargo",
    "rustdoc",
    "rustfmt",
    "cargo-fmt",
    "cargo-clippy",
    "clippy-driver",
];

/// Whether this is the name of an interpreter, a compiler or one of their tools.
pub(crate) fn is_known(name: &str) -> bool {
    is_python(name)
        || [&NODE[..], &JAVA, &GO, &RUBY, &RUST]
            .iter()
            .any(|names| names.contains(&name))
}

/// Whether the name is `python`, `python3.13t`, `pypy3` or the like. Standard libraries are named the same way.
pub(crate) fn is_python(name: &str) -> bool {
    let version = name
        .strip_prefix("python")
        .or_else(|| name.strip_prefix("pypy"));
    version.is_some_and(|version| {
        version
            .trim_end_matches(['t', 'd', 'm'])
            .chars()
            .all(|c| c.is_ascii_digit() || c == '.')
    })
}
