//! The body of `/run_code`, and the runs that it stands for.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use shutfast_api::text::quoted;
use shutfast_api::{Error, HumanDuration, Language, Size};
use shutfast_service::{NewFile, RunRequest};

const LANGUAGES: &str = "python, bash, nodejs, cpp, go, java or rust";
const MAX_SECONDS: f64 = 86_400.0;

/// Unknown fields are ignored, as they are by SandboxFusion.
#[derive(Deserialize)]
pub(super) struct RunCodeRequest {
    code: String,
    language: String,
    stdin: Option<String>,
    #[serde(default = "default_seconds")]
    compile_timeout: f64,
    #[serde(default = "default_seconds")]
    run_timeout: f64,
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<i64>,
    /// Each path's content in base64. A path with none is skipped.
    #[serde(default)]
    files: BTreeMap<String, Option<String>>,
    #[serde(default)]
    fetch_files: Vec<String>,
}

fn default_seconds() -> f64 {
    10.0
}

pub(super) struct CodeSteps {
    pub compile: Option<RunRequest>,
    pub compile_timeout: HumanDuration,
    pub run: RunRequest,
    pub run_timeout: HumanDuration,
    pub memory: Option<Size>,
    pub fetch_files: Vec<String>,
}

enum LanguageKind {
    Interpreted(Language),
    /// The two commands have their words apart by spaces.
    Compiled {
        file: &'static str,
        compile: &'static str,
        run: &'static str,
    },
}

fn kind_of(language: &str) -> Result<LanguageKind, Error> {
    let compiled = |file, compile, run| LanguageKind::Compiled { file, compile, run };
    Ok(match language {
        "python" => LanguageKind::Interpreted(Language::Python),
        "bash" => LanguageKind::Interpreted(Language::Bash),
        "nodejs" => LanguageKind::Interpreted(Language::JavaScript),
        "cpp" => compiled(
            "main.cpp",
            "c++ -std=c++17 -pthread -o main main.cpp",
            "./main",
        ),
        "go" => compiled("main.go", "go build -o main main.go", "./main"),
        "java" => compiled("Main.java", "javac Main.java", "java -ea Main"),
        "rust" => compiled("main.rs", "rustc -o main main.rs", "./main"),
        _ => {
            let message = format!("the language {} is not offered here", quoted(language));
            return Err(Error::invalid(message, format!("use {LANGUAGES}")));
        }
    })
}

fn duration_of(field: &str, seconds: f64) -> Result<HumanDuration, Error> {
    if seconds < 0.001 {
        let message = format!("`{field}` is {seconds}");
        return Err(Error::invalid(message, "give at least 0.001 seconds"));
    }
    let milliseconds = (seconds.min(MAX_SECONDS) * 1000.0).round();
    Ok(HumanDuration(Duration::from_millis(milliseconds as u64)))
}

fn command(words: &str) -> RunRequest {
    RunRequest {
        command: Some(words.split(' ').map(String::from).collect()),
        ..RunRequest::default()
    }
}

impl RunCodeRequest {
    pub fn into_steps(self) -> Result<CodeSteps, Error> {
        let given = self
            .files
            .into_iter()
            .filter(|(_, content)| content.is_some());
        let mut files: Vec<_> = given
            .map(|(path, content_base64)| NewFile {
                path,
                content: None,
                content_base64,
                mode: None,
            })
            .collect();
        let (compile, mut run) = match kind_of(&self.language)? {
            LanguageKind::Interpreted(language) => {
                let run = RunRequest {
                    code: Some(self.code),
                    language: Some(language),
                    stateful: Some(false),
                    files: Some(files),
                    ..RunRequest::default()
                };
                (None, run)
            }
            LanguageKind::Compiled { file, compile, run } => {
                files.push(NewFile {
                    path: file.into(),
                    content: Some(self.code),
                    content_base64: None,
                    mode: None,
                });
                let mut compile = command(compile);
                compile.files = Some(files);
                (Some(compile), command(run))
            }
        };
        run.stdin = self.stdin;
        let megabytes = self.memory_limit_mb.filter(|megabytes| *megabytes > 0);
        Ok(CodeSteps {
            compile,
            compile_timeout: duration_of("compile_timeout", self.compile_timeout)?,
            run,
            run_timeout: duration_of("run_timeout", self.run_timeout)?,
            memory: megabytes.map(|megabytes| Size((megabytes as u64).saturating_mul(1 << 20))),
            fetch_files: self.fetch_files,
        })
    }
}
