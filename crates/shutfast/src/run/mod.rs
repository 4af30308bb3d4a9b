//! `shutfast run`

mod ask;
mod escapes;
mod relay;
mod terminal;

use shutfast_api::{Error, PublishedPort};
use shutfast_backends::capabilities_for;
use shutfast_gate::Gate;
use shutfast_runtime::{
    HostListeners, Judged, LocalRunner, ProcessOptions, RunControl, RunData, Streams, WorkRequest,
};

use self::relay::Relay;
use crate::arguments::RunArguments;
use crate::{changes, image, output, question, report};

pub fn run(arguments: RunArguments) -> Result<u8, Error> {
    shutfast_sys::share_one_heap();
    let unsafe_host = arguments.policy.unsafe_host;
    let wants_template = !arguments.policy.preload.is_empty();
    let (mut policy, private) = arguments.policy.resolve()?;
    // For one run, a config's template would only cost time.
    if !wants_template {
        policy.preload.clear();
    }
    let runner = LocalRunner::new(unsafe_host, private);
    image::choose_backend(runner.backends(), &mut policy)?;
    let capabilities = capabilities_for(&policy);
    let submission = arguments.work.submission(&policy)?;
    let stdin_is_used_up = arguments.work.reads_stdin();
    // No one talks to a message's blocks, and another server has no terminal to give.
    let no_keyboard =
        stdin_is_used_up || arguments.work.message.is_some() || !capabilities.terminal;
    let streams = if arguments.json {
        Streams::Separate
    } else {
        terminal::choose_streams(no_keyboard)
    };
    let options = ProcessOptions {
        env: terminal::environment(streams),
        folder: arguments.cwd,
        ..ProcessOptions::new(streams)
    };
    let request = WorkRequest {
        submission,
        options,
    };
    let judged = Judged::new(&Gate::new(&policy.gate)?, None, request)?;
    let admitted = judged.admit(|judged| ask::on_terminal(judged, &policy))?;
    image::pull_if_missing(runner.backends(), &policy)?;
    let mut listeners = HostListeners::default();
    for mapping in &arguments.publish {
        listeners.add(&policy, mapping.host_port, mapping.port)?;
    }
    for PublishedPort { port, address } in &listeners.ports {
        output::say(&format!("port {port} is published at {address}"));
    }

    // From here on a signal must end the run tidily, not this process at once.
    let control = RunControl::default();
    let mut relay = Relay::new(&control, streams, stdin_is_used_up, !arguments.json)?;
    relay.leaves_input_after_run = policy.review;
    if !capabilities.confines && unsafe_host {
        output::say("warning: no isolation: this code runs on the host with all of your rights");
    }
    let input = RunData {
        open_stdin: true,
        ..RunData::default()
    };
    let result = runner.run_once(&policy, admitted, input, listeners, &control, &mut relay);
    let relayed = relay.finish();
    let mut result = result?;
    let was_signalled = relayed?;

    let waiting = result.changes.as_ref().and_then(|it| it.id.clone());
    let may_ask = waiting.is_some() && !arguments.json && !was_signalled;
    let terminal = may_ask.then(changes::watched_terminal).flatten();
    if terminal.is_some() {
        // The question takes the place of the last note, which says how to see the changes later.
        result.notes.pop();
    } else if policy.review && waiting.is_none() && !arguments.json {
        result
            .notes
            .push("nothing has changed in the workspace".into());
    }

    if arguments.json {
        output::print_json(&result)?;
    } else {
        for block in result.skipped.as_deref().unwrap_or_default() {
            output::say(&question::skipped(block));
        }
        for note in &result.notes {
            output::say(note);
        }
    }
    if arguments.report {
        output::say(&report::table(&result.enforcement));
    }
    if let Some((terminal, id)) = terminal.zip(waiting) {
        changes::ask(terminal, &id)?;
    }
    Ok(u8::try_from(result.exit_code).unwrap_or(u8::MAX))
}
