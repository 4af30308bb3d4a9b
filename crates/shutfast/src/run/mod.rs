//! `shutfast run`

mod escapes;
mod relay;
mod terminal;

use std::ffi::OsString;
use std::path::Path;

use shutfast_engine::{Engine, MOST_SCRIPT_BYTES, Request, Streams, Work};
use shutfast_policy::{Isolation, Language, Refusal};

use crate::arguments::RunArguments;
use crate::{files, output, report};

pub fn run(arguments: RunArguments) -> Result<u8, Refusal> {
    shutfast_jail::process::share_one_heap();
    let unsafe_host = arguments.policy.unsafe_host;
    let (policy, private) = arguments.policy.resolve()?;
    let work = work(arguments.code.as_deref(), arguments.lang, arguments.words)?;
    let input_is_spent = arguments.code.as_deref() == Some(Path::new("-"));
    let streams = if arguments.json { Streams::Separate } else { terminal::choose_streams(input_is_spent) };
    let env = terminal::environment(streams);

    // From here on a signal must end the run tidily, not this process at once.
    let signals = relay::catch_signals()?;
    let engine = Engine::new(unsafe_host, private);
    let mut run = engine.run_once(&policy, Request { work, env, streams })?;
    if run.enforcement().isolation == Isolation::None {
        output::say("warning: no isolation: this code runs on the host with all of your rights");
    }
    let raw_mode = relay::start(&run, signals, streams, input_is_spent)?;
    let passed = if arguments.json { Ok(()) } else { relay::pass_output(&mut run, raw_mode.is_some()) };
    let result = run.result();
    drop(raw_mode);
    let result = result?;
    passed?;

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

fn work(code: Option<&Path>, language: Option<Language>, words: Vec<OsString>) -> Result<Work, Refusal> {
    let Some(file) = code else {
        if words.is_empty() {
            let remedy = "name a program, as in `shutfast run -- python3 -V`, or a file with --code";
            return Err(Refusal::invalid("there is nothing to run", remedy));
        }
        return Ok(Work::Command(words));
    };
    let by_extension = || file.extension()?.to_str()?.parse().into_iter().next();
    let language = language.or_else(by_extension).unwrap_or(Language::Python);
    Ok(Work::Code {
        language,
        source: files::read(file, "the code file", MOST_SCRIPT_BYTES)?,
        arguments: words,
    })
}
