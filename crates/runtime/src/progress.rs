//! What is noted of a run as it goes, and the result that is made from that.

use std::path::PathBuf;
use std::time::Instant;

use shutfast_api::{BlockRun, Enforcement, Error, Outcome, RunResult, SkippedBlock, Usage};

use crate::control::RunControl;
use crate::denials::{OutputTail, SandboxView, explain_unsaved};
use crate::exit::{ProcessExit, StopReason, lost};
use crate::grant_notes;
use crate::instance::Instance;
use crate::opening::cpu_time_report;
use crate::outcome::{Conclusion, NoteContext};
use crate::plan::{RunPlan, StartedStep};

/// The most undone changes that one result lists. The rest are in the same folder.
const MAX_SET_ASIDE: usize = 1000;

pub struct RunProgress {
    id: String,
    /// The run's own copy of its instance's report.
    pub report: Enforcement,
    pub started: Instant,
    /// The proxy's mark when the run began.
    proxy_mark: u64,
    /// The blocks of a message that have run.
    blocks: Vec<BlockRun>,
    usage: Usage,
    unsaved_files: Vec<PathBuf>,
    /// The end of the output of the step in progress.
    pub output: OutputTail,
}

impl RunProgress {
    pub fn begin(id: &str, plan: &RunPlan, instance: &Instance) -> Self {
        let mut report = instance.enforcement.clone();
        report.cpu_time = cpu_time_report(&plan.limits);
        if plan.is_pooled {
            // The instance was built before the request named its timeout and output limit, which the host keeps.
            report.policy_digest = plan.policy.digest();
        }
        Self {
            id: id.into(),
            report,
            started: Instant::now(),
            proxy_mark: instance.proxy.as_ref().map_or(0, |proxy| proxy.mark()),
            blocks: Vec::new(),
            usage: Usage::default(),
            unsaved_files: Vec::new(),
            output: OutputTail::default(),
        }
    }

    /// Notes a step that has ended.
    pub fn add_step(&mut self, block: Option<BlockRun>, exit: &ProcessExit) {
        self.started += exit.start_delay;
        self.unsaved_files.extend_from_slice(&exit.unsaved_files);
        if let Some(block) = block {
            self.blocks.push(block);
        }
        if let Ok(ending) = &exit.ending {
            let usage = &mut self.usage;
            usage.cpu_ms += ending.cpu_ms;
            usage.peak_memory_bytes = usage.peak_memory_bytes.max(ending.peak_memory_bytes);
        }
    }

    /// The result of a run that was stopped before its first program started.
    pub fn finish_unstarted(self, reason: StopReason, plan: &RunPlan) -> RunResult {
        let conclusion = Conclusion::of_unstarted(reason, &plan.limits);
        self.into_result(conclusion, Instant::now(), plan)
    }

    /// The result of a run, whose last step was `step`. The error is the loss of the instance.
    pub fn finish(
        mut self,
        exit: &ProcessExit,
        step: &StartedStep,
        control: &RunControl,
        plan: RunPlan,
        instance: &Instance,
    ) -> Result<RunResult, Error> {
        // The output is copied, because others may look at it until the result is stored.
        let mut capture = control.capture();
        let results = capture.results();
        let stdout = capture.stdout.joined();
        let stderr = capture.stderr.joined();
        let truncated = capture.truncated;
        drop(capture);
        let blocked_hosts = match &instance.proxy {
            Some(proxy) => proxy.blocked_since(self.proxy_mark),
            None => Vec::new(),
        };
        let findings = instance.guard().map(|mut guard| guard.take_findings());
        let mut findings = findings.unwrap_or_default();
        let review = instance.review.get();
        let withheld = review.and_then(|review| review.take_undone(&mut findings.undone));
        let mut undo_notes = grant_notes::of_findings(&findings);
        undo_notes.extend(withheld);
        let mut view = SandboxView::new(instance, &plan.policy);
        if let Some(folder) = plan.folder() {
            view.folder.push(folder);
        }
        let context = NoteContext {
            program: &step.program,
            request: &step.request,
            has_shell_lines: step.has_shell_lines,
            merges_errors: plan.merges_errors(),
            output: &self.output,
            view,
            limits: &plan.limits,
            truncated,
            blocked: &blocked_hosts,
        };
        let mut conclusion = match Conclusion::of(exit, &context) {
            Ok(conclusion) => conclusion,
            Err(loss) => {
                let mut causes = vec![loss.to_string()];
                causes.extend(undo_notes);
                return Err(lost(causes.join("; ")));
            }
        };
        conclusion.notes.extend(undo_notes);
        conclusion
            .notes
            .extend(explain_unsaved(&self.unsaved_files));
        if let Some(note) = grant_notes::hidden(&self.report.grants.hidden) {
            conclusion.notes.push(note);
        }

        let mut blocks = std::mem::take(&mut self.blocks);
        if let Some(last) = blocks.last_mut() {
            last.outcome = conclusion.outcome;
            last.exit_code = conclusion.exit_code;
        }
        let mut result = self.into_result(conclusion, exit.at, &plan);
        if let Some(last) = blocks.last() {
            result.skipped = Some(skipped_blocks(&plan, last));
            result.blocks = Some(blocks);
        }
        if let Ok(ending) = &exit.ending {
            result.state_lost = ending.state_lost;
            result.enforcement.warm = ending.warm;
        }
        result.results = results;
        result.blocked_hosts = blocked_hosts;
        result.set_aside = findings.undone;
        result.set_aside.truncate(MAX_SET_ASIDE);
        result.set_output(stdout, stderr, truncated);
        Ok(result)
    }

    /// A result with no output.
    fn into_result(self, conclusion: Conclusion, ended: Instant, plan: &RunPlan) -> RunResult {
        RunResult {
            id: self.id,
            outcome: conclusion.outcome,
            exit_code: conclusion.exit_code,
            signal: conclusion.signal,
            timeout_cause: conclusion.timeout_cause,
            stdout: String::new(),
            stderr: String::new(),
            stdout_base64: None,
            stderr_base64: None,
            truncated: false,
            duration_ms: ended.saturating_duration_since(self.started).as_millis() as u64,
            usage: self.usage,
            results: Vec::new(),
            state_lost: false,
            pooled: plan.is_pooled,
            notes: conclusion.notes,
            blocked_hosts: Vec::new(),
            set_aside: Vec::new(),
            changes: None,
            blocks: None,
            skipped: None,
            enforcement: self.report,
        }
    }
}

/// The blocks of a message that could not run, and those that came after `last`, in order.
fn skipped_blocks(plan: &RunPlan, last: &BlockRun) -> Vec<SkippedBlock> {
    let how = match last.outcome {
        Outcome::Exited => "failed",
        _ => "was stopped",
    };
    let mut skipped = plan.skipped.clone();
    skipped.extend(plan.remaining_blocks().map(|block| SkippedBlock {
        index: block.index,
        tag: block.language.to_string(),
        reason: format!("block {} {how}", last.index),
    }));
    skipped.sort_by_key(|block| block.index);
    skipped
}
