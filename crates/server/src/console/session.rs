//! The console's sessions, which are kept in memory. A session stands for a token, which is looked up
//! again at every request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, header};
use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_store::{digest, new_id};

use crate::app::App;

pub(super) const COOKIE_NAME: &str = "shutfast_console";
pub(super) const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS_PER_TOKEN: usize = 32;

/// The state of the console's router.
pub(super) struct ConsoleState {
    pub app: Arc<App>,
    pub sessions: SessionTable,
}

/// Every session, by its key.
#[derive(Default)]
pub(super) struct SessionTable(Mutex<HashMap<String, ConsoleSession>>);

#[derive(Clone)]
pub(super) struct ConsoleSession {
    /// The digest of the cookie's value.
    pub key: String,
    pub token_id: String,
    pub csrf_secret: String,
    began: Instant,
}

impl ConsoleSession {
    fn has_expired(&self) -> bool {
        self.began.elapsed() >= SESSION_LIFETIME
    }
}

impl SessionTable {
    /// Starts a session, and returns the cookie's value. A token that is at its limit loses its oldest.
    pub fn begin(&self, token_id: &str) -> Result<String, Error> {
        let cookie = new_secret()?;
        let csrf_secret = new_secret()?;
        let mut sessions = self.0.lock();
        let mut start_times: Vec<_> = sessions
            .values()
            .filter(|session| session.token_id == token_id)
            .map(|session| session.began)
            .collect();
        start_times.sort();
        if let Some(&cutoff) = start_times.iter().rev().nth(MAX_SESSIONS_PER_TOKEN - 1) {
            sessions.retain(|_, session| session.token_id != token_id || session.began > cutoff);
        }
        sessions.retain(|_, session| !session.has_expired());
        let session = ConsoleSession {
            key: digest(&cookie),
            token_id: token_id.into(),
            csrf_secret,
            began: Instant::now(),
        };
        sessions.insert(session.key.clone(), session);
        Ok(cookie)
    }

    /// Returns the first live session that one of the request's cookies names.
    pub fn find(&self, headers: &HeaderMap) -> Option<ConsoleSession> {
        let sessions = self.0.lock();
        for line in headers.get_all(header::COOKIE) {
            let Ok(line) = line.to_str() else { continue };
            for cookie in line.split(';') {
                if let Some((COOKIE_NAME, value)) = cookie.trim().split_once('=')
                    && let Some(session) = sessions.get(&digest(value))
                    && !session.has_expired()
                {
                    return Some(session.clone());
                }
            }
        }
        None
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.lock().contains_key(key)
    }

    pub fn end(&self, key: &str) {
        self.0.lock().remove(key);
    }
}

/// A secret with the randomness of two ids.
fn new_secret() -> Result<String, Error> {
    Ok(digest(new_id("a")? + &new_id("b")?))
}
