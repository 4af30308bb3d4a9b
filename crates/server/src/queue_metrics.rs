//! The metrics of the queue and the memory budget, which the service counts itself.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use shutfast_service::RunQueue;

pub(crate) struct QueueMetrics(pub Arc<RunQueue>);

impl fmt::Debug for QueueMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("QueueMetrics")
    }
}

impl Collector for QueueMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = self.0.status();
        let mut add = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        let gauge = |value: u64| ConstGauge::new(value as i64);
        add(
            "runs_queued",
            "Runs that wait for memory or a CPU",
            &gauge(status.waiting_runs as u64),
        )?;
        add(
            "queue_waits",
            "Runs that have waited",
            &ConstCounter::new(status.waited_runs),
        )?;
        let seconds = ConstCounter::new(status.waited_time.as_secs_f64());
        add("queue_wait_seconds", "Time that runs have waited", &seconds)?;
        add(
            "memory_budget_bytes",
            "What all sandboxes may use",
            &gauge(status.budget_bytes),
        )?;
        add(
            "memory_used_bytes",
            "What all sandboxes use",
            &gauge(status.used_bytes),
        )?;
        add(
            "memory_charged_bytes",
            "What they use or may soon use",
            &gauge(status.charged_bytes),
        )?;
        add(
            "evictions",
            "Sandboxes that were ended to free memory",
            &ConstCounter::new(status.evictions),
        )
    }
}
