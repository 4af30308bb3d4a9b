//! `shutfast check`

use serde_json::json;
use shutfast_api::text::visible;
use shutfast_api::{Error, Language};
use shutfast_gate::Gate;
use shutfast_policy::Verdict;
use shutfast_runtime::{Judged, Request, Step, Streams, Work};

use crate::arguments::CheckArguments;
use crate::{output, question};

pub fn check(arguments: CheckArguments) -> Result<u8, Error> {
    let (policy, _) = arguments.policy.resolve()?;
    let work = arguments.work.submission(&policy)?;
    let request = Request {
        work,
        env: Vec::new(),
        streams: Streams::Separate,
        folder: None,
    };
    let judged = Judged::new(&Gate::new(&policy.gate)?, request)?;
    let decision = judged.decision();
    let blocks = judged
        .steps()
        .iter()
        .filter_map(|step| match &step.request.work {
            Work::Code {
                language, filename, ..
            } => Some((step.block?, language, filename)),
            Work::Command(_) => None,
        });
    if arguments.json {
        let mut answer = json!(decision);
        if arguments.work.message.is_some() {
            let describe = |(index, language, filename)| json!({ "index": index, "language": language, "filename": filename });
            (answer["blocks"], answer["skipped"]) =
                (blocks.map(describe).collect(), json!(judged.skipped()));
        }
        output::print_json(&answer)?;
    } else {
        let mut text = format!("{}: {}\n", decision.verdict, visible(&decision.reason));
        text += &question::findings(&judged, Verdict::Allow);
        text.extend(judged.outline().iter().map(|line| format!("  {line}\n")));
        let is_unread = |step: &Step| matches!(step.request.work, Work::Code { language, .. } if !matches!(language, Language::Bash | Language::Sh));
        text.extend(
            judged
                .steps()
                .iter()
                .any(is_unread)
                .then_some("  rules read only shell code, so other code takes the default\n"),
        );
        output::print(text.as_bytes())?;
    }
    Ok(match decision.verdict {
        Verdict::Allow => 0,
        Verdict::Deny => 1,
        Verdict::Ask => 2,
    })
}
