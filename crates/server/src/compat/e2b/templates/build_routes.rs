//! The routes that request a build, take its files, start it and report on it.

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_service::Service;
use shutfast_store::{BuildStatus, TemplateBuild, Token};

use super::build::BuildJob;
use super::names::{DEFAULT_TAG, check_name, checked_tags, new_build_id, split_name};
use super::resolve::{BuildSettings, names_a_profile};
use super::steps::BuildRequest;
use crate::body::next_chunk;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::upload_urls::upload_url;
use crate::compat::session::CompatCaller;
use crate::extract::{InnerPathId, PathId};
use crate::json::Json;
use crate::query::Query;

/// These are parts of routes, in the place where a template's name can be too.
const RESERVED_NAMES: [&str; 2] = ["aliases", "tags"];
const MAX_LOG_PAGE: u32 = 100;
const MAX_HASH_BYTES: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewTemplateBuild {
    name: Option<String>,
    /// What older clients call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u16>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

pub(super) async fn request(
    caller: CompatCaller,
    Json(request): Json<NewTemplateBuild>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    let given = request.name.or(request.alias).unwrap_or_default();
    let (name, tag) = split_name(&given);
    check_name("a template's name", &name)?;
    if RESERVED_NAMES.contains(&&*name) || names_a_profile(&caller.app.service, &caller.who, &name)
    {
        let message = format!(
            "the name {} is taken, by a profile or by the protocol",
            quoted(&name)
        );
        return Err(Error::new(Code::Conflict, message, "choose another").into());
    }
    let mut tags = request.tags.unwrap_or_default();
    tags.extend(tag.map(Into::into));
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    let settings = BuildSettings {
        tags: checked_tags(tags)?,
        memory_mb: request.memory_mb,
        cpu_count: request.cpu_count,
        ..BuildSettings::default()
    };
    let build = TemplateBuild {
        id: new_build_id()?,
        template: name.clone(),
        status: BuildStatus::Waiting,
        snapshot: None,
        settings: json!(settings),
        failure: None,
    };
    let reply = json!({
        "templateID": name,
        "buildID": build.id,
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": settings.tags,
    });
    caller
        .with_service(move |service, who| service.store().add_build(&build, who.actor()))
        .await?;
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

pub(super) async fn offer_upload(
    caller: CompatCaller,
    headers: HeaderMap,
    PathId(template): PathId,
    InnerPathId(hash): InnerPathId,
) -> E2bResult<(StatusCode, Json<Value>)> {
    check_name("a template's name", &template)?;
    if hash.len() > MAX_HASH_BYTES || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let remedy = format!("give at most {MAX_HASH_BYTES} letters and digits");
        return Err(Error::invalid(format!("{} is not a hash", quoted(&hash)), remedy).into());
    }
    let url = upload_url(&caller.app, &caller.who, &headers, &template, &hash)?;
    let stored = caller.with_service(move |service, who| service.uploads().open(who, &hash));
    let reply = json!({ "present": stored.await?.is_some(), "url": url });
    Ok((StatusCode::CREATED, Json(reply)))
}

/// The guard has checked that the URL's secret is for this hash.
pub(super) async fn upload(
    caller: CompatCaller,
    InnerPathId(hash): InnerPathId,
    mut body: Body,
) -> E2bResult<StatusCode> {
    let runtime = tokio::runtime::Handle::current();
    let stored = caller.with_service(move |service, who| {
        let mut next = || Ok(runtime.block_on(next_chunk(&mut body))?.map(Vec::from));
        service.uploads().store(who, &hash, &mut next)
    });
    stored.await?;
    Ok(StatusCode::OK)
}

pub(super) async fn start(
    caller: CompatCaller,
    PathId(template): PathId,
    InnerPathId(id): InnerPathId,
    Json(request): Json<BuildRequest>,
) -> E2bResult<StatusCode> {
    let steps = request.checked_steps()?;
    let builder = caller.clone();
    let runtime = tokio::runtime::Handle::current();
    // The job is spawned in the same step as its start is recorded, so that no hang-up falls between them.
    let started = caller.with_service(move |service, who| {
        let build = find(service, who, &template, &id)?;
        let settings = BuildSettings::of(&build)?;
        service.store().start_build(&build, who.actor())?;
        let job = BuildJob {
            caller: builder,
            build,
            settings,
            request,
            steps,
        };
        runtime.spawn(job.run());
        Ok(())
    });
    started.await?;
    Ok(StatusCode::ACCEPTED)
}

pub(super) async fn status(
    caller: CompatCaller,
    PathId(template): PathId,
    InnerPathId(id): InnerPathId,
    query: Query,
) -> E2bResult<Json<Value>> {
    let offset = query.value("logsOffset")?.unwrap_or(0);
    let limit = query
        .value("limit")?
        .unwrap_or(MAX_LOG_PAGE)
        .min(MAX_LOG_PAGE);
    let described = caller.with_service(move |service, who| {
        // The status is read first, so that the log of a build that has ended is whole.
        let build = find(service, who, &template, &id)?;
        let entries = service.store().build_log(&build, offset, limit)?;
        let messages: Vec<_> = entries.iter().map(|entry| &entry["message"]).collect();
        let mut reply = json!({
            "templateID": build.template,
            "buildID": build.id,
            "status": build.status,
            "logs": messages,
            "logEntries": entries,
        });
        if let Some(failure) = build.failure {
            reply["reason"] = json!(failure);
        }
        Ok(reply)
    });
    Ok(Json(described.await?))
}

fn find(service: &Service, who: &Token, template: &str, id: &str) -> Result<TemplateBuild, Error> {
    let found = service.store().build(&who.tenant, template, id)?;
    found.ok_or_else(|| {
        Error::new(
            Code::NotFound,
            "there is no such build",
            "request a new one",
        )
    })
}
