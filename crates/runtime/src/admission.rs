//! Puts a request before the gate. A run can be planned only from what has been admitted here.

use std::collections::BTreeMap;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Entrance, Error, Language, SkippedBlock, Vocabulary};
use shutfast_gate::{Decision, Gate, Message, NotebookCode};
use shutfast_policy::{GateSettings, Verdict};
use shutfast_toolchain::shell_text;

use crate::request::{ProcessOptions, RunStep, Submission, Work, WorkRequest};

const MAX_EXTRA_RULES: usize = 100;
/// The most shell code that the gate reads of all a message's blocks together, as it has for one block.
const MAX_SHELL_BYTES: usize = 1 << 20;
/// The most skipped blocks that an error names.
const MAX_NAMED_BLOCKS: usize = 5;
const EXTRA_GATE_REASON: &str = "the request's own gate objects";

/// A request that has been split into steps, and what the gate makes of them.
pub struct Judged {
    pub decision: Decision,
    decided_by: DecidedBy,
    pub(crate) steps: Vec<RunStep>,
    /// The blocks of a message that cannot run.
    pub(crate) skipped: Vec<SkippedBlock>,
    pub(crate) options: ProcessOptions,
    /// Rules allowed the work with no one asked, so a script must not be able to add to itself.
    pub(crate) seals_scripts: bool,
}

/// Which check gave the verdict, and so what would change it.
#[derive(Clone, Copy)]
enum DecidedBy {
    /// The list of those whose messages may run.
    Sources,
    OperatorsGate,
    CallersGate,
}

/// A request that the gate allowed, or that the person whom the gate asked for approved.
pub struct Admitted(Judged);

impl Admitted {
    pub(crate) fn into_judged(self) -> Judged {
        self.0
    }
}

impl Judged {
    /// `extra` is the caller's own gate, which can only make the verdict stricter.
    pub fn new(
        gate: &Gate,
        extra: Option<&GateSettings>,
        request: WorkRequest,
    ) -> Result<Self, Error> {
        let extra_gate = extra.map(bounded_gate).transpose()?;
        let mut judged = Self {
            decision: plain_decision(Verdict::Deny, String::new()),
            decided_by: DecidedBy::OperatorsGate,
            steps: Vec::new(),
            skipped: Vec::new(),
            options: request.options,
            seals_scripts: false,
        };
        let is_gated =
            gate.restricts_shell() || extra_gate.as_ref().is_some_and(Gate::restricts_shell);
        match request.submission {
            Submission::Work(work) => judged.add_step(None, work, is_gated)?,
            Submission::Message { text, source } => {
                let mut listed = gate.source(&source);
                if let Some(extra_gate) = &extra_gate
                    && extra.is_some_and(|extra| extra.sources.is_some())
                {
                    listed = listed.and_then(|()| extra_gate.source(&source));
                }
                if let Err(error) = listed {
                    judged.decision.reason = error.reason().into();
                    judged.decided_by = DecidedBy::Sources;
                    return Ok(judged);
                }
                judged.add_blocks(Message::parse(&text)?, is_gated)?;
            }
        }
        judged.decision = judged.decide(gate)?;
        if let Some(extra_gate) = &extra_gate {
            judged.narrow(extra_gate)?;
        }
        let has_rules = gate.has_rules() || extra_gate.as_ref().is_some_and(Gate::has_rules);
        judged.seals_scripts = has_rules && judged.decision.verdict == Verdict::Allow;
        Ok(judged)
    }

    fn add_step(&mut self, block: Option<usize>, work: Work, is_gated: bool) -> Result<(), Error> {
        let notebook = match &work {
            Work::Code {
                language: Language::Python,
                source,
                ..
            } => NotebookCode::parse(source)?,
            _ => None,
        };
        self.steps.push(RunStep {
            block,
            work,
            notebook,
            is_gated,
        });
        Ok(())
    }

    fn add_blocks(&mut self, message: Message, is_gated: bool) -> Result<(), Error> {
        for block in message.blocks {
            let work = Work::Code {
                language: block.language,
                source: block.code.into_bytes(),
                arguments: Vec::new(),
                filename: block.filename,
            };
            self.add_step(Some(block.index), work, is_gated)?;
        }
        for block in message.skipped {
            self.skipped.push(SkippedBlock {
                index: block.index,
                tag: block.tag,
                reason: block.reason,
            });
        }
        Ok(())
    }

    /// One gate's decision on all of the steps and the environment.
    fn decide(&self, gate: &Gate) -> Result<Decision, Error> {
        let shell_bytes: usize = self.steps.iter().map(shell_bytes_of).sum();
        if self.steps.len() > 1 && gate.has_rules() && shell_bytes > MAX_SHELL_BYTES {
            let reason = "the message has over 1 MiB of shell code";
            return Ok(plain_decision(Verdict::Deny, reason.into()));
        }
        let decisions = self.steps.iter().map(|step| decide_step(gate, step));
        let Some(decision) = decisions.reduce(Decision::and) else {
            return Err(nothing_to_run(&self.skipped));
        };
        let variables: Vec<&str> = self.options.env.iter().map(|(name, _)| &**name).collect();
        Ok(decision.and(gate.environment(&variables)))
    }

