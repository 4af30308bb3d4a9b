//! The command that runs one file of source code.

use std::ffi::OsString;
use std::path::Path;

use shutfast_api::Language;
use shutfast_policy::Limits;

use crate::toolchain::Toolchain;
use crate::{java, javascript};

/// How to run source code: write `source` to `file_name` in the private folder, then run `argv` from the workspace.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub file_name: String,
    pub source: Vec<u8>,
    /// The program's own arguments may be appended.
    pub argv: Vec<OsString>,
    /// The variables to set besides the toolchain's.
    pub env: Vec<(String, String)>,
}

const C: &str = r#""$tool" -O2 -pthread -iquote . -o "$out" "$src" -lm"#;
/// `2a` is C++20 to compilers both older and newer than that standard.
const CPP: &str = r#""$tool" -std=gnu++2a -O2 -pthread -iquote . -o "$out" "$src" -lm"#;
/// Go builds from the file's own folder, so that a go.mod in the workspace has no say. Go would otherwise start a
/// compiler for each processor, each with as many threads.
const GO: &str = r#"cd "${src%/*}" && GOMAXPROCS=4 GOPROXY=off GOTOOLCHAIN=local "$tool" build -o "$out" "$src""#;
/// Edition 2021 came with Rust 1.56, and 2024 with 1.85.
const RUST: &str = r#"case $("$tool" -V) in
"rustc 1."[34]?.*|"rustc 1.5"[0-5].*) edition=2018;;
"rustc 1."[5-7]?.*|"rustc 1.8"[0-4].*) edition=2021;;
*) edition=2024;;
esac
"$tool" --edition $edition -C opt-level=1 -C debug-assertions -C codegen-units=4 -o "$out" "$src""#;

/// The recipe for one source file. `folder` is the sandbox's private folder.
pub fn recipe(
    language: Language,
    tool: &Toolchain,
    source: &[u8],
    folder: &Path,
    workspace: &Path,
    limits: &Limits,
) -> Recipe {
    let mut source = source.to_vec();
    let mut env = Vec::new();
    let run = |name: &'static str, options: Vec<OsString>| {
        let mut argv = vec![tool.program.clone().into()];
        argv.extend(options);
        argv.push(folder.join(name).into());
        (name, argv)
    };
    let build = |name: &'static str, command: &str| {
        // The compiler must leave standard input and output to the program.
        let script = format!(
            r#"tool=$1 src=$2 out=$3; shift 3; ({command}) </dev/null >&2 && exec "$out" "$@""#
        );
        let shell = ["/bin/sh", "-c", &script, "sh"].map(OsString::from);
        let paths =
            [tool.program.clone(), folder.join(name), folder.join("main")].map(OsString::from);
        (name, [&shell[..], &paths].concat())
    };
    // A search path cannot hold a colon, but the workspace is also the working folder.
    let imports = workspace
        .to_str()
        .filter(|path| !path.contains(':'))
        .unwrap_or(".");
    let (file_name, argv) = match language {
        Language::Python => {
            env.push(("PYTHONPATH".into(), imports.into()));
            // `main.py` would hide the workspace's module of that name.
            run("snippet.py", Vec::new())
        }
        Language::Bash | Language::Sh => {
            source = shell_text(&source);
            run("snippet.sh", Vec::new())
        }
        Language::JavaScript => {
            env.push((
                "NODE_PATH".into(),
                format!("{imports}/node_modules:{imports}"),
            ));
            let node = javascript::invocation(&source);
            run(node.file_name, node.options)
        }
        Language::Java => {
            source = java::with_main_first(source);
            run("Main.java", jvm_options(limits))
        }
        Language::C => build("main.c", C),
        Language::Cpp => build("main.cpp", CPP),
        Language::Go => build("main.go", GO),
        Language::Rust => build("main.rs", RUST),
    };
    Recipe {
        file_name: file_name.into(),
        source,
        argv,
        env,
    }
}

/// A script as the shell is given it, and so as the gate must read it.
pub fn shell_text(source: &[u8]) -> Vec<u8> {
    let kept = source
        .iter()
        .enumerate()
        .filter(|(at, _)| !source[*at..].starts_with(b"\r\n"));
    kept.map(|(_, byte)| *byte).collect()
}

/// The options that size a JVM. It cannot see the sandbox's cgroup, so it would size itself for the whole host.
fn jvm_options(limits: &Limits) -> Vec<OsString> {
    let host = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    let share = limits.cpus.map_or(host, |cpus| cpus.0.div_ceil(1000));
    let processors = host.min(share).min(limits.pids.0 / 16).max(1);
    let sized = [
        format!("-XX:MaxRAM={}", limits.memory.0),
        format!("-XX:ActiveProcessorCount={processors}"),
    ];
    let fixed = [
        "-XX:MaxRAMPercentage=65",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        "-Dfile.encoding=UTF-8",
    ];
    sized
        .into_iter()
        .map(OsString::from)
        .chain(fixed.map(OsString::from))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    fn made(language: Language, program: &Path, source: &[u8], folder: &Path) -> Recipe {
        let tool = Toolchain::system(program.to_owned());
        recipe(
            language,
            &tool,
            source,
            folder,
            Path::new("/workspace"),
            &Limits::default(),
        )
    }

    #[test]
    fn a_script_saved_on_windows_is_made_plain() {
        let recipe = made(
            Language::Sh,
            Path::new("/bin/sh"),
            b"a\r\nb\rc\r\n",
            Path::new("/run"),
        );
        assert_eq!(recipe.source, b"a\nb\rc\n");
    }

    #[test]
    fn the_jvm_is_told_the_memory_limit() {
        let recipe = made(
            Language::Java,
            Path::new("/usr/bin/java"),
            b"",
            Path::new("/run"),
        );
        assert!(
            recipe.argv.contains(&"-XX:MaxRAM=1073741824".into()),
            "{recipe:?}"
        );
    }

    #[test]
    fn paths_and_arguments_pass_through_the_shell_untouched() {
        let host = FakeHost::new();
        let folder = "it's $(a) folder";
        host.link(
            &format!("{folder}/main"),
            host.program("echo", "#!/bin/sh\nprintf '%s|' \"$@\""),
        );
        let run = |compiler| {
            let argv = made(Language::C, Path::new(compiler), b"", &host.at(folder)).argv;
            std::process::Command::new(&argv[0])
                .args(&argv[1..])
                .args(["a b", "*"])
                .output()
                .unwrap()
        };
        assert_eq!(run("true").stdout, b"a b|*|");
        let failed = run("false");
        assert_eq!((failed.status.code(), failed.stdout.len()), (Some(1), 0));
    }
}
