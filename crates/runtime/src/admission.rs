//! The gate's place on the path. Work can be prepared only from what has been admitted here.

use std::collections::BTreeMap;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language, SkippedBlock};
use shutfast_gate::{Decision, Gate, Message};
use shutfast_policy::{GateSettings, Verdict};
use shutfast_toolchain::shell_text;

use crate::{Request, Submission, Work};

const MAX_EXTRA_RULES: usize = 100;
/// Of all a message's blocks together, as the gate has it for one.
const MAX_READ_BYTES: usize = 1 << 20;
const EXTRA_OBJECTS: &str = "the request's own gate objects";

/// A request, and what the gate makes of it.
pub struct Judged {
    pub decision: Decision,
    pub steps: Vec<Step>,
    /// Present for a message.
    pub skipped: Option<Vec<SkippedBlock>>,
}

/// One program to start.
pub struct Step {
    /// For a message, its place among the fenced blocks.
    pub block: Option<usize>,
    /// Rules allowed it unasked, so a script must not be able to add to itself.
    pub sealed: bool,
    pub request: Request<Work>,
}

/// Allowed by the gate, or by the person whom the gate asked for.
pub struct Admitted(pub Judged);

impl Judged {
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    pub fn new(gate: &Gate, request: Request) -> Result<Self, Error> {
        Self::with_extra(gate, None, request)
    }

    /// `extra` is the caller's own gate, which can only make the verdict stricter.
    pub fn with_extra(
        gate: &Gate,
        extra: Option<&GateSettings>,
        request: Request,
    ) -> Result<Self, Error> {
        let extra_gate = extra.map(bounded).transpose()?;
        let Request {
            work,
            env,
            streams,
            folder,
        } = request;
        let step = |block, work| Step {
            block,
            sealed: false,
            request: Request {
                work,
                env: env.clone(),
                streams,
                folder: folder.clone(),
            },
        };
        let (mut steps, skipped) = match work {
            Submission::Work(work) => (vec![step(None, work)], None),
            Submission::Message { text, source } => {
                let listing = extra_gate
                    .as_ref()
                    .filter(|_| extra.is_some_and(|extra| extra.sources.is_some()));
                if let Err(refusal) = [gate]
                    .into_iter()
                    .chain(listing)
                    .try_for_each(|gate| gate.source(&source))
                {
                    let reason = refusal.message.trim_start_matches("nothing ran: ").into();
                    return Ok(Self {
                        decision: plain(Verdict::Deny, reason),
                        steps: Vec::new(),
                        skipped: None,
                    });
                }
                let Message { blocks, skipped } = Message::parse(&text)?;
                let steps = blocks.into_iter().map(|block| {
                    let (language, source, filename) =
                        (block.language, block.code.into_bytes(), block.filename);
                    step(
                        Some(block.index),
                        Work::Code {
                            language,
                            source,
                            arguments: Vec::new(),
                            filename,
                        },
                    )
                });
                let skipped = skipped.into_iter().map(|block| SkippedBlock {
                    index: block.index,
                    tag: block.tag,
                    reason: block.reason,
                });
                (steps.collect(), Some(skipped.collect::<Vec<_>>()))
            }
        };
        let names: Vec<&str> = env.iter().map(|(name, _)| &**name).collect();
        let mut decision =
            decide_all(gate, &steps, &names).ok_or_else(|| nothing_to_run(skipped.as_deref()))?;
        if let Some(mut own) = extra_gate
            .as_ref()
            .and_then(|extra| decide_all(extra, &steps, &names))
        {
            // Its rules are the caller's text, which must not pass for the operator's, or reach the log.
            own.findings
                .retain(|finding| finding.verdict != Verdict::Allow);
            let for_a_person = own
                .findings
                .iter_mut()
                .filter(|finding| finding.verdict == Verdict::Ask);
            for_a_person.for_each(|finding| finding.reason = EXTRA_OBJECTS.into());
            decision = decision.and(Decision {
                reason: EXTRA_OBJECTS.into(),
                ..own
            });
        }
        let sealed = decision.verdict == Verdict::Allow
            && extra_gate.iter().chain([gate]).any(Gate::has_rules);
        steps.iter_mut().for_each(|step| step.sealed = sealed);
        Ok(Self {
            decision,
            steps,
            skipped,
        })
    }

    /// Whatever the rules allow, a person decides.
    pub fn ask_anyway(&mut self, why: &str) {
        self.decision.reason = match self.decision.verdict {
            Verdict::Deny => return,
            _ if self
                .decision
                .findings
                .iter()
                .all(|finding| finding.verdict == Verdict::Allow) =>
            {
                why.into()
            }
            _ => format!("{why}, and {}", self.decision.reason),
        };
        self.decision.verdict = Verdict::Ask;
    }