    /// Adds the decision of the caller's own gate.
    fn narrow(&mut self, extra_gate: &Gate) -> Result<(), Error> {
        let mut own = self.decide(extra_gate)?;
        // Its rules are the caller's text, which must not pass for the operator's, or reach the log.
        own.reason = EXTRA_GATE_REASON.into();
        own.findings
            .retain(|finding| finding.verdict != Verdict::Allow);
        for finding in &mut own.findings {
            if finding.verdict == Verdict::Ask {
                finding.reason = EXTRA_GATE_REASON.into();
            }
        }
        if own.verdict > self.decision.verdict {
            self.decided_by = DecidedBy::CallersGate;
        }
        self.decision = self.decision.clone().and(own);
        Ok(())
    }

    /// Leaves the decision to a person, whatever the rules allow.
    pub fn ask_anyway(&mut self, why: &str) {
        let decision = &mut self.decision;
        if decision.verdict == Verdict::Deny {
            return;
        }
        let mut findings = decision.findings.iter();
        decision.reason = if findings.all(|finding| finding.verdict == Verdict::Allow) {
            why.into()
        } else {
            format!("{why}, and {}", decision.reason)
        };
        decision.verdict = Verdict::Ask;
    }

    /// For a message: what becomes of each block, in order.
    pub fn outline(&self) -> Vec<String> {
        let mut fates = BTreeMap::new();
        for step in &self.steps {
            if let Some(index) = step.block
                && let Work::Code {
                    language, filename, ..
                } = &step.work
            {
                let fate = match filename {
                    Some(name) => format!("is {language}, saved as {}", quoted(name)),
                    None => format!("is {language}"),
                };
                fates.insert(index, fate);
            }
        }
        for block in &self.skipped {
            fates.insert(block.index, format!("is skipped: {}", block.reason));
        }
        fates
            .iter()
            .map(|(index, fate)| format!("block {index} {fate}"))
            .collect()
    }

    pub fn steps(&self) -> &[RunStep] {
        &self.steps
    }

    pub fn skipped(&self) -> &[SkippedBlock] {
        &self.skipped
    }

    /// `ask` is called if a person must decide, and succeeds only if one has approved.
    pub fn admit(self, ask: impl FnOnce(&Self) -> Result<(), Error>) -> Result<Admitted, Error> {
        match self.decision.verdict {
            Verdict::Allow => {}
            Verdict::Ask => ask(&self)?,
            Verdict::Deny => return Err(self.denial()),
        }
        Ok(Admitted(self))
    }

    fn denial(&self) -> Error {
        let mut findings = self.decision.findings.iter();
        let culprit =
            findings.find(|found| found.verdict == Verdict::Deny && !found.command.is_empty());
        let denied = match culprit {
            Some(found) => format!("{}: {}", quoted(&found.command), found.reason),
            None => format!("it: {}", self.decision.reason),
        };
        let has_keywords = Entrance::current().vocabulary() == Vocabulary::Keywords;
        let remedy = match self.decided_by {
            DecidedBy::Sources if has_keywords => {
                "to run its messages, the operator must add it to `sources` in `gate=`"
            }
            _ if has_keywords => "do it another way, or ask the operator to change `gate=`",
            DecidedBy::Sources => {
                "to run its messages, the operator must add it to `gate.sources` in the config file"
            }
            DecidedBy::OperatorsGate => {
                "do it another way, or ask the operator to change `gate` in the config file"
            }
            DecidedBy::CallersGate => {
                "do it another way, or change the gate that was sent with the request"
            }
        };
        let message = format!("nothing ran: the gate denied {denied}");
        Error::new(Code::Denied, message, remedy)
    }
}

fn plain_decision(verdict: Verdict, reason: String) -> Decision {
    Decision {
        verdict,
        reason,
        findings: Vec::new(),
    }
}

fn bounded_gate(settings: &GateSettings) -> Result<Gate, Error> {
    let lists = [&settings.deny, &settings.ask, &settings.allow];
    let counts = lists.map(|rules| rules.as_ref().map_or(0, Vec::len));
    if counts.iter().sum::<usize>() > MAX_EXTRA_RULES {
        let message = format!("`extra_gate` has more than {MAX_EXTRA_RULES} rules");
        return Err(Error::new(
            Code::TooLarge,
            message,
            "have the operator put them in the profile",
        ));
    }
    Gate::new(settings)
}

fn shell_bytes_of(step: &RunStep) -> usize {
    if let Some(notebook) = &step.notebook {
        return notebook.scripts.iter().map(|(_, code)| code.len()).sum();
    }
    match &step.work {
        Work::Code {
            language: Language::Bash | Language::Sh,
            source,
            ..
        } => source.len(),
        _ => 0,
    }
}

fn decide_step(gate: &Gate, step: &RunStep) -> Decision {
    if let Some(notebook) = &step.notebook {
        return gate.notebook(notebook);
    }
    match &step.work {
        Work::Command(argv) => {
            let words = argv.iter().map(|word| word.to_string_lossy().into_owned());
            gate.command(&words.collect::<Vec<_>>())
        }
        Work::Code {
            language: language @ (Language::Bash | Language::Sh),
            source,
            ..
        } => gate.code(*language, &String::from_utf8_lossy(&shell_text(source))),
        // The gate reads no other language.
        Work::Code { language, .. } => gate.code(*language, ""),
    }
}

fn nothing_to_run(skipped: &[SkippedBlock]) -> Error {
    let why = skipped
        .iter()
        .take(MAX_NAMED_BLOCKS)
        .map(|block| format!("; block {}: {}", block.index, block.reason));
    Error::invalid(
        format!(
            "nothing ran: the message has no code block that can be run{}",
            why.collect::<String>()
        ),
        "put the code in a fence that names its language, such as ```python",
    )
}
