//! E2B's templates, which are what a sandbox is made from.

mod resolve;

use axum::http::StatusCode;
use axum::routing::delete;

use self::resolve::no_such_template;
pub(super) use self::resolve::resolve_template;
use super::errors::E2bResult;
use super::snapshot_labels::find_snapshot;
use crate::compat::protocol::CompatRouter;
use crate::compat::session::CompatCaller;
use crate::extract::PathId;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new().route("/e2b/templates/{template}", delete(delete_snapshot))
}

async fn delete_snapshot(caller: CompatCaller, PathId(name): PathId) -> E2bResult<StatusCode> {
    caller
        .with_service(move |service, who| {
            let snapshot =
                find_snapshot(service, who, &name)?.ok_or_else(|| no_such_template(&name))?;
            service.snapshots().delete(who, &snapshot.id)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
