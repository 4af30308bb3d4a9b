//! The gate's place on the path. Work can be prepared only from what has been admitted here.

use shutfast_gate::{Decision, Gate, Message};
use shutfast_policy::text::quoted;
use shutfast_policy::{Code, Language, Refusal, SkippedBlock, Verdict};

use crate::toolchain::shell_text;
use crate::{Request, Submission, Work};

/// A request, and what the gate makes of it.
pub struct Judged {
    pub decision: Decision,
    pub(crate) steps: Vec<Step>,
    /// Present for a message.
    pub(crate) skipped: Option<Vec<SkippedBlock>>,
}

/// One program to start.
pub struct Step {
    /// For a message, its place among the fenced blocks.
    pub block: Option<usize>,
    pub request: Request<Work>,
}

/// Allowed by the gate, or by the person whom the gate asked for.
pub struct Admitted(pub(crate) Judged);

impl Judged {
    /// The strictest of the gates decides. A message's source must be listed by `source_gates`.
    pub(crate) fn by_all(gates: &[&Gate], source_gates: &[&Gate], request: Request) -> Result<Self, Refusal> {
        let Request { work, env, streams, folder } = request;
        let names: Vec<&str> = env.iter().map(|(name, _)| &**name).collect();
        let of_environment: Vec<_> = gates.iter().map(|gate| gate.environment(&names)).collect();
        let step = |block, work| Step {
            block,
            request: Request { work, env: env.clone(), streams, folder: folder.clone() },
        };
        let (steps, skipped) = match work {
            Submission::Work(work) => (vec![step(None, work)], None),
            Submission::Message { text, source } => {
                if let Err(refusal) = source_gates.iter().try_for_each(|gate| gate.source(&source)) {
                    let reason = refusal.message.trim_start_matches("nothing ran: ").into();
                    let decision = Decision { verdict: Verdict::Deny, reason, findings: Vec::new() };
                    return Ok(Self { decision, steps: Vec::new(), skipped: None });
                }
                let Message { blocks, skipped } = Message::parse(&text)?;
                let steps = blocks.into_iter().map(|block| {
                    let (language, source, filename) =
                        (block.language, block.code.into_bytes(), block.filename);
                    step(Some(block.index), Work::Code { language, source, arguments: Vec::new(), filename })
                });
                let skipped = skipped.into_iter().map(|block| SkippedBlock {
                    index: block.index,
                    tag: block.tag,
                    reason: block.reason,
                });
                (steps.collect(), Some(skipped.collect::<Vec<_>>()))
            }
        };
        let decisions =
            steps.iter().flat_map(|step| gates.iter().map(|gate| decide(gate, &step.request.work)));
        let decision = decisions.reduce(Decision::and).ok_or_else(|| nothing_to_run(skipped.as_deref()))?;
        Ok(Self { decision: of_environment.into_iter().fold(decision, Decision::and), steps, skipped })
    }

    pub fn new(gate: &Gate, request: Request) -> Result<Self, Refusal> {
        Self::by_all(&[gate], &[gate], request)
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn skipped(&self) -> &[SkippedBlock] {
        self.skipped.as_deref().unwrap_or_default()
    }

    /// `ask` is called if a person must decide, and succeeds only if one has approved.
    pub fn admit(self, ask: impl FnOnce(&Self) -> Result<(), Refusal>) -> Result<Admitted, Refusal> {
        match self.decision.verdict {
            Verdict::Allow => Ok(()),
            Verdict::Ask => ask(&self),
            Verdict::Deny => Err(self.denial()),
        }
        .map(|()| Admitted(self))
    }

    fn denial(&self) -> Refusal {
        let Decision { reason, findings, .. } = &self.decision;
        let culprit =
            findings.iter().find(|finding| finding.reason == *reason && !finding.command.is_empty());
        let what = culprit.map_or("it".into(), |finding| quoted(&finding.command));
        let remedy = if self.steps.is_empty() {
            "to run its messages, the operator must add it to `gate.sources` in the config file"
        } else {
            "do it another way, or ask the operator to change `gate` in the config file"
        };
        Refusal::new(Code::Denied, format!("nothing ran: the gate denied {what}: {reason}"), remedy)
    }
}

fn decide(gate: &Gate, work: &Work) -> Decision {
    match work {
        Work::Command(argv) => {
            gate.command(&argv.iter().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>())
        }
        Work::Code { language: language @ (Language::Bash | Language::Sh), source, .. } => {
            gate.code(*language, &String::from_utf8_lossy(&shell_text(source)))
        }
        // No other language is read.
        Work::Code { language, .. } => gate.code(*language, ""),
    }
}

fn nothing_to_run(skipped: Option<&[SkippedBlock]>) -> Refusal {
    let why = skipped
        .into_iter()
        .flatten()
        .take(5)
        .map(|block| format!("; block {}: {}", block.index, block.reason));
    Refusal::invalid(
        format!("nothing ran: the message has no code block that can be run{}", why.collect::<String>()),
        "put the code in a fence that names its language, such as ```python",
    )
}
