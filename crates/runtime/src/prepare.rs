//! From a request to the program, environment and script that the guest is given.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shutfast_api::{BlockRun, Code, Error, Language, Outcome, Size};
use shutfast_backends::{Layout, ProgramSource, capabilities_of};
use shutfast_policy::{Policy, check_variable};
use shutfast_protocol::{FileOp, MAX_SCRIPT_BYTES, ProcessId, Program, Script, Start, Task};
use shutfast_toolchain::{Caller, Toolchain, recipe};

use crate::admission::Step;
use crate::call::{self, Source};
use crate::instance::Instance;
use crate::job::Job;
use crate::tools::Tools;
use crate::{Request, Work, packages};

/// Arguments and environment together. Linux takes a quarter of the stack limit, usually 2 MiB.
const MAX_ARGUMENT_BYTES: usize = 6 << 20;
/// Unbuffered, Python's output is live, and is not lost when a limit ends the run.
const ALWAYS: [(&str, &str); 2] = [("LANG", "C.UTF-8"), ("PYTHONUNBUFFERED", "1")];

const INTERPRETER: &str = include_str!("interpreter.py");

/// How a run stands to its sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// The sandbox ends with it.
    Sole,
    Shared,
    /// Python code for the interpreter that keeps state.
    Cell,
}

pub struct Prepared {
    block: Option<usize>,
    sealed: bool,
    request: Request<Work>,
    /// What runs the work, if it is a known interpreter or compiler.
    tool: Option<Toolchain>,
    /// Those that the operator named, which are there for whatever the work starts.
    others: Vec<Toolchain>,
    /// A granted folder on the caller's PATH that holds the program.
    granted_bin: Option<PathBuf>,
}

impl Prepared {
    pub fn for_operator(
        caller: &Caller,
        policy: &Policy,
        Step {
            block,
            sealed,
            request,
        }: Step,
    ) -> Result<Self, Error> {
        check_sizes(policy, &request)?;
        let writable: Vec<PathBuf> = policy.writable_paths();
        let named = policy.python.as_deref();
        let python = named
            .map(|_| caller.toolchain(Language::Python, named, &writable))
            .transpose()?;
        let (tool, granted_bin) = match (&request.work, &python) {
            (
                Work::Code {
                    language: Language::Python,
                    ..
                },
                Some(_),
            ) => (python.clone(), None),
            (Work::Code { language, .. }, _) => {
                (Some(caller.toolchain(*language, None, &writable)?), None)
            }
            (Work::Command(argv), _) => {
                let program = program(argv)?;
                let is_bare = !program.as_encoded_bytes().contains(&b'/');
                let tool = match &python {
                    Some(_) if program == "python" || program == "python3" => python.clone(),
                    // Such as its own pip, which comes first on the PATH.
                    Some(python)
                        if is_bare && python.bin.iter().any(|bin| bin.join(program).exists()) =>
                    {
                        None
                    }
                    _ => caller.interpreter(program, &writable)?,
                };
                (
                    tool,
                    granted_folder(caller, policy, program).filter(|_| is_bare),
                )
            }
        };
        Ok(Self {
            block,
            sealed,
            request,
            tool,
            others: Vec::from_iter(python),
            granted_bin,
        })
    }

    pub fn with_tools(
        tools: &Tools,
        policy: &Policy,
        Step {
            block,
            sealed,
            request,
        }: Step,
    ) -> Result<Self, Error> {
        check_sizes(policy, &request)?;
        let tool = match &request.work {
            Work::Code { language, .. } => Some(tools.for_language(*language)?),
            Work::Command(argv) => program(argv).map(|_| None)?,
        };
        Ok(Self {
            block,
            sealed,
            request,
            tool,
            others: tools.outside_system(),
            granted_bin: None,
        })
    }

    fn tools(&self) -> impl Iterator<Item = &Toolchain> {
        self.others.iter().chain(&self.tool)
    }

    pub fn may_fork(&self, policy: &Policy) -> bool {
        self.request.may_fork(policy)
    }

    pub fn implicit_reads(&self) -> Vec<PathBuf> {
        self.tools()
            .flat_map(|tool| tool.read.iter().cloned())
            .collect()
    }

    /// As it is reported if it succeeds.
    pub fn block(&self) -> Option<BlockRun> {
        let Work::Code {
            language, filename, ..
        } = &self.request.work
        else {
            return None;
        };
        let (language, filename) = (*language, filename.clone());
        Some(BlockRun {
            index: self.block?,
            language,
            filename,
            outcome: Outcome::Exited,
            exit_code: 0,
        })
    }

