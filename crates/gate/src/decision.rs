//! What the gate decided, and why.

use serde::Serialize;
use shutfast_policy::Verdict;

use crate::word::EXPANSION_MARK;

const MAX_FINDINGS: usize = 100;
const MAX_COMMAND_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Decision {
    pub verdict: Verdict,
    /// It names a rule or a construct and never quotes the code, so it is safe to log.
    pub reason: String,
    /// The strictest 100 findings.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// This is taken from the code, so it may hold secrets and control characters. `…` is an expansion.
    pub command: String,
    pub verdict: Verdict,
    pub reason: String,
}

impl Decision {
    pub(crate) fn new(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            reason: reason.into(),
            findings: Vec::new(),
        }
    }

    /// The decision on doing both: the stricter one, or the first of equals.
    pub fn and(mut self, other: Self) -> Self {
        if other.verdict > self.verdict {
            self.verdict = other.verdict;
            self.reason = other.reason;
        }
        for finding in other.findings {
            self.keep(finding);
        }
        self
    }

    /// Records a finding. The first one replaces the verdict that stood for having none.
    pub(crate) fn add<'a>(
        &mut self,
        words: impl Iterator<Item = &'a str>,
        verdict: Verdict,
        reason: &str,
    ) {
        if self.findings.is_empty() || verdict > self.verdict {
            self.verdict = verdict;
            self.reason = reason.into();
        }
        let displaces =
            || verdict > Verdict::Allow && self.findings.iter().any(|kept| kept.verdict < verdict);
        if self.findings.len() == MAX_FINDINGS && !displaces() {
            return;
        }
        let command = command_text(words);
        self.keep(Finding {
            command,
            verdict,
            reason: reason.into(),
        });
    }

    /// Adds a finding. Past the limit, the last of the mildest is dropped.
    fn keep(&mut self, finding: Finding) {
        self.findings.push(finding);
        if self.findings.len() > MAX_FINDINGS {
            let mildest = self
                .findings
                .iter()
                .enumerate()
                .rev()
                .min_by_key(|(_, kept)| kept.verdict);
            self.findings.remove(mildest.map_or(0, |(index, _)| index));
        }
    }
}

/// The words as one line, cut if it is long.
fn command_text<'a>(words: impl Iterator<Item = &'a str>) -> String {
    let spaced = words.flat_map(|word| " ".chars().chain(word.chars()));
    let mut command = String::with_capacity(64);
    for (index, c) in spaced.skip(1).enumerate() {
        if index == MAX_COMMAND_CHARS {
            command.push('…');
            break;
        }
        command.push(if c == EXPANSION_MARK { '…' } else { c });
    }
    command
}
