//! The routes that look up, tag and delete templates.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::Code;

use super::names::{check_name, checked_tags, split_name};
use super::resolve::{find_build, no_such_template, resolve_template};
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::snapshot_labels::find_snapshot;
use crate::compat::session::CompatCaller;
use crate::extract::PathId;
use crate::json::Json;

#[derive(Deserialize)]
pub(super) struct TagChange {
    /// `NAME`, or `NAME:TAG` for the build that is to get the tags.
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

/// A bare name is found whichever tags its builds have.
pub(super) async fn look_up(caller: CompatCaller, PathId(name): PathId) -> E2bResult<Json<Value>> {
    let found = caller.with_service(move |service, who| {
        let (template, tag) = split_name(&name);
        if tag.is_none()
            && !service
                .store()
                .template_tags(&who.tenant, &template)?
                .is_empty()
        {
            return Ok(template);
        }
        Ok(resolve_template(service, who, &name)?.details.template)
    });
    Ok(Json(json!({ "templateID": found.await?, "public": false })))
}

pub(super) async fn assign(
    caller: CompatCaller,
    Json(TagChange { name, tags }): Json<TagChange>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    let tags = checked_tags(tags)?;
    let assigned = caller.with_service(move |service, who| {
        let build = find_build(service, who, &name)?.ok_or_else(|| no_such_template(&name))?;
        service.templates().assign_tags(who, &build, &tags)?;
        Ok(json!({ "tags": tags, "buildID": build.id }))
    });
    Ok((StatusCode::CREATED, Json(assigned.await?)))
}

pub(super) async fn unassign(
    caller: CompatCaller,
    Json(TagChange { name, tags }): Json<TagChange>,
) -> E2bResult<StatusCode> {
    check_name("a template's name", &name)?;
    let tags = checked_tags(tags)?;
    let removed = caller.with_service(move |service, who| {
        let (template, _) = split_name(&name);
        if service
            .store()
            .template_tags(&who.tenant, &template)?
            .is_empty()
        {
            return Err(no_such_template(&name));
        }
        service.templates().remove_tags(who, &template, &tags)
    });
    removed.await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn list(
    caller: CompatCaller,
    PathId(name): PathId,
) -> E2bResult<Json<Vec<Value>>> {
    let (template, _) = split_name(&name);
    let tags = caller
        .with_service(move |service, who| service.store().template_tags(&who.tenant, &template))
        .await?;
    if tags.is_empty() {
        return Err(no_such_template(&name).into());
    }
    let described = tags
        .into_iter()
        .map(|tag| json!({ "tag": tag.tag, "buildID": tag.build, "createdAt": tag.created }));
    Ok(Json(described.collect()))
}

/// Clients delete a snapshot here too.
pub(super) async fn remove(caller: CompatCaller, PathId(name): PathId) -> E2bResult<StatusCode> {
    let removed = caller.with_service(move |service, who| {
        match service.templates().remove(who, &name.to_lowercase()) {
            Err(error) if error.code == Code::NotFound => {}
            removed => return removed,
        }
        let snapshot =
            find_snapshot(service, who, &name)?.ok_or_else(|| no_such_template(&name))?;
        service.snapshots().delete(who, &snapshot.id)
    });
    removed.await?;
    Ok(StatusCode::NO_CONTENT)
}
