//! Charts of run statistics. The plot is SVG that stretches, and its labels are HTML, which keeps its size.

use maud::{Markup, html};
use shutfast_store::{OUTCOME_GROUPS, OutcomeFilter, RunInterval};

use super::filters::{PageAddress, run_count};
use super::show;

/// The plot is this high, and one unit wide for each interval.
const HEIGHT: f64 = 100.0;
/// A value above zero is drawn at least this high, so that one failure among thousands of runs shows.
const MIN_VISIBLE: f64 = 1.5;

/// The top of an axis. Its half is a whole number too.
fn axis_top(largest: i64) -> i64 {
    let mut scale = 1;
    loop {
        for step in [2, 4, 6, 8, 10] {
            if step * scale >= largest {
                return step * scale;
            }
        }
        scale *= 10;
    }
}

fn height_of(value: i64, top: i64) -> f64 {
    match value {
        0 => 0.0,
        _ => (value as f64 / top as f64 * HEIGHT).max(MIN_VISIBLE),
    }
}

fn bar(index: usize, class: &str, bottom: f64, height: f64) -> Markup {
    html! { @if height > 0.0 {
        rect class=(class) x=(format!("{index}.12")) width="0.76"
            y=(format!("{:.1}", HEIGHT - bottom - height)) height=(format!("{height:.1}")) {}
    } }
}

pub(super) fn group_label(group: OutcomeFilter) -> String {
    match group {
        OutcomeFilter::Limit => "hit a limit".into(),
        other => other.name().replace('_', " "),
    }
}

/// The same intervals, drawn in three ways. Each interval links to its runs.
pub(super) struct RunCharts<'a> {
    pub intervals: &'a [RunInterval],
    pub runs_page: &'a PageAddress,
}

impl RunCharts<'_> {
    fn top_for(&self, value: impl Fn(&RunInterval) -> i64) -> i64 {
        axis_top(
            self.intervals
                .iter()
                .map(value)
                .max()
                .unwrap_or(0)
                .min(1 << 50),
        )
    }

    fn frame(
        &self,
        name: &str,
        axis: [String; 2],
        marks: Markup,
        describe: impl Fn(&RunInterval) -> String,
    ) -> Markup {
        let count = self.intervals.len();
        html! { .chart {
            .y-axis { @for label in axis { span { (label) } } span { "0" } }
            svg role="group" aria-label=(name) viewBox=(format!("0 0 {count} {HEIGHT}")) preserveAspectRatio="none" {
                path.grid d=(format!("M0 0H{count}M0 50H{count}M0 100H{count}")) {}
                (marks)
                @for (index, interval) in self.intervals.iter().enumerate() {
                    a href=(self.runs_page.between(interval.since, interval.until).link()) tabindex="-1" {
                        rect.hover x=(index) width="1" y="0" height=(HEIGHT) {
                            title data-time=(interval.since) { (interval.since) "\n" (describe(interval)) }
                        }
                    }
                }
            }
            .x-axis { @for interval in self.intervals.iter().step_by(count.div_ceil(4)) {
                time.tick datetime=(interval.since) { (interval.since.to_string()[5..16].replace('T', " ")) }
            } }
        } }
    }

    pub fn outcomes(&self) -> Markup {
        let top = self.top_for(|interval| interval.runs.into());
        let mut bars = Vec::new();
        for (index, interval) in self.intervals.iter().enumerate() {
            // The rarer outcomes are on top, and any height that they gain is taken from the successes.
            let mut ceiling = height_of(interval.runs.into(), top);
            for group in OUTCOME_GROUPS.into_iter().rev() {
                let height = height_of(interval.outcomes[&group].into(), top).min(ceiling);
                ceiling -= height;
                bars.push(bar(index, group.name(), ceiling, height));
            }
        }
        let describe = |interval: &RunInterval| {
            let mut text = run_count(interval.runs);
            for (group, count) in interval.outcomes.iter().filter(|(_, count)| **count > 0) {
                text += &format!("\n{} {}", show::count(*count), group_label(*group));
            }
            text
        };
        let axis = [top, top / 2].map(show::count);
        self.frame(
            "Outcomes",
            axis,
            html! { @for bar in bars { (bar) } },
            describe,
        )
    }

    pub fn load(&self) -> Markup {
        let top = self.top_for(|interval| interval.peak_in_progress.into());
        let bars = html! { @for (index, interval) in self.intervals.iter().enumerate() {
            (bar(index, "load", 0.0, height_of(interval.peak_in_progress.into(), top)))
        } };
        let describe =
            |interval: &RunInterval| format!("at most {} at once", interval.peak_in_progress);
        self.frame("Load", [top, top / 2].map(show::count), bars, describe)
    }

    pub fn latency(&self) -> Markup {
        let top = self.top_for(|interval| interval.p95_ms.unwrap_or(0));
        let lines = html! {
            path.line.p95 d=(self.line(top, |interval| interval.p95_ms)) {}
            path.line.median d=(self.line(top, |interval| interval.median_ms)) {}
        };
        let describe = |interval: &RunInterval| match interval.median_ms.zip(interval.p95_ms) {
            Some((median, p95)) => {
                format!(
                    "median {}\n95% within {}",
                    show::duration(median),
                    show::duration(p95)
                )
            }
            None => "no results".into(),
        };
        self.frame(
            "Latency",
            [top, top / 2].map(show::duration),
            lines,
            describe,
        )
    }

    /// The line breaks where there is no value. A lone value is a dot.
    fn line(&self, top: i64, value: impl Fn(&RunInterval) -> Option<i64>) -> String {
        let mut path = String::new();
        let mut is_joined = false;
        for (index, interval) in self.intervals.iter().enumerate() {
            let value = value(interval);
            if let Some(value) = value {
                let point = format!("{index}.5 {:.1}", HEIGHT - height_of(value, top));
                if is_joined {
                    path += &format!("L{point}");
                } else {
                    path += &format!("M{point}m-0.2 0h0.4");
                }
            }
            is_joined = value.is_some();
        }
        path
    }
}
