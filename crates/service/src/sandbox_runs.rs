//! Runs in a persistent sandbox, and says what state the sandbox has lost.

use std::sync::Arc;

use shutfast_api::{Code, Error, RunResult};
use shutfast_backends::capabilities_for;
use shutfast_policy::Policy;
use shutfast_runtime::{Instance, Observer, RunData, RunPlan, lost, run};
use shutfast_store::StopReason;

use crate::calls;
use crate::errors::not_found;
use crate::handle::RunHandle;
use crate::sandbox::{Halt, Sandbox, explain};
use crate::sandboxes::Sandboxes;
use crate::turns::TurnTimeout;
use crate::widening::{allows_all_of, with_run_rules};

impl Sandboxes {
    /// Runs in a persistent sandbox's instance, which is rebuilt first if need be.
    pub(crate) async fn run(
        &self,
        handle: &RunHandle,
        sandbox: &Arc<Sandbox>,
        plan: RunPlan,
        input: RunData,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        let _in_use = sandbox.mark_in_use();
        // The run may have to wait for one that is paused.
        self.resume_for_use(sandbox, &handle.who)?;
        let timeout = TurnTimeout {
            length: plan.limits.timeout,
            is_paused: &|| sandbox.is_paused(),
        };
        let interpreter = plan
            .interpreter()
            .map(|name| sandbox.interpreters.get_or_add(name, None));
        let interpreter = interpreter.transpose()?;
        let _turn = match &interpreter {
            None => None,
            Some(interpreter) => {
                let turn = interpreter.take_turn(timeout, || handle.is_cancelled());
                Some(turn.map_err(|error| match handle.halted() {
                    Some(Halt::Deleted | Halt::Expired) => not_found("sandbox"),
                    _ => error,
                })?)
            }
        };
        let shell = plan.shell.as_ref().filter(|shell| shell.is_kept());
        let shell = shell
            .map(|shell| sandbox.shells.get_or_add(shell.name()))
            .transpose()?;
        let _shell_turn = match &shell {
            Some(shell) => Some(shell.take_turn(timeout, || handle.is_cancelled())?),
            None => None,
        };
        let policy = plan.policy.clone();
        let instance = self.ready(sandbox, &handle.who, &policy)?;
        calls::check_room_to_run(&instance)?;

        let has_moved = interpreter
            .as_ref()
            .is_some_and(|interpreter| interpreter.begin_cell(&instance));

        let shell_name = plan.shell.as_ref().map(|shell| shell.name());
        let listed_shell = shell_name.and_then(|name| sandbox.interpreters.get(name));
        if let Some(listed) = listed_shell.filter(|listed| listed.is_shell()) {
            listed.count_run();
        }

        let control = &handle.control;
        let ran = run(
            handle.id(),
            plan,
            instance.clone(),
            input,
            control,
            observer,
        )
        .await;

        let mut result = ran.map_err(|error| explain_loss(error, sandbox, &instance))?;
        result.state_lost |= has_moved;
        note_lost_state(&mut result, handle.halted(), sandbox, &instance, &policy);
        if result.exit_code != 0 && self.has_wider_profile(sandbox, &policy) {
            let note = "the profile has been widened, but this sandbox keeps the limits and grants that it started with; a new sandbox has the new ones, and so does this one after its next stop";
            result.notes.push(note.into());
        }
        Ok(result)
    }

    fn has_wider_profile(&self, sandbox: &Sandbox, held: &Policy) -> bool {
        let allowed = sandbox.allowed_policy(&self.settings.get());
        allowed.is_ok_and(|(_, allowed)| {
            with_run_rules(held, &allowed) != allowed && allows_all_of(&allowed, held)
        })
    }
}

/// If the server itself ended the instance, its reason says more than the monitor's.
fn explain_loss(error: Error, sandbox: &Sandbox, instance: &Instance) -> Error {
    let was_ended_here = error.code == Code::SandboxLost && instance.was_hung_up();
    match sandbox.loss() {
        Some(cause) if was_ended_here => lost(cause),
        _ => error,
    }
}

/// Says what the sandbox lost before or during the run, if anything.
fn note_lost_state(
    result: &mut RunResult,
    halted: Option<Halt>,
    sandbox: &Sandbox,
    instance: &Instance,
    policy: &Policy,
) {
    let note = match (halted, sandbox.state.take_loss()) {
        (Some(why @ (Halt::Deleted | Halt::Expired)), _) => removal_note(why, policy),
        (Some(Halt::RolledBack), _) | (None, Some(StopReason::RolledBack)) => {
            let cause = explain(StopReason::RolledBack);
            format!(
                "state was lost, because {cause}: it has the snapshot's files, and no earlier processes, variables or /tmp"
            )
        }
        (Some(why), _) => loss_note(why.reason(), policy),
        (None, Some(cause)) => loss_note(explain(cause), policy),
        (None, None) if !instance.is_alive() => loss_note("the sandbox ended", policy),
        (None, None) if result.state_lost => {
            "state was lost, because the interpreter ended: files are kept, but not variables"
                .into()
        }
        (None, None) => return,
    };
    result.state_lost = true;
    result.notes.push(note);
    if halted.is_some() && result.usage.peak_memory_bytes == 0 {
        let note = "`usage` is zero because the sandbox reported none before it ended";
        result.notes.push(note.into());
    }
}

fn loss_note(cause: &str, policy: &Policy) -> String {
    let kept = if capabilities_for(policy).is_local {
        "the workspace is kept, but not"
    } else {
        "so were the workspace,"
    };
    format!("state was lost, because {cause}: {kept} processes, variables and /tmp")
}

fn removal_note(why: Halt, policy: &Policy) -> String {
    let files = match policy.workspace {
        Some(_) => "its processes are gone, and the host folder that was its workspace remains",
        None => "its processes and its workspace are gone",
    };
    format!("{} during the run: {files}", why.reason())
}
