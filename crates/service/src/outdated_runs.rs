//! Cancels the runs in progress that a reloaded config no longer allows.
//!
//! A run in a persistent sandbox also ends when a reload stops that sandbox, which is in `stops.rs`.

use std::sync::Arc;

use shutfast_api::HumanDuration;

use crate::handle::{CancelCause, RunHandle, RunTerms};
use crate::run_table::RunTable;
use crate::settings::{CurrentSettings, VerifiedSettings};
use crate::widening::allows_all_of;

/// Repeat this, since a run may go on until it reaches a timeout that was lowered.
pub(crate) fn cancel_outdated_runs(runs: &RunTable, settings: &CurrentSettings) {
    let started = runs.matching(|run| run.terms.get().is_some() && !run.is_cancelled());
    // These are read second, so that they are no older than the terms of any of those runs.
    let settings = settings.get();
    for run in started {
        if let Some(cause) = cause_to_cancel(&run, &settings) {
            run.cancel_for(cause);
        }
    }
}

fn cause_to_cancel(run: &RunHandle, settings: &VerifiedSettings) -> Option<CancelCause> {
    let terms = run.terms.get()?;
    if run.summary.sandbox.is_some() {
        let timeout = settings.config.server.background_timeout;
        let must_end = run.is_background() && is_past_lowered(run, terms, timeout);
        return must_end.then_some(CancelCause::TimeoutLowered);
    }
    let Ok(current) = settings.profile(&run.who.tenant, Some(&terms.profile.name)) else {
        return Some(CancelCause::ProfileNarrowed);
    };
    if Arc::ptr_eq(&current, &terms.profile) {
        return None;
    }
    let timeout = current.policy.limits.timeout;
    let image = terms.image.as_deref();
    let held = terms.profile.with(terms.limits).in_image(image);
    let (Ok(mut held), Ok(allowed)) = (held, current.policy.clone().in_image(image)) else {
        return Some(CancelCause::ProfileNarrowed);
    };
    held.limits.timeout = timeout;
    // The gate decides only whether a run starts, and a fresh sandbox starts no other.
    held.gate = current.policy.gate.clone();
    if !allows_all_of(&allowed, &held) {
        return Some(CancelCause::ProfileNarrowed);
    }
    is_past_lowered(run, terms, timeout).then_some(CancelCause::TimeoutLowered)
}

fn is_past_lowered(run: &RunHandle, terms: &RunTerms, timeout: HumanDuration) -> bool {
    timeout < terms.limits.timeout && terms.since.elapsed() > timeout.0 + run.control.paused_time()
}
