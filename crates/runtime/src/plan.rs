//! Everything about a run that is settled before it has an instance, and the starting of its steps.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{BlockRun, Code, Error, Language, Outcome, Size, SkippedBlock};
use shutfast_backends::{ProgramSource, capabilities_for, capabilities_of, check_cpu_time};
use shutfast_policy::{Limits, Policy, check_variable};
use shutfast_protocol::{
    CpuLimit, FileOp, Lifetime, MAX_SCRIPT_BYTES, ProcessId, Script, Start, Streams, Task,
};
use shutfast_toolchain::HostEnvironment;

use crate::admission::Admitted;
use crate::call::{FileCall, Source};
use crate::denials::{SandboxView, explain_missing_folder, request_text, variable_to_fail_fast};
use crate::exit::ProcessExit;
use crate::instance::Instance;
use crate::named_shell::run::ShellRun;
use crate::prepare::TaskBuilder;
use crate::process::{Process, Subscriber};
use crate::request::{ExecMode, ProcessOptions, RunStep, Work};
use crate::tools::{StepTools, Tools, reads_of};
use crate::{forking, forward, line_ends, packages};

/// Arguments and environment together. Linux takes a quarter of the stack limit, usually 2 MiB.
const MAX_ARGUMENT_BYTES: usize = 6 << 20;

pub struct RunPlan {
    /// The steps that have not started.
    steps: VecDeque<(RunStep, StepTools)>,
    options: ProcessOptions,
    seals_scripts: bool,
    /// The blocks of a message that cannot run.
    pub(crate) skipped: Vec<SkippedBlock>,
    /// The policy of the run's instance.
    pub policy: Policy,
    /// The policy's limits, with the run's own time and output limits.
    pub limits: Limits,
    /// The processes of the steps that have started, and the CPU time of those that have ended.
    started: Vec<ProcessId>,
    cpu_ms: u64,
    lifetime: Lifetime,
    pub mode: ExecMode,
    /// Whether the run's instance was built before the request came.
    pub is_pooled: bool,
    /// The named shell that the run's bash code is for.
    pub shell: Option<ShellRun>,
}

pub(crate) struct StartedStep {
    // The subscriber is dropped first, so that it cannot hold up a process whose end is being waited for.
    pub output: Subscriber,
    pub process: Process,
    pub program: OsString,
    /// The start of its code or command, for notes.
    pub request: String,
    /// Whether it is Python with shell lines, which can fail without failing the run.
    pub has_shell_lines: bool,
    /// For a message, the block as it is reported if it succeeds.
    pub block: Option<BlockRun>,
}

impl RunPlan {
    /// Plans a one-shot run for the operator, whose own PATH decides which interpreters it gets.
    pub fn for_operator(
        admitted: Admitted,
        policy: &Policy,
        caller: &HostEnvironment,
    ) -> Result<Self, Error> {
        if !capabilities_for(policy).uses_host_programs() {
            let tools = Tools::find(policy)?;
            return Self::new(admitted, policy, |work| tools.for_work(work));
        }
        Self::new(admitted, policy, |work| {
            StepTools::on_callers_path(caller, policy, work)
        })
    }

    /// Plans a run for a server's tenant, who gets only the interpreters of a profile.
    pub fn for_tenant(
        admitted: Admitted,
        policy: &Policy,
        tools: &Tools,
        limits: Limits,
        lifetime: Lifetime,
        mode: ExecMode,
    ) -> Result<Self, Error> {
        check_cpu_time(policy, &limits, capabilities_for(policy))?;
        let mut plan = Self::new(admitted, policy, |work| match mode {
            ExecMode::Process => tools.for_work(work),
            ExecMode::Cell => tools.for_cell(work),
        })?;
        plan.options.cell.has_cpu_limit = limits.cpu_time.is_some();
        Ok(Self {
            limits,
            lifetime,
            mode,
            ..plan
        })
    }

