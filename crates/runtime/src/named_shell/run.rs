//! One run in a named shell: what it is given of the shell's state, and what it leaves.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Size};
use shutfast_gate::Gate;
use shutfast_policy::{GateSettings, Verdict};
use shutfast_protocol::{FileOp, ProcessId, Program};

use super::script::{self, StateFile};
use super::state::{MAX_STATE_BYTES, ShellDefinition, ShellState, ShellStates};
use crate::call::{FileCall, Source};
use crate::instance::Instance;
use crate::request::ProcessOptions;

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The most variables and functions that a note names.
const MAX_NAMED: usize = 8;

pub struct ShellRun {
    shells: Arc<ShellStates>,
    name: String,
    /// False for a run that, like a subshell, changes nothing in the shell.
    is_kept: bool,
    /// Whether the request's variables stay in the shell.
    pub keeps_env: bool,
    /// The names of those that do not.
    passing_variables: Vec<String>,
    gates: Vec<Gate>,
    /// Present once a run that is kept has been started.
    file: Option<StateFile>,
    /// The variables that every run in the sandbox starts with.
    base_env: BTreeMap<String, String>,
    /// The names of what a gate would not have restored.
    withheld: Vec<String>,
}

impl ShellRun {
    /// `name` must be fit for a file's name.
    pub fn new(
        shells: Arc<ShellStates>,
        name: &str,
        is_kept: bool,
        gates: &[GateSettings],
    ) -> Result<Self, Error> {
        Ok(Self {
            shells,
            name: name.into(),
            is_kept,
            keeps_env: true,
            passing_variables: Vec::new(),
            gates: gates.iter().map(Gate::new).collect::<Result<_, _>>()?,
            file: None,
            base_env: BTreeMap::new(),
            withheld: Vec::new(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept
    }

    /// Makes a program that runs a bash script run it in this shell.
    pub(crate) fn wrap(
        &mut self,
        program: &mut Program,
        id: ProcessId,
        options: &ProcessOptions,
        instance: &Instance,
    ) {
        let is_requested = |name: &str| options.env.iter().any(|(each, _)| each == name);
        self.base_env = program.env.iter().cloned().collect();
        self.base_env.retain(|name, _| !is_requested(name));

        if !self.keeps_env {
            self.passing_variables = options.env.iter().map(|(name, _)| name.clone()).collect();
        }

        let mut state = self.shells.get(&self.name);
        if options.folder.is_some() {
            state.folder = None;
        }
        let definitions = &mut state.definitions;
        definitions.retain(|definition| !definition.variable().is_some_and(is_requested));
        let script = program.script.as_mut().expect("code always has a script");
        for gate in &self.gates {
            self.withheld
                .extend(withhold(gate, definitions, &script.source));
        }
        if self.is_kept {
            let path = instance.layout.scripts.join(format!("shell-{}", self.name));
            self.file = Some(StateFile {
                path: OsString::from(path),
                end_mark: format!("end {id}"),
            });
        }
        script.source = script::build(&state, &script.source, self.file.as_ref());
    }

    /// Keeps the state that the run has left, and returns the notes for its result.
    pub(crate) fn finish(self, instance: &Arc<Instance>) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.withheld.is_empty() {
            let named = self.withheld.iter().take(MAX_NAMED);
            let mut named: Vec<_> = named.map(|name| quoted(name)).collect();
            if self.withheld.len() > MAX_NAMED {
                named.push("others".into());
            }
            notes.push(format!(
                "the shell has not kept {} from earlier runs, because the gate does not allow that unasked; set it in the run that needs it",
                named.join(", ")
            ));
        }
        if let Some(file) = &self.file
            && let Err(error) = self.keep_state(file, instance)
        {
            notes.push(format!(
                "the shell's folder, variables and functions are as they were before this run, because {}",
                error.message
            ));
        }
        notes
    }

    fn keep_state(&self, file: &StateFile, instance: &Arc<Instance>) -> Result<(), Error> {
        let mut dump = Vec::new();
        let mut sink = |bytes: Vec<u8>| {
            dump.extend(bytes);
            if dump.len() > MAX_STATE_BYTES {
                let message = format!("they came to over {}", Size(MAX_STATE_BYTES as u64));
                return Err(Error::new(Code::TooLarge, message, "unset some"));
            }
            Ok(())
        };
        let read = FileCall::new(FileOp::Read(file.path.clone()))
            .within(READ_TIMEOUT)
            .exchange(instance, Source::Nothing, &mut sink);
        // After any other failure the dump is not whole, which is reported below.
        if let Err(error) = read
            && error.code == Code::TooLarge
        {
            return Err(error);
        }
        let mut state = ShellState::parse(&dump, &file.end_mark, &self.base_env).ok_or_else(|| {
            Error::new(
                Code::Conflict,
                "bash did not save them, as when it is killed, is replaced by `exec`, exits through a trap of the script's own or has no disk space",
                "let the script reach its end",
            )
        })?;
        let is_passing = |definition: &ShellDefinition| {
            let mut names = self.passing_variables.iter();
            names.any(|name| definition.variable() == Some(name))
        };
        state
            .definitions
            .retain(|definition| !is_passing(definition));
        let earlier = self.shells.get(&self.name).definitions;
        state
            .definitions
            .extend(earlier.into_iter().filter(is_passing));
        self.shells.replace(&self.name, state)
    }
}

/// Removes the definitions that the gate does not allow beside this code, and returns their names.
fn withhold(gate: &Gate, definitions: &mut Vec<ShellDefinition>, code: &[u8]) -> Vec<String> {
    let texts: Vec<_> = definitions
        .iter()
        .map(|each| String::from_utf8_lossy(each.code()))
        .collect();
    let texts: Vec<_> = texts.iter().map(|text| &**text).collect();
    let allowed = gate.allowed_definitions(&texts, &String::from_utf8_lossy(code));
    let mut withheld = Vec::new();
    for (definition, is_allowed) in std::mem::take(definitions).into_iter().zip(allowed) {
        let names = Vec::from_iter(definition.variable());
        let is_name_allowed = gate.environment(&names).verdict == Verdict::Allow;
        // Bash evaluates what is assigned to an integer, and follows a reference to a name that the gate has not seen.
        let is_plain = !definition.is_evaluated() || !gate.has_rules();
        if is_allowed && is_name_allowed && is_plain {
            definitions.push(definition);
        } else {
            withheld.push(definition.name().into());
        }
    }
    withheld
}
