//! Picks out of an error message the words that may be the path that it is about.

use super::failure::{after, has_any};

const MAX_PATHS: usize = 8;
const QUOTES: [(char, char); 5] = [
    ('\'', '\''),
    ('"', '"'),
    ('‘', '’'),
    ('`', '`'),
    ('`', '\''),
];
/// Complaints about a project's file that do not name it.
const IMPLIED: [(&str, &str); 4] = [
    ("not a git repository", ".git"),
    ("no makefile found", "Makefile"),
    ("go.mod file not found", "go.mod"),
    ("there is no POM in this directory", "pom.xml"),
];
#[rustfmt::skip]
const WRITE_COMPLAINTS: [&str; 16] = [
    "cannot create", "can't create", "ould not create", "nable to create", "cannot touch", "cannot remove",
    "cannot move", "annot save", "cannot write", "ould not write", "for writing", "output file", "mkdir",
    "temporary file", "cp: target", "mv: target",
];
const WRITING_CALLS: [&str; 6] = [
    "to_csv(",
    "to_parquet(",
    "savefig(",
    "save(",
    "makedirs(",
    "writeFileSync(",
];

pub(super) fn implied_by(line: &str) -> Option<&'static str> {
    let (_, path) = IMPLIED.iter().find(|(phrase, _)| line.contains(phrase))?;
    Some(path)
}

/// The files that an import in Python or Node.js may have been looking for.
pub(super) fn module_files(line: &str) -> Vec<String> {
    let named_after = |marker| Some(*quoted_in(after(line, marker)?).first()?);
    if let Some(module) = named_after("No module named ") {
        let package = module.split('.').next().unwrap_or(module);
        return vec![format!("{package}.py"), format!("{package}/__init__.py")];
    }
    match named_after("Cannot find module ") {
        Some(module) => vec![format!("{module}.js"), format!("node_modules/{module}")],
        None => Vec::new(),
    }
}

/// The likeliest come first.
pub(super) fn paths_in(line: &str) -> Vec<&str> {
    let mut paths = quoted_in(line);
    let has_quotes = !paths.is_empty();
    let mut fields: Vec<_> = line.split(": ").collect();
    if fields.len() > 2 {
        // This is the name of the program that complains.
        fields.remove(0);
    }
    for field in fields {
        // Java puts the cause in brackets after the path.
        let field = field.rsplit_once(" (").map_or(field, |(path, _)| path);
        let from_slash = field.find(" /").map(|at| &field[at + 1..]);
        if !has_quotes {
            paths.push(from_slash.unwrap_or(field));
            paths.push(field.rsplit(' ').next().unwrap_or(field));
        }
        let words = field.split(' ').filter(|word| word.starts_with('/'));
        paths.extend(words.map(|word| word.trim_end_matches([',', '.', ':', ';', ')'])));
    }
    paths.retain(|path| !path.is_empty());
    paths.dedup();
    paths.truncate(MAX_PATHS);
    paths
}

/// An apostrophe inside a word, as in "can't", is no quote.
pub(super) fn quoted_in(line: &str) -> Vec<&str> {
    let mut found = Vec::new();
    let mut rest = line;
    while found.len() < MAX_PATHS
        && let Some(at) = rest.find(QUOTES.map(|(opening, _)| opening))
    {
        let is_in_word = rest[..at].ends_with(char::is_alphanumeric);
        let mut chars = rest[at..].chars();
        let opening = chars.next();
        rest = chars.as_str();
        let closes = |c| {
            QUOTES
                .iter()
                .any(|pair| (Some(pair.0), pair.1) == (opening, c))
        };
        if !is_in_word && let Some((inner, after)) = rest.split_once(closes) {
            found.push(inner);
            rest = after;
        }
    }
    found
}

pub(super) fn is_about_writing(line: &str) -> bool {
    has_any(line, &WRITE_COMPLAINTS)
}

/// Whether the code opens this very path for writing. Python's errors do not say.
pub(super) fn writes_to(code: &str, path: &str) -> bool {
    code.match_indices(path).any(|(at, _)| {
        let before = code[..at].trim_end_matches(['\'', '"']);
        let after = code[at + path.len()..].trim_start_matches(['\'', '"']);
        let mode = after.strip_prefix(',').unwrap_or_default().trim_start();
        let mode = mode.trim_start_matches("mode=").strip_prefix(['\'', '"']);
        mode.is_some_and(|mode| mode.starts_with(['w', 'a', 'x']))
            || after.starts_with(").write_")
            || before.trim_end().ends_with('>')
            || WRITING_CALLS.iter().any(|call| before.ends_with(call))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_is_found_in_each_programs_words() {
        for line in [
            "cat: '/a b/c': No such file or directory",
            "python3: can't open file '/a b/c': [Errno 2] No such file or directory",
            "mkdir: cannot create directory ‘/a b/c’: Read-only file system",
            "sh: 0: cannot open /a b/c: No such file",
            "./run.sh: line 3: /a b/c: Permission denied",
            "java.io.FileNotFoundException: /a b/c (No such file or directory)",
            "open /a b/c: no such file or directory",
        ] {
            assert!(paths_in(line).contains(&"/a b/c"), "{line}");
        }
    }

    #[test]
    fn a_write_to_another_path_does_not_count() {
        let code = "open('/out', 'w').write(open('/in').read())";
        assert!(writes_to(code, "/out"));
        assert!(!writes_to(code, "/in"));
    }
}
