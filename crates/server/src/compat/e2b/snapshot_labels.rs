//! What a snapshot remembers, so that it can serve as a template.

use serde::{Deserialize, Serialize};
use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_service::Service;
use shutfast_store::{Label, Snapshot, Token};

use super::paths::PROTOCOL_NAME;
use super::sandbox::{E2bDetails, E2bSandbox};

const MAX_NAME_BYTES: usize = 128;

/// A sandbox that is made from the snapshot has these too.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SnapshotSettings {
    pub profile: Option<String>,
    pub details: E2bDetails,
}

impl SnapshotSettings {
    /// A snapshot that was taken through `/v1` has none.
    pub fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        let Some(label) = &snapshot.label else {
            return Ok(Self::default());
        };
        Self::deserialize(&label.details).map_err(|error| {
            let message = format!("the snapshot's record cannot be read: {error}");
            Error::new(Code::Internal, message, "take another")
        })
    }
}

pub(super) fn snapshot_label(name: Option<String>, sandbox: &E2bSandbox) -> Result<Label, Error> {
    let name = name.unwrap_or_default();
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:/".contains(c);
    if name.len() > MAX_NAME_BYTES || !name.chars().all(is_allowed) {
        return Err(Error::invalid(
            format!("{} cannot be a snapshot's name", quoted(&name)),
            format!("use at most {MAX_NAME_BYTES} letters, digits and -_.:/"),
        ));
    }
    let settings = SnapshotSettings {
        profile: Some(sandbox.session.info.profile.clone()),
        details: sandbox.details.clone(),
    };
    Ok(Label {
        protocol: PROTOCOL_NAME.into(),
        name,
        details: json!(settings),
    })
}

pub(super) fn snapshot_name(snapshot: &Snapshot) -> Option<&String> {
    let label = snapshot.label.as_ref()?;
    (!label.name.is_empty()).then_some(&label.name)
}

/// The tenant's snapshot with this id, or else its newest with this name. This blocks.
pub(super) fn find_snapshot(
    service: &Service,
    who: &Token,
    name: &str,
) -> Result<Option<Snapshot>, Error> {
    let has_name = |snapshot: &Snapshot| snapshot_name(snapshot).is_some_and(|own| own == name);
    let all = service.snapshots().list(who)?;
    let by_id = all.iter().find(|snapshot| snapshot.id == name);
    Ok(by_id
        .or_else(|| all.iter().rfind(|it| has_name(it)))
        .cloned())
}