    /// Returns the job, and the name of its program.
    pub fn start(
        mut self,
        sandbox: Arc<Instance>,
        policy: &Policy,
        time_left: impl FnOnce() -> Result<Duration, Error>,
        manner: Manner,
    ) -> Result<(Job, OsString), Error> {
        if capabilities_of(sandbox.enforcement.backend).programs == ProgramSource::Server {
            let (task, streams) = (
                Task::Request(self.request.as_api_body(policy, manner)?),
                self.request.streams,
            );
            let start = Start {
                task,
                streams,
                sole: manner == Manner::Sole,
            };
            return Ok((
                Job::start(sandbox.clone(), sandbox.next_job(), start, time_left()?)?,
                self.name(),
            ));
        }
        self.request
            .folder
            .as_deref()
            .map(|folder| check_folder(&sandbox, folder))
            .transpose()?;
        let (job, streams) = (sandbox.next_job(), self.request.streams);
        // A cell's variables are its own, and not its interpreter's.
        let may_fork = manner == Manner::Cell || self.may_fork(policy);
        let cell = match &mut self.request.work {
            Work::Code { source, .. } if manner == Manner::Cell => {
                let code = std::mem::replace(source, INTERPRETER.into());
                let env: BTreeMap<_, _> =
                    std::mem::take(&mut self.request.env).into_iter().collect();
                let folder = self
                    .request
                    .folder
                    .take()
                    .map(|folder| sandbox.layout.workspace.join(folder));
                let folder = folder.as_deref().map(Path::to_string_lossy);
                let cell =
                    json!({ "code": String::from_utf8_lossy(&code), "env": env, "folder": folder });
                Some(cell.to_string().into_bytes())
            }
            _ => None,
        };
        let (mut program, saved) = self.into_program(job, policy, &sandbox.layout, may_fork);
        if let Some(Script { path, source }) = saved {
            // So that a later block can start it by its name.
            let is_script = Path::new(&path).extension().is_some_and(|end| end == "sh")
                || source.starts_with(b"#!");
            let mode = is_script.then_some(0o755);
            call::perform(
                &sandbox,
                FileOp::Write { path, mode },
                Source::Bytes(source),
                &mut |_| Ok(()),
            )?;
        }
        let name = program.argv[0].clone();
        let task = match cell {
            Some(message) => {
                // Or a file such as json.py in the workspace would stop the interpreter from starting.
                program
                    .env
                    .retain(|(name, _)| name != "PYTHONPATH" || policy.env.contains_key(name));
                Task::Cell {
                    interpreter: program,
                    message,
                }
            }
            None => Task::Program(program),
        };
        Ok((
            Job::start(
                sandbox,
                job,
                Start {
                    task,
                    streams,
                    sole: manner == Manner::Sole,
                },
                time_left()?,
            )?,
            name,
        ))
    }

    fn name(self) -> OsString {
        match (self.request.work, self.tool) {
            (Work::Command(mut argv), _) => argv.swap_remove(0),
            (_, tool) => tool.map(|tool| tool.program.into()).unwrap_or_default(),
        }
    }

    /// Also gives the file to save first, if the code has a name.
    fn into_program(
        self,
        job: ProcessId,
        policy: &Policy,
        layout: &Layout,
        may_fork: bool,
    ) -> (Program, Option<Script>) {
        let tools: Vec<_> = self.tool.iter().chain(&self.others).collect();
        let mut env = environment(layout, &tools, self.granted_bin.as_deref());
        let python = self
            .tools()
            .find(|tool| tool.venv_library.is_some())
            .cloned();
        let mut saved = None;
        let (argv, script) = match (self.request.work, self.tool) {
            (Work::Command(mut argv), tool) => {
                if let Some(tool) = tool {
                    argv[0] = tool.program.into();
                }
                (argv, None)
            }
            (
                Work::Code {
                    language,
                    source,
                    arguments,
                    filename,
                },
                tool,
            ) => {
                let tool = tool.expect("code always has a toolchain");
                let folder = layout.scripts.join(job.to_string());
                let mut recipe = recipe(
                    language,
                    &tool,
                    &source,
                    &folder,
                    &layout.workspace,
                    &policy.limits,
                );
                env.extend(recipe.env);
                let is_shell = matches!(language, Language::Bash | Language::Sh);
                if let Some(filename) = filename {
                    let path = OsString::from(layout.workspace.join(filename));
                    // A compiler still gets the private copy, whose name is of the form that it needs.
                    if matches!(language, Language::Python | Language::JavaScript)
                        || (is_shell && !self.sealed)
                    {
                        recipe.argv.pop();
                        recipe.argv.push(path.clone());
                    }
                    saved = Some(Script {
                        path,
                        source: recipe.source.clone(),
                    });
                }
                if is_shell && self.sealed {
                    recipe.source = read_at_once(&recipe.source);
                }
                recipe.argv.extend(arguments);
                (
                    recipe.argv,
                    Some(Script {
                        path: folder.join(recipe.file_name).into(),
                        source: recipe.source,
                    }),
                )
            }
        };
        packages::add_package_env(&mut env, policy, &layout.workspace, python.as_ref());
        env.extend(self.request.env);
        env.extend(policy.env.clone());
        let folder = self
            .request
            .folder
            .map_or(layout.workspace.clone(), |folder| {
                layout.workspace.join(folder)
            });
        (
            Program {
                argv,
                env: env.into_iter().collect(),
                folder: folder.into(),
                script,
                may_fork,
            },
            saved,
        )
    }
}

