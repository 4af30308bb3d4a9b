//! The Python that runs cells, as one script. Its modules are in `python/_shutfast`.
//!
//! The script holds each module's source as a string, and compiles a module only when it is first imported.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::json;

macro_rules! modules {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../python/_shutfast/", $name, ".py")))),*]
    };
}

const MODULES: &[(&str, &str)] = &modules![
    "__init__",
    "autoreload",
    "by_value",
    "cells",
    "charts",
    "definitions",
    "details",
    "event_loop",
    "fonts",
    "forms",
    "hooks",
    "interpreter",
    "ipython",
    "ipython_display",
    "javascript",
    "magics",
    "notebook",
    "packages",
    "results",
    "script",
    "session",
    "shell",
    "timing",
    "tracebacks",
    "values",
    "web_charts",
    "workers",
];
const BOOTSTRAP: &str = include_str!("../python/bootstrap.py");

/// Code that names one of these may draw a chart, and so need a font for its labels.
const CHART_WORDS: [&str; 4] = ["matplotlib", "pylab", "savefig", "seaborn"];
/// Longer code runs on its own.
const MAX_SUPPORTED_BYTES: usize = 4 << 20;

/// JSON that has only strings, arrays and objects is also Python.
static LOADER: LazyLock<String> = LazyLock::new(|| {
    let sources = json!(MODULES.iter().copied().collect::<BTreeMap<_, _>>());
    format!("{BOOTSTRAP}\ninstall({sources})\n")
});

/// The interpreter that keeps state.
pub fn interpreter() -> Vec<u8> {
    format!("{}start(\"interpreter\")\n", *LOADER).into_bytes()
}

/// A script that runs `source` as the file at `path`, which it writes first unless it `is_saved`.
/// `rewritten` is the source as plain Python, if it has a notebook's syntax.
pub fn script(
    path: &str,
    source: &str,
    rewritten: Option<&str>,
    is_saved: bool,
    is_gated: bool,
) -> Vec<u8> {
    let string = |text: &str| json!(text).to_string();
    let boolean = |value| if value { "True" } else { "False" }.to_owned();
    let arguments = [
        string(path),
        string(source),
        boolean(is_saved),
        rewritten.map_or("None".into(), string),
        boolean(is_gated),
    ];
    format!("{}start_script({})\n", *LOADER, arguments.join(", ")).into_bytes()
}

/// Whether plain Python code gains anything from running through [`script`].
pub fn helps(source: &str) -> bool {
    let displays = source.contains("IPython") && source.contains("display");
    let may_draw = CHART_WORDS.iter().any(|word| source.contains(word));
    source.len() <= MAX_SUPPORTED_BYTES && (displays || may_draw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_is_listed() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/python/_shutfast");
        for entry in std::fs::read_dir(folder).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            if let Some(module) = name.strip_suffix(".py") {
                assert!(
                    MODULES.iter().any(|(listed, _)| *listed == module),
                    "{name}"
                );
            }
        }
    }
}