    fn new(
        admitted: Admitted,
        policy: &Policy,
        find_tools: impl Fn(&Work) -> Result<StepTools, Error>,
    ) -> Result<Self, Error> {
        let mut judged = admitted.into_judged();
        if !packages::has_network(policy)
            && capabilities_for(policy).programs != ProgramSource::Server
            && let Some(variable) = judged
                .steps
                .iter()
                .find_map(|step| variable_to_fail_fast(&step.work))
        {
            // It comes first, so that the request's own value replaces it.
            judged.options.env.insert(0, variable);
        }
        let mut steps = VecDeque::new();
        for step in judged.steps {
            check_sizes(&step.work, &judged.options, policy)?;
            if let Work::Code {
                language: Language::Bash | Language::Sh,
                source,
                ..
            } = &step.work
            {
                line_ends::check(source)?;
            }
            let tools = find_tools(&step.work)?;
            steps.push_back((step, tools));
        }
        Ok(Self {
            steps,
            options: judged.options,
            seals_scripts: judged.seals_scripts,
            skipped: judged.skipped,
            policy: policy.clone(),
            limits: policy.limits,
            started: Vec::new(),
            cpu_ms: 0,
            lifetime: Lifetime::OneShot,
            mode: ExecMode::Process,
            is_pooled: false,
            shell: None,
        })
    }

    /// The host folders that the steps' interpreters need.
    pub fn implicit_reads(&self) -> Vec<PathBuf> {
        reads_of(
            self.steps
                .iter()
                .flat_map(|(_, tools)| tools.in_path_order()),
        )
    }

    /// Those of the implicit reads that the steps can start without.
    pub fn optional_reads(&self) -> Vec<PathBuf> {
        let required = reads_of(self.steps.iter().flat_map(|(_, tools)| tools.required()));
        let mut paths = self.implicit_reads();
        paths.retain(|path| !required.contains(path));
        paths
    }

    /// Whether the run is one step, which a fork of the Python template could do.
    pub fn may_fork(&self) -> bool {
        self.steps.len() == 1
            && forking::may_fork(&self.steps[0].0.work, &self.options, &self.policy)
    }

    /// The working folder, if the request named one.
    pub(crate) fn folder(&self) -> Option<&OsStr> {
        self.options.folder.as_deref()
    }

    /// The name of the interpreter, for a run that is a cell.
    pub fn interpreter(&self) -> Option<&str> {
        (self.mode == ExecMode::Cell).then_some(&self.options.cell.interpreter)
    }

    /// Whether standard error arrives as part of standard output.
    pub(crate) fn merges_errors(&self) -> bool {
        match self.options.streams {
            Streams::Separate => false,
            Streams::Merged => true,
            Streams::Terminal { with_errors, .. } => with_errors,
        }
    }

    /// Whether the guest names the id of each process that it starts for this run.
    pub(crate) fn learns_pids(&self) -> bool {
        self.lifetime == Lifetime::Persistent
            && capabilities_for(&self.policy).programs != ProgramSource::Server
    }

    pub(crate) fn has_more_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    pub(crate) fn remaining_blocks(&self) -> impl Iterator<Item = BlockRun> {
        self.steps.iter().filter_map(|(step, _)| block_of(step))
    }

    /// Takes what a step used from the CPU time that the later ones may use.
    pub(crate) fn charge_cpu_time(&mut self, exit: &ProcessExit) {
        if let Ok(ending) = &exit.ending {
            self.cpu_ms = self.cpu_ms.saturating_add(ending.cpu_ms);
        }
    }

    fn next_cpu_limit(&self) -> Option<CpuLimit> {
        let max_ms = self.limits.cpu_time?.0.as_millis() as u64;
        Some(CpuLimit {
            // Another server takes no limit of zero.
            max_ms: max_ms.saturating_sub(self.cpu_ms).max(1),
            earlier_steps: self.started.clone(),
        })
    }

