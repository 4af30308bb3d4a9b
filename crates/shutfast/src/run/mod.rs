//! `shutfast run`

mod code;
mod escapes;
mod relay;
mod terminal;

use std::ffi::OsString;
use std::path::Path;

use shutfast_engine::{Engine, Request, Streams, Work};
use shutfast_policy::text::quoted;
use shutfast_policy::{Backend, Language, Policy, Refusal};

use crate::arguments::RunArguments;
use crate::{output, report};

pub fn run(arguments: RunArguments) -> Result<u8, Refusal> {
    shutfast_jail::process::share_one_heap();
    let unsafe_host = arguments.policy.unsafe_host;
    let (policy, private) = arguments.policy.resolve()?;
    let work = work(arguments.code.as_deref(), arguments.lang, arguments.words.clone(), &policy)?;
    let input_is_spent = arguments.code.as_deref() == Some(Path::new("-"));
    let streams = if arguments.json { Streams::Separate } else { terminal::choose_streams(input_is_spent) };
    let env = terminal::environment(streams);

    // From here on a signal must end the run tidily, not this process at once.
    let signals = relay::catch_signals()?;
    let engine = Engine::new(unsafe_host, private);
    if policy.backend == Backend::Host && unsafe_host {
        output::say("warning: no isolation: this code runs on the host with all of your rights");
    }
    let mut run = engine.run_once(&policy, Request { work, env, streams })?;
    let raw_mode = relay::start(&run, signals, streams, input_is_spent)?;
    let passed = if arguments.json { Ok(()) } else { relay::pass_output(&mut run, raw_mode.is_some()) };
    let result = run.result();
    drop(raw_mode);
    let mut result = result?;
    passed?;
    if result.exit_code != 0 && result.notes.is_empty() && policy.backend != Backend::Host {
        result.notes.extend(missing_workspace_hint(&policy, &arguments.words));
    }

    if arguments.json {
        output::print_json(&result)?;
    } else {
        result.notes.iter().for_each(|note| output::say(note));
    }
    if arguments.report {
        output::say(&report::table(&result.enforcement));
    }
    Ok(u8::try_from(result.exit_code).unwrap_or(u8::MAX))
}

fn work(
    code: Option<&Path>,
    language: Option<Language>,
    words: Vec<OsString>,
    policy: &Policy,
) -> Result<Work, Refusal> {
    let Some(file) = code else {
        if words.is_empty() {
            let remedy = "name a program, as in `shutfast run -- python3 -V`, or a file with --code";
            return Err(Refusal::invalid("there is nothing to run", remedy));
        }
        return Ok(Work::Command(words));
    };
    let source = code::read(file, policy)?;
    Ok(Work::Code {
        language: language.unwrap_or_else(|| code::language(file, &source)),
        source,
        arguments: words,
    })
}

/// The commonest first mistake: naming a file of the caller's without granting its folder.
fn missing_workspace_hint(policy: &Policy, words: &[OsString]) -> Option<String> {
    let mut files =
        words.iter().skip(1).map(Path::new).filter(|path| path.is_relative() && policy.workspace.is_none());
    let name = quoted(&files.find(|path| path.is_file())?.to_string_lossy());
    Some(format!("{name} is in your folder, which the sandbox does not see; work there with --workspace ."))
}