    /// For a message: what becomes of each block, in order.
    pub fn outline(&self) -> Vec<String> {
        let running = self
            .steps
            .iter()
            .filter_map(|step| match &step.request.work {
                Work::Code {
                    language, filename, ..
                } => {
                    let saved = filename
                        .as_deref()
                        .map(|name| format!(", saved as {}", quoted(name)));
                    Some((
                        step.block?,
                        format!("is {language}{}", saved.unwrap_or_default()),
                    ))
                }
                Work::Command(_) => None,
            });
        let skipped = self
            .skipped()
            .iter()
            .map(|block| (block.index, format!("is skipped: {}", block.reason)));
        let all: BTreeMap<_, _> = running.chain(skipped).collect();
        all.iter()
            .map(|(index, fate)| format!("block {index} {fate}"))
            .collect()
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn skipped(&self) -> &[SkippedBlock] {
        self.skipped.as_deref().unwrap_or_default()
    }

    /// `ask` is called if a person must decide, and succeeds only if one has approved.
    pub fn admit(self, ask: impl FnOnce(&Self) -> Result<(), Error>) -> Result<Admitted, Error> {
        match self.decision.verdict {
            Verdict::Allow => Ok(()),
            Verdict::Ask => ask(&self),
            Verdict::Deny => Err(self.denial()),
        }
        .map(|()| Admitted(self))
    }

    fn denial(&self) -> Error {
        let Decision {
            reason, findings, ..
        } = &self.decision;
        let culprit = findings
            .iter()
            .find(|found| found.verdict == Verdict::Deny && !found.command.is_empty());
        let (what, why) = culprit.map_or(("it".into(), reason), |found| {
            (quoted(&found.command), &found.reason)
        });
        let remedy = if self.steps.is_empty() {
            "to run its messages, the operator must add it to `gate.sources` in the config file"
        } else if reason == EXTRA_OBJECTS {
            "do it another way, or change the gate that was sent with the request"
        } else {
            "do it another way, or ask the operator to change `gate` in the config file"
        };
        Error::new(
            Code::Denied,
            format!("nothing ran: the gate denied {what}: {why}"),
            remedy,
        )
    }
}

fn plain(verdict: Verdict, reason: String) -> Decision {
    Decision {
        verdict,
        reason,
        findings: Vec::new(),
    }
}

fn bounded(settings: &GateSettings) -> Result<Gate, Error> {
    if [&settings.deny, &settings.ask, &settings.allow]
        .into_iter()
        .flatten()
        .flatten()
        .count()
        > MAX_EXTRA_RULES
    {
        let message = format!("`extra_gate` has more than {MAX_EXTRA_RULES} rules");
        return Err(Error::new(
            Code::TooLarge,
            message,
            "have the operator put them in the profile",
        ));
    }
    Gate::new(settings)
}

fn decide_all(gate: &Gate, steps: &[Step], variables: &[&str]) -> Option<Decision> {
    let shell_bytes = steps.iter().map(|step| match &step.request.work {
        Work::Code {
            language: Language::Bash | Language::Sh,
            source,
            ..
        } => source.len(),
        _ => 0,
    });
    if steps.len() > 1 && gate.has_rules() && shell_bytes.sum::<usize>() > MAX_READ_BYTES {
        return Some(plain(
            Verdict::Deny,
            "the message has over 1 MiB of shell code".into(),
        ));
    }
    let decision = steps
        .iter()
        .map(|step| decide(gate, &step.request.work))
        .reduce(Decision::and)?;
    Some(decision.and(gate.environment(variables)))
}

fn decide(gate: &Gate, work: &Work) -> Decision {
    match work {
        Work::Command(argv) => gate.command(
            &argv
                .iter()
                .map(|word| word.to_string_lossy().into_owned())
                .collect::<Vec<_>>(),
        ),
        Work::Code {
            language: language @ (Language::Bash | Language::Sh),
            source,
            ..
        } => gate.code(*language, &String::from_utf8_lossy(&shell_text(source))),
        // No other language is read.
        Work::Code { language, .. } => gate.code(*language, ""),
    }
}

fn nothing_to_run(skipped: Option<&[SkippedBlock]>) -> Error {
    let why = skipped
        .into_iter()
        .flatten()
        .take(5)
        .map(|block| format!("; block {}: {}", block.index, block.reason));
    Error::invalid(
        format!(
            "nothing ran: the message has no code block that can be run{}",
            why.collect::<String>()
        ),
        "put the code in a fence that names its language, such as ```python",
    )
}