    /// `time_left` is called last, so its error is the final chance to keep the program from starting.
    pub(crate) fn start_next_step(
        &mut self,
        instance: &Arc<Instance>,
        time_left: impl FnOnce() -> Result<Duration, Error>,
    ) -> Result<StartedStep, Error> {
        let (step, tools) = self
            .steps
            .pop_front()
            .expect("the gate admits nothing without a step");
        let block = block_of(&step);
        let request = request_text(&step.work);
        let notebook = step.notebook.as_ref();
        let has_shell_lines = notebook.is_some_and(|notebook| !notebook.scripts.is_empty());
        let is_forwarded =
            capabilities_of(instance.enforcement.backend).programs == ProgramSource::Server;
        if !is_forwarded && let Some(folder) = &self.options.folder {
            check_folder(instance, &self.policy, folder)?;
        }
        let id = instance.next_process_id();
        let cpu_limit = self.next_cpu_limit();
        self.started.push(id);
        let (task, program) = if is_forwarded {
            let body = forward::api_body(
                &step,
                self.seals_scripts,
                &self.options,
                &self.policy,
                self.mode,
                cpu_limit.as_ref(),
            )?;
            (Task::Request(body), tools.program_name(&step.work))
        } else {
            let builder = TaskBuilder {
                id,
                tools: &tools,
                options: &self.options,
                policy: &self.policy,
                layout: &instance.layout,
                // A named shell's script is always sealed, in its own way.
                seals_scripts: self.seals_scripts && self.shell.is_none(),
            };
            let mut built = builder.build(step, self.mode);
            if let Some(shell) = &mut self.shell
                && let Task::Program(program) = &mut built.task
            {
                shell.wrap(program, id, &self.options, instance);
            }
            if let Some(script) = built.file_to_save {
                save_script(instance, script)?;
            }
            (built.task, built.program)
        };
        let start = Start {
            task,
            streams: self.options.streams,
            is_one_shot: self.lifetime == Lifetime::OneShot && !self.has_more_steps(),
            cpu_limit,
        };
        let (process, output) = Process::start(instance.clone(), id, start, time_left()?)?;
        Ok(StartedStep {
            output,
            process,
            program,
            request,
            has_shell_lines: has_shell_lines && !is_forwarded,
            block,
        })
    }
}

fn block_of(step: &RunStep) -> Option<BlockRun> {
    let Work::Code {
        language, filename, ..
    } = &step.work
    else {
        return None;
    };
    Some(BlockRun {
        index: step.block?,
        language: *language,
        filename: filename.clone(),
        outcome: Outcome::Exited,
        exit_code: 0,
    })
}

fn save_script(instance: &Arc<Instance>, Script { path, source }: Script) -> Result<(), Error> {
    // A script is made executable, so that a later block can start it by its name.
    let is_shell_script = Path::new(&path).extension() == Some(OsStr::new("sh"));
    let mode = (is_shell_script || source.starts_with(b"#!")).then_some(0o755);
    FileCall::new(FileOp::Write { path, mode }).send(instance, Source::Bytes(source))
}

fn check_folder(instance: &Arc<Instance>, policy: &Policy, folder: &OsStr) -> Result<(), Error> {
    let remedy = |code| {
        let view = SandboxView::new(instance, policy);
        let is_absent = code == Code::NotFound;
        let wall = is_absent.then(|| explain_missing_folder(&view, &folder.to_string_lossy()));
        wall.flatten()
            .unwrap_or("name a folder in the sandbox".into())
    };
    // Only a folder that can be entered has a `.` to describe.
    let stat = FileOp::Stat(Path::new(folder).join(".").into());
    FileCall::new(stat)
        .about(quoted(&folder.to_string_lossy()))
        .send(instance, Source::Nothing)
        .map_err(|error| match error.code {
            Code::NotFound | Code::Denied | Code::InvalidRequest => Error::invalid(
                format!("nothing ran: `cwd` {}", error.message),
                remedy(error.code),
            ),
            _ => error,
        })
}

fn check_sizes(work: &Work, options: &ProcessOptions, policy: &Policy) -> Result<(), Error> {
    let too_large = |what, max_bytes: usize| {
        Error::new(
            Code::TooLarge,
            format!("{what} over the limit of {}", Size(max_bytes as u64)),
            "put the data in a file in the workspace",
        )
    };
    let words = match work {
        Work::Code { source, .. } if source.len() > MAX_SCRIPT_BYTES => {
            return Err(too_large("the code is", MAX_SCRIPT_BYTES));
        }
        Work::Code { arguments, .. } => arguments,
        Work::Command(argv) => argv,
    };
    // Each string also costs a pointer.
    let pointer = size_of::<usize>();
    let mut bytes: usize = words.iter().map(|word| word.len() + pointer).sum();
    let requested = options.env.iter().map(|(name, value)| (name, value));
    for (name, value) in requested.chain(&policy.env) {
        check_variable(name, value)?;
        bytes += name.len() + value.len() + pointer;
    }
    if bytes > MAX_ARGUMENT_BYTES {
        return Err(too_large(
            "the arguments and environment are",
            MAX_ARGUMENT_BYTES,
        ));
    }
    Ok(())
}
