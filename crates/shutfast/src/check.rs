//! `shutfast check`

use serde_json::json;
use shutfast_engine::{Judged, Request, Streams, Work};
use shutfast_gate::Gate;
use shutfast_policy::text::visible;
use shutfast_policy::{Refusal, Verdict};

use crate::arguments::CheckArguments;
use crate::{output, question};

pub fn check(arguments: CheckArguments) -> Result<u8, Refusal> {
    let (policy, _) = arguments.policy.resolve()?;
    let work = arguments.work.submission(&policy)?;
    let request = Request { work, env: Vec::new(), streams: Streams::Separate, folder: None };
    let judged = Judged::new(&Gate::new(&policy.gate)?, request)?;
    let decision = &judged.decision;
    let blocks = judged.steps().iter().filter_map(|step| match &step.request.work {
        Work::Code { language, filename, .. } => Some((step.block?, language, filename)),
        Work::Command(_) => None,
    });
    if arguments.json {
        let mut answer = json!(decision);
        if arguments.work.message.is_some() {
            let describe = |(index, language, filename)| json!({ "index": index, "language": language, "filename": filename });
            (answer["blocks"], answer["skipped"]) = (blocks.map(describe).collect(), json!(judged.skipped()));
        }
        output::print_json(&answer)?;
    } else {
        let mut text = format!("{}: {}\n", decision.verdict, visible(&decision.reason));
        text += &question::findings(&judged, Verdict::Allow);
        text.extend(blocks.map(|(index, language, _)| format!("  block {index} is {language}\n")));
        text.extend(judged.skipped().iter().map(|block| format!("  {}\n", question::skipped(block))));
        output::print(text.as_bytes())?;
    }
    Ok(match decision.verdict {
        Verdict::Allow => 0,
        Verdict::Deny => 1,
        Verdict::Ask => 2,
    })
}
