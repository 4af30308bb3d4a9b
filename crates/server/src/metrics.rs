//! Prometheus metrics. No label holds anything that a caller chose.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use shutfast_api::{Code, Outcome};
use shutfast_service::RunQueue;

use crate::queue_metrics::QueueMetrics;

type LabelledMetric<const N: usize, M> = Family<[(&'static str, String); N], M>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: LabelledMetric<2, Counter>,
    seconds: LabelledMetric<1, Histogram>,
    runs: LabelledMetric<1, Counter>,
    refusals: LabelledMetric<1, Counter>,
    runs_in_progress: Gauge,
    sandboxes: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("shutfast"),
            requests: Family::default(),
            seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 10))
            }),
            runs: Family::default(),
            refusals: Family::default(),
            runs_in_progress: Gauge::default(),
            sandboxes: Gauge::default(),
        };
        metrics.registry.register(
            "http_requests",
            "Requests answered",
            metrics.requests.clone(),
        );
        metrics.registry.register(
            "http_request_seconds",
            "Time until an answer began",
            metrics.seconds.clone(),
        );
        metrics
            .registry
            .register("runs", "Runs that ended", metrics.runs.clone());
        metrics.registry.register(
            "refusals",
            "Requests that got an error",
            metrics.refusals.clone(),
        );
        metrics.registry.register(
            "runs_in_progress",
            "Runs in progress",
            metrics.runs_in_progress.clone(),
        );
        metrics.registry.register(
            "sandboxes",
            "Persistent sandboxes",
            metrics.sandboxes.clone(),
        );
        metrics
    }

    pub fn count_request(&self, route: &str, status: u16, took: Duration, refused: Option<Code>) {
        self.requests
            .get_or_create(&[("route", route.into()), ("status", status.to_string())])
            .inc();
        self.seconds
            .get_or_create(&[("route", route.into())])
            .observe(took.as_secs_f64());
        if let Some(code) = refused {
            self.count_refusal(code);
        }
    }

    pub fn count_refusal(&self, code: Code) {
        self.refusals
            .get_or_create(&[("code", code.to_string())])
            .inc();
    }

    /// Adds metrics that are read from `queue` at each scrape.
    pub fn with_queue(mut self, queue: Arc<RunQueue>) -> Self {
        self.registry
            .register_collector(Box::new(QueueMetrics(queue)));
        self
    }

    pub fn count_run(&self, outcome: Outcome) {
        self.runs
            .get_or_create(&[("outcome", outcome.to_string())])
            .inc();
    }

    pub fn render(&self, runs: usize, sandboxes: usize) -> String {
        self.runs_in_progress.set(runs as i64);
        self.sandboxes.set(sandboxes as i64);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string");
        text
    }
}
