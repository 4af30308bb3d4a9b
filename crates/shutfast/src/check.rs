//! `shutfast check`

use serde_json::{Value, json};
use shutfast_api::text::visible;
use shutfast_api::{Error, Language};
use shutfast_gate::Gate;
use shutfast_policy::Verdict;
use shutfast_runtime::{Judged, ProcessOptions, RunStep, Streams, Work, WorkRequest};

use crate::arguments::CheckArguments;
use crate::{output, question};

pub fn check(arguments: CheckArguments) -> Result<u8, Error> {
    let (policy, _) = arguments.policy.resolve()?;
    let request = WorkRequest {
        submission: arguments.work.submission(&policy)?,
        options: ProcessOptions::new(Streams::Separate),
    };
    let judged = Judged::new(&Gate::new(&policy.gate)?, None, request)?;
    if arguments.json {
        let mut answer = json!(judged.decision);
        if arguments.work.message.is_some() {
            answer["blocks"] = judged.steps().iter().filter_map(describe_block).collect();
            answer["skipped"] = json!(judged.skipped());
        }
        output::print_json(&answer)?;
    } else {
        output::print(describe(&judged).as_bytes())?;
    }
    Ok(match judged.decision.verdict {
        Verdict::Allow => 0,
        Verdict::Deny => 1,
        Verdict::Ask => 2,
    })
}

fn describe_block(step: &RunStep) -> Option<Value> {
    let Work::Code {
        language, filename, ..
    } = &step.work
    else {
        return None;
    };
    Some(json!({ "index": step.block?, "language": language, "filename": filename }))
}

fn describe(judged: &Judged) -> String {
    let decision = &judged.decision;
    let mut text = format!("{}: {}\n", decision.verdict, visible(&decision.reason));
    text += &question::findings(judged, Verdict::Allow);
    for line in judged.outline() {
        text += &format!("  {line}\n");
    }
    if judged.steps().iter().any(is_unread_by_rules) {
        text += "  rules read only shell code, so other code takes the default\n";
    }
    text
}

fn is_unread_by_rules(step: &RunStep) -> bool {
    match step.work {
        Work::Code { language, .. } => !matches!(language, Language::Bash | Language::Sh),
        Work::Command(_) => false,
    }
}
