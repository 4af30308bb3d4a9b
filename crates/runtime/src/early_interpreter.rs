//! Starts an instance's interpreter before it has a cell to run.

use std::sync::Arc;

use shutfast_api::{Error, Language};
use shutfast_gate::Gate;
use shutfast_policy::{GateSettings, Policy};
use shutfast_protocol::{Lifetime, Streams};

use crate::admission::Judged;
use crate::control::RunControl;
use crate::exit::lost;
use crate::instance::Instance;
use crate::plan::RunPlan;
use crate::request::{ExecMode, ProcessOptions, RunData, Submission, Work, WorkRequest};
use crate::run::run;
use crate::tools::Tools;

/// Returns once the interpreter waits for a cell. It is sent one with no code, so there is nothing to judge.
pub fn start_interpreter(
    instance: &Arc<Instance>,
    policy: &Policy,
    tools: &Tools,
) -> Result<(), Error> {
    let request = WorkRequest {
        submission: Submission::Work(Work::Code {
            language: Language::Python,
            source: Vec::new(),
            arguments: Vec::new(),
            filename: None,
        }),
        options: ProcessOptions::new(Streams::Separate),
    };
    let judged = Judged::new(&Gate::new(&GateSettings::default())?, None, request)?;
    let admitted = judged.admit(|_| Err(lost("an empty cell needed approval")))?;
    let plan = RunPlan::for_tenant(
        admitted,
        policy,
        tools,
        policy.limits,
        Lifetime::Persistent,
        ExecMode::Cell,
    )?;
    let control = RunControl::default();
    let result = pollster::block_on(run(
        "start",
        plan,
        instance.clone(),
        RunData::default(),
        &control,
        &mut (),
    ))?;
    if result.exit_code != 0 {
        return Err(lost("its interpreter did not start"));
    }
    Ok(())
}
