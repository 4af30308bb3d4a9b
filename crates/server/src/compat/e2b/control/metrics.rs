//! What a sandbox has been using.

use serde_json::{Value, json};
use shutfast_api::{Code, Error, LiveUsage, Time};
use shutfast_service::SandboxInfo;

use super::replies::cpu_count;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::sandbox::SandboxInPath;
use crate::json::Json;
use crate::query::Query;

pub(super) async fn history(
    SandboxInPath(sandbox): SandboxInPath,
    query: Query,
) -> E2bResult<Json<Vec<Value>>> {
    let at_second = |seconds: i64| seconds.saturating_mul(1000);
    let start = query
        .value("start")?
        .map(|seconds| Time(at_second(seconds)));
    let end = query
        .value("end")?
        .map(|seconds| Time(at_second(seconds).saturating_add(999)));
    let session = &sandbox.session;
    let samples = session
        .with_service(move |service, who, id| {
            service.sandboxes().usage_history(who, id, start, end)
        })
        .await?;
    let metrics: Vec<_> = samples
        .iter()
        .filter_map(|sample| metric(sample, &session.info))
        .collect();
    let has_no_memory = |sample: &LiveUsage| sample.memory_bytes.is_none();
    if !samples.is_empty() && samples.iter().all(has_no_memory) {
        let message = "the sandbox's back end does not show this server what it uses";
        return Err(Error::new(Code::Conflict, message, "measure it with a command inside").into());
    }
    Ok(Json(metrics))
}

/// Clients require every figure, so a sample that lacks one is left out.
fn metric(sample: &LiveUsage, info: &SandboxInfo) -> Option<Value> {
    let limits = info.limits?;
    let cpus = cpu_count(info);
    Some(json!({
        "timestamp": sample.measured_at,
        "timestampUnix": sample.measured_at.0 / 1000,
        "cpuCount": cpus,
        "cpuUsedPct": f64::from(sample.cpu_percent?) / f64::from(cpus),
        "memUsed": sample.memory_bytes?,
        "memTotal": limits.memory.0,
        // The page cache is not measured apart.
        "memCache": 0,
        "diskUsed": sample.disk_bytes?,
        "diskTotal": limits.disk.0,
    }))
}
