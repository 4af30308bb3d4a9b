//! Starts JavaScript so that its imports resolve from the workspace, though its file lies elsewhere.

use std::ffi::OsString;

/// The kernel takes 128 KiB in one argument.
const MAX_INLINE_BYTES: usize = 120 << 10;

/// Runs the file as the main module, with its relative `require`s taken from the working folder.
const LOADER: &str = "{const M=require('module'),P=require('path'),cwd=process.cwd(),find=M._resolveFilename;\
M._resolveFilename=function(id,from,...rest){\
if(from&&from===process.mainModule&&/^\\.\\.?(\\/|$)/.test(id))id=P.resolve(cwd,id);\
return find.call(this,id,from,...rest)};process.execArgv=[];M.runMain()}";

/// Node's own modules, as far as they are commonly imported without `node:`.
const BUILT_IN: &str = "assert buffer child_process cluster crypto dns events fs http https module net os path \
    perf_hooks process readline stream timers url util vm worker_threads zlib";

/// How Node is started on one source file.
pub(crate) struct NodeInvocation {
    pub file_name: &'static str,
    /// The options that go before the file's path.
    pub options: Vec<OsString>,
}

pub(crate) fn invocation(source: &[u8]) -> NodeInvocation {
    let text = String::from_utf8_lossy(source);
    let mut options = Vec::new();
    if !is_module(&text) {
        let has_relative_path = ["'.", "\".", "`."].iter().any(|start| text.contains(start));
        if has_relative_path && text.contains("require") {
            options = vec!["-e".into(), LOADER.into(), "--".into()];
        }
        // Recent Node retries a `.js` file as a module, which covers what `is_module` misses.
        return NodeInvocation {
            file_name: "snippet.js",
            options,
        };
    }
    // Modules ignore NODE_PATH, but one given as an argument resolves from the working folder.
    if imports_from_outside(&text) && text.len() <= MAX_INLINE_BYTES && !text.contains('\0') {
        options = vec![
            "--input-type=module".into(),
            format!("--eval={text}").into(),
            "--".into(),
        ];
    }
    NodeInvocation {
        file_name: "snippet.mjs",
        options,
    }
}

/// Whether the source looks like an ES module.
fn is_module(text: &str) -> bool {
    const EXPORTS: [&str; 8] = [
        "default ", "const ", "let ", "var ", "function", "async ", "class ", "{",
    ];
    let declares = |line: &str| {
        let import = line
            .strip_prefix("import")
            .filter(|rest| rest.starts_with([' ', '{', '*', '"', '\'']));
        let export = line.strip_prefix("export ");
        import.is_some_and(|rest| rest.contains(['"', '\'', '{']))
            || export.is_some_and(|rest| EXPORTS.iter().any(|start| rest.starts_with(start)))
    };
    let awaits = |line: &str| {
        let declaration = ["const ", "let ", "var "]
            .iter()
            .any(|start| line.starts_with(start));
        line.starts_with("await ")
            || line.starts_with("for await")
            || (declaration && line.contains("= await ") && !line.contains("async"))
    };
    text.lines().any(|line| declares(line.trim_start()))
        || (!text.contains("require(")
            && (text.contains("import.meta") || text.lines().any(awaits)))
}

/// Whether a module imports anything but Node's own modules.
fn imports_from_outside(text: &str) -> bool {
    let after = ["from", "import"]
        .into_iter()
        .flat_map(|keyword| text.split(keyword).skip(1));
    let mut names = after.filter_map(|rest| {
        rest.trim_start_matches([' ', '('])
            .strip_prefix(['"', '\'', '`'])
    });
    names.any(|name| {
        let package = name
            .split(['"', '\'', '`', '/', ':'])
            .next()
            .unwrap_or_default();
        package != "node" && !BUILT_IN.split(' ').any(|known| known == package)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_are_told_from_scripts() {
        for module in [
            "import fs from 'fs'",
            "import {\n a } from 'b'",
            "export default 1",
            "await f()",
        ] {
            assert!(is_module(module), "{module}");
        }
        for script in [
            "import('fs')",
            "important('x')",
            "f(`\nimport os\nexport A=1`)",
            "async () => {\n await f() }",
        ] {
            assert!(!is_module(script), "{script}");
        }
    }

    #[test]
    fn a_module_runs_from_its_file_unless_it_needs_the_workspace() {
        assert!(
            invocation(b"import fs from 'fs/promises'; import 'node:test'")
                .options
                .is_empty()
        );
        assert!(!invocation(b"import a from './a.mjs'").options.is_empty());
        assert!(!invocation(b"import a from \"lodash\"").options.is_empty());
    }
}
