//! From one step's work to the program, environment and script that the guest is given.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde_json::json;
use shutfast_api::Language;
use shutfast_backends::Layout;
use shutfast_policy::Policy;
use shutfast_protocol::{ProcessId, Program, Script, Task};
use shutfast_toolchain::recipe;

use crate::request::{ExecMode, ProcessOptions, RunStep, Work};
use crate::tools::{StepTools, base_environment};
use crate::{forking, packages, python_support};

/// The file that holds [`python_support`], beside the code that it runs.
const SUPPORT_FILE: &str = "_shutfast_start.py";
const UV_INDEX_VARIABLES: [&str; 3] = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX"];

pub struct TaskBuilder<'a> {
    pub id: ProcessId,
    pub tools: &'a StepTools,
    pub options: &'a ProcessOptions,
    pub policy: &'a Policy,
    pub layout: &'a Layout,
    /// Whether a shell script must be unable to add to itself as it runs.
    pub seals_scripts: bool,
}

pub struct BuiltTask {
    pub task: Task,
    /// The program's name, for notes.
    pub program: OsString,
    /// A file to write to the workspace first, if the code has a name.
    pub file_to_save: Option<Script>,
}

impl TaskBuilder<'_> {
    pub fn build(&self, step: RunStep, mode: ExecMode) -> BuiltTask {
        let mut work = step.work;
        let rewritten = step.notebook.as_ref().map(|notebook| &*notebook.python);
        if mode == ExecMode::Cell
            && let Work::Code {
                source, language, ..
            } = &mut work
        {
            let code = std::mem::replace(source, python_support::interpreter());
            let language = std::mem::replace(language, Language::Python);
            return self.cell(work, language, &code, rewritten, step.is_gated);
        }
        let is_python = matches!(work, Work::Code { language, .. } if language == Language::Python);
        let may_fork = forking::may_fork(&work, self.options, self.policy);
        let (mut program, file_to_save) = self.program(work, self.options, may_fork);
        if is_python {
            add_python_support(&mut program, rewritten, step.is_gated);
        }
        BuiltTask {
            program: program.argv[0].clone(),
            task: Task::Program(program),
            file_to_save,
        }
    }

    /// The request's variables and folder go with the cell, since the interpreter outlives the request.
    fn cell(
        &self,
        interpreter: Work,
        language: Language,
        code: &[u8],
        rewritten: Option<&str>,
        is_gated: bool,
    ) -> BuiltTask {
        let mut env: BTreeMap<_, _> = self.options.env.iter().cloned().collect();
        env.extend(self.index_for_uv(self.options));
        let folder = self.options.folder.as_ref();
        let folder = folder.map(|folder| self.layout.workspace.join(folder));
        let cell = &self.options.cell;
        let plain_options = ProcessOptions {
            folder: cell.start_folder.clone(),
            ..ProcessOptions::new(self.options.streams)
        };
        let (mut interpreter, file_to_save) = self.program(interpreter, &plain_options, true);
        // Otherwise a file such as json.py in the workspace would stop the interpreter from starting.
        if !self.policy.env.contains_key("PYTHONPATH") {
            packages::drop_workspace_from_imports(&mut interpreter.env);
        }
        let message = json!({
            "code": String::from_utf8_lossy(code),
            "language": language,
            "rewritten": rewritten,
            "is_gated": is_gated,
            "has_details": cell.has_details,
            "has_cpu_limit": cell.has_cpu_limit,
            "env": env,
            "folder": folder.as_deref().map(Path::to_string_lossy),
        });
        BuiltTask {
            program: interpreter.argv[0].clone(),
            task: Task::Cell {
                name: cell.interpreter.clone(),
                interpreter,
                message: message.to_string().into_bytes(),
            },
            file_to_save,
        }
    }

    /// Returns the program, and the file to save before it starts.
    fn program(
        &self,
        work: Work,
        options: &ProcessOptions,
        may_fork: bool,
    ) -> (Program, Option<Script>) {
        let workspace = &self.layout.workspace;
        let granted_bins = &self.tools.granted_bins;
        let mut env = base_environment(self.layout, &self.tools.in_path_order(), granted_bins);
        let mut script = None;
        let mut file_to_save = None;
        let argv = match work {
            Work::Command(mut argv) => {
                if let Some(tool) = &self.tools.main {
                    argv[0] = tool.program.clone().into();
                }
                argv
            }
            Work::Code {
                language,
                source,
                arguments,
                filename,
            } => {
                let tool = self.tools.main.as_ref();
                let tool = tool.expect("code always has a toolchain");
                let folder = self.layout.scripts.join(self.id.to_string());
                let limits = &self.policy.limits;
                let mut recipe = recipe(language, tool, &source, &folder, workspace, limits);
                packages::add_language_env(&mut env, recipe.env);
                if let Some(filename) = filename {
                    let path = OsString::from(workspace.join(filename));
                    if self.runs_the_saved_file(language) {
                        recipe.argv.pop();
                        recipe.argv.push(path.clone());
                    }
                    let source = recipe.source.clone();
                    file_to_save = Some(Script { path, source });
                }
                if self.seals_scripts && matches!(language, Language::Bash | Language::Sh) {
                    recipe.source = read_at_once(&recipe.source);
                }
                script = Some(Script {
                    path: folder.join(recipe.file_name).into(),
                    source: recipe.source,
                });
                recipe.argv.extend(arguments);
                recipe.argv
            }
        };
        packages::add_package_env(&mut env, self.policy, self.layout, self.tools.python());
        env.extend(self.index_for_uv(options));
        env.extend(options.env.clone());
        env.extend(self.policy.env.clone());
        packages::keep_user_site(&mut env, self.layout);
        let folder = match &options.folder {
            Some(folder) => workspace.join(folder),
            None => workspace.clone(),
        };
        let program = Program {
            argv,
            env: env.into_iter().collect(),
            folder: folder.into(),
            script,
            may_fork,
        };
        (program, file_to_save)
    }

    /// uv reads none of pip's variables, so it is given pip's index unless it has been given its own.
    fn index_for_uv(&self, options: &ProcessOptions) -> Option<(String, String)> {
        let given = |name: &str| {
            let requested = options.env.iter().rfind(|(each, _)| each == name);
            let requested = requested.map(|(_, value)| value);
            self.policy.env.get(name).or(requested)
        };
        let index = given("PIP_INDEX_URL")?;
        let has_own = UV_INDEX_VARIABLES.iter().any(|name| given(name).is_some());
        (!has_own).then(|| ("UV_DEFAULT_INDEX".into(), index.clone()))
    }

    /// A compiler gets the private copy, whose name has the form that it needs. So does a sealed shell script.
    fn runs_the_saved_file(&self, language: Language) -> bool {
        match language {
            Language::Python | Language::JavaScript => true,
            Language::Bash | Language::Sh => !self.seals_scripts,
            _ => false,
        }
    }
}

/// Starts Python code through [`python_support`], if it has a notebook's syntax or may draw a chart.
fn add_python_support(program: &mut Program, rewritten: Option<&str>, is_gated: bool) {
    let Some(script) = &mut program.script else {
        return;
    };
    let file = &mut program.argv[1];
    let (Some(path), Ok(source)) = (file.to_str(), str::from_utf8(&script.source)) else {
        return;
    };
    if rewritten.is_none() && !python_support::helps(source) {
        return;
    }
    let is_saved = *file != script.path;
    script.source = python_support::script(path, source, rewritten, is_saved, is_gated);
    script.path = Path::new(&script.path).with_file_name(SUPPORT_FILE).into();
    *file = script.path.clone();
}

/// A shell reads its script as it goes, but a braced group whole. In POSIX mode no function can replace `exit`.
fn read_at_once(script: &[u8]) -> Vec<u8> {
    [
        b"{ :; ",
        script,
        b"\n\n}; POSIXLY_CORRECT=$?; exit $POSIXLY_CORRECT\n",
    ]
    .concat()
}
