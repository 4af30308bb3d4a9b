//! A sandbox's live usage.

use maud::{Markup, html};
use shutfast_api::text::rounded_bytes;
use shutfast_api::{Enforcement, Guarantee, LiveUsage};
use shutfast_policy::Limits;

use super::show;

/// One measured figure.
struct UsageReading {
    label: &'static str,
    used: Option<u64>,
    limit: Option<u64>,
    format: fn(u64) -> String,
}

/// A limit that the report does not confirm is left out.
fn readings(usage: Option<&LiveUsage>, held: Option<(&Limits, &Enforcement)>) -> [UsageReading; 4] {
    let limits = |guarantee| {
        let (limits, enforcement) = held?;
        enforcement.holds(guarantee).then_some(limits)
    };
    let cpus = limits(Guarantee::Cpu).and_then(|limits| limits.cpus);
    [
        UsageReading {
            label: "CPU",
            used: usage.and_then(|usage| usage.cpu_percent).map(u64::from),
            limit: cpus.map(|cpus| u64::from(cpus.0) / 10),
            format: |percent| format!("{percent}%"),
        },
        UsageReading {
            label: "Memory",
            used: usage.and_then(|usage| usage.memory_bytes),
            limit: limits(Guarantee::Memory).map(|limits| limits.memory.0),
            format: rounded_bytes,
        },
        UsageReading {
            label: "Disk",
            used: usage.and_then(|usage| usage.disk_bytes),
            limit: limits(Guarantee::Disk).map(|limits| limits.disk.0),
            format: rounded_bytes,
        },
        UsageReading {
            label: "Processes",
            used: usage.and_then(|usage| Some(usage.process_count? as u64)),
            limit: limits(Guarantee::Pids).map(|limits| limits.pids.0.into()),
            format: |count| count.to_string(),
        },
    ]
}

impl UsageReading {
    fn figure(&self) -> String {
        self.used.map_or("–".into(), self.format)
    }

    fn limit(&self) -> Markup {
        html! { @if let Some(limit) = self.limit { span.quiet { " of " ((self.format)(limit)) } } }
    }

    fn meter(&self) -> Markup {
        // With no limit, CPU is drawn against one busy core.
        let full = self.limit.or((self.label == "CPU").then_some(100));
        html! { @if let Some((used, full)) = self.used.zip(full) {
            meter.high[used >= full - full / 5] value=(used) max=(full) aria-label=(self.label) {}
        } }
    }
}

/// The four cells of a table's row.
pub(super) fn cells(usage: Option<&LiveUsage>, held: Option<(&Limits, &Enforcement)>) -> Markup {
    html! { @for reading in readings(usage, held) {
        td.usage data-label=(reading.label) { (reading.figure()) (reading.limit()) (reading.meter()) }
    } }
}

pub(super) fn tiles(usage: &LiveUsage, held: Option<(&Limits, &Enforcement)>) -> Markup {
    html! { .tiles #usage { @for reading in readings(Some(usage), held) {
        .tile { span { (reading.label) } div { strong { (reading.figure()) } (reading.limit()) } (reading.meter()) }
    } } }
}

pub(super) fn processes(usage: &LiveUsage) -> Markup {
    let Some(count) = usage.process_count else {
        return html! { p.quiet { "This back end does not let the host see the sandbox’s processes." } };
    };
    let rows: Vec<_> = usage
        .processes
        .iter()
        .map(|process| {
            html! {
                td { code { (show::readable(&process.name)) } }
                td.number data-label="PID" { (process.pid) }
                td.number data-label="CPU time" { (show::duration(process.cpu_ms as i64)) }
                td.number data-label="Memory" { (rounded_bytes(process.memory_bytes)) }
            }
        })
        .collect();
    html! {
        (show::table("processes", &["Process", "PID", "CPU time", "Memory"], &rows, "No process is running."))
        @if count > rows.len() { p.quiet { "These are the " (rows.len()) " largest of " (count) "." } }
    }
}
