//! `shutfast run`

mod ask;
mod escapes;
mod relay;
mod terminal;

use std::ffi::OsString;
use std::path::Path;

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_backends::capabilities_for;
use shutfast_gate::Gate;
use shutfast_policy::Policy;
use shutfast_runtime::{Engine, Judged, Request, Streams};

use crate::arguments::RunArguments;
use crate::{output, question, report};

pub fn run(arguments: RunArguments) -> Result<u8, Error> {
    shutfast_sys::share_one_heap();
    let unsafe_host = arguments.policy.unsafe_host;
    let wants_template = !arguments.policy.preload.is_empty();
    let (mut policy, private) = arguments.policy.resolve()?;
    // For one run, a config's template would only cost time.
    policy.preload.retain(|_| wants_template);
    let (work, input_is_spent) = (
        arguments.work.submission(&policy)?,
        arguments.work.spends_input(),
    );
    // A message's blocks are not talked to, and another server has no terminal to give.
    let no_keyboard =
        input_is_spent || arguments.work.message.is_some() || !capabilities_for(&policy).terminal;
    let streams = if arguments.json {
        Streams::Separate
    } else {
        terminal::choose_streams(no_keyboard)
    };
    let request = Request {
        work,
        env: terminal::environment(streams),
        streams,
        folder: arguments.cwd,
    };
    let admitted = Judged::new(&Gate::new(&policy.gate)?, request)?
        .admit(|judged| ask::on_terminal(judged, &policy))?;

    // From here on a signal must end the run tidily, not this process at once.
    let signals = relay::catch_signals()?;
    let engine = Engine::new(unsafe_host, private);
    if !capabilities_for(&policy).confines && unsafe_host {
        output::say("warning: no isolation: this code runs on the host with all of your rights");
    }
    let mut run = engine.run_once(&policy, admitted)?;
    let raw_mode = relay::start(&run, signals, streams, input_is_spent)?;
    let passed = if arguments.json {
        Ok(())
    } else {
        relay::pass_output(&mut run, raw_mode.is_some())
    };
    let result = run.result();
    drop(raw_mode);
    let mut result = result?;
    passed?;
    if result.exit_code != 0 && result.notes.is_empty() && capabilities_for(&policy).confines {
        result
            .notes
            .extend(missing_workspace_hint(&policy, &arguments.work.words));
    }

    if arguments.json {
        output::print_json(&result)?;
    } else {
        result
            .skipped
            .iter()
            .flatten()
            .for_each(|block| output::say(&question::skipped(block)));
        result.notes.iter().for_each(|note| output::say(note));
    }
    if arguments.report {
        output::say(&report::table(&result.enforcement));
    }
    Ok(u8::try_from(result.exit_code).unwrap_or(u8::MAX))
}

/// The commonest first mistake: naming a file of the caller's without granting its folder.
fn missing_workspace_hint(policy: &Policy, words: &[OsString]) -> Option<String> {
    let mut files = words
        .iter()
        .skip(1)
        .map(Path::new)
        .filter(|path| path.is_relative() && policy.workspace.is_none());
    let name = quoted(&files.find(|path| path.is_file())?.to_string_lossy());
    Some(format!(
        "{name} is in your folder, which the sandbox does not see; work there with --workspace ."
    ))
}