/// What every program starts with. The first of `tools` comes first on the PATH.
pub fn environment(
    layout: &Layout,
    tools: &[&Toolchain],
    granted_bin: Option<&Path>,
) -> BTreeMap<String, String> {
    let mut env: BTreeMap<String, String> = layout.env.iter().cloned().collect();
    env.extend(ALWAYS.map(|(name, value)| (name.into(), value.into())));
    let text = |folder: &Path| folder.to_string_lossy().into_owned();
    let mut search: Vec<_> = tools
        .iter()
        .flat_map(|tool| &tool.bin)
        .map(|folder| text(folder))
        .collect();
    search.dedup();
    search.extend(env.remove("PATH").into_iter().chain(granted_bin.map(text)));
    env.insert("PATH".into(), search.join(":"));
    env.extend(tools.iter().rev().flat_map(|tool| tool.env.iter().cloned()));
    env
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

fn check_folder(sandbox: &Arc<Instance>, folder: &OsStr) -> Result<(), Error> {
    let inside = FileOp::Stat(Path::new(folder).join(".").into());
    call::perform(sandbox, inside, Source::Nothing, &mut |_| Ok(())).map_err(
        |refusal| match refusal.code {
            Code::NotFound | Code::Denied | Code::InvalidRequest => Error::invalid(
                format!(
                    "nothing ran: `cwd` {}",
                    refusal.message.replacen("/.`", "`", 1)
                ),
                "name a folder in the sandbox",
            ),
            _ => refusal,
        },
    )
}

fn program(argv: &[OsString]) -> Result<&OsString, Error> {
    let program = argv.first().filter(|program| !program.is_empty());
    program.ok_or_else(|| Error::invalid("the command is empty", "name a program"))
}

fn granted_folder(caller: &Caller, policy: &Policy, program: &OsStr) -> Option<PathBuf> {
    let grants = || policy.read.iter().chain(&policy.write);
    grants().next()?;
    let found = caller
        .locate(program)
        .filter(|found| grants().any(|grant| found.starts_with(grant)))?;
    found.parent().map(Path::to_owned)
}

fn check_sizes(policy: &Policy, request: &Request<Work>) -> Result<(), Error> {
    let too_large = |what, most: usize| {
        let message = format!("{what} over the limit of {}", Size(most as u64));
        Err(Error::new(
            Code::TooLarge,
            message,
            "put the data in a file in the workspace",
        ))
    };
    let words: &[OsString] = match &request.work {
        Work::Code { source, .. } if source.len() > MAX_SCRIPT_BYTES => {
            return too_large("the code is", MAX_SCRIPT_BYTES);
        }
        Work::Code { arguments, .. } => arguments,
        Work::Command(argv) => argv,
    };
    // Each string also costs a pointer.
    let mut bytes: usize = words
        .iter()
        .map(|word| word.len() + size_of::<usize>())
        .sum();
    for (name, value) in request
        .env
        .iter()
        .map(|(name, value)| (name, value))
        .chain(&policy.env)
    {
        check_variable(name, value)?;
        bytes += name.len() + value.len() + size_of::<usize>();
    }
    if bytes > MAX_ARGUMENT_BYTES {
        return too_large("the arguments and environment are", MAX_ARGUMENT_BYTES);
    }
    Ok(())
}
