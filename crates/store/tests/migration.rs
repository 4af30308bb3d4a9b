//! A SQLite database of an earlier schema opens whole.

use std::path::Path;
use std::thread;

use rusqlite::Connection;
use rusqlite::types::Value;
use shutfast_api::Time;
use shutfast_store::{SandboxState, ServerId, StopReason, Store, digest};
use tempfile::TempDir;

const SCHEMA_1: &str = include_str!("../src/migrations/1.sql");
const ONE_OF_EVERYTHING: &str = r#"
    INSERT INTO tokens VALUES ('tok_1', 'hash', 'acme', 'run', 1, NULL, NULL, NULL);
    INSERT INTO sandboxes VALUES ('sbx_1', 'acme', 'default', '{"pids":50}', 1, 2, 3000, 'null');
    INSERT INTO history VALUES ('sbx_1', 'shell', 1, 'run_1', '{}');
    INSERT INTO snapshots VALUES ('snap_1', 'acme', 'sbx_1', 10, 1);
    INSERT INTO runs VALUES ('run_1', 'acme', 'sbx_1', NULL, 1, 2, 'exited', 0, 2, '{}');
    INSERT INTO approvals VALUES
        ('apr_1', 'run_2', 'acme', 'tok_1', 'pending', 0, 1, 2, NULL, NULL, NULL, 'b', '{}', '{}');
    INSERT INTO audit VALUES (1, 1, 'server_started', NULL, NULL, '{}', 'hash');
    INSERT INTO settings VALUES ('key', '1');
"#;
const SCHEMA_1_QUERIES: [&str; 8] = [
    "SELECT * FROM tokens",
    "SELECT id, tenant, profile, limits, created, expires, idle_ms, label FROM sandboxes",
    "SELECT * FROM history",
    "SELECT id, tenant, sandbox, bytes, created FROM snapshots",
    "SELECT id, tenant, sandbox, source, started, ended, outcome, exit_code, bytes, answer FROM runs",
    "SELECT * FROM approvals",
    "SELECT * FROM audit",
    "SELECT * FROM settings",
];

fn connect(state: &Path) -> Connection {
    Connection::open(state.join("shutfast.db")).unwrap()
}

fn folder_of_schema_1() -> TempDir {
    let state = tempfile::tempdir().unwrap();
    let database = connect(state.path());
    database
        .pragma_update(None, "auto_vacuum", "INCREMENTAL")
        .unwrap();
    database.pragma_update(None, "journal_mode", "WAL").unwrap();
    database.execute_batch(SCHEMA_1).unwrap();
    database.execute_batch(ONE_OF_EVERYTHING).unwrap();
    database.pragma_update(None, "user_version", 1).unwrap();
    state
}

fn values_of_schema_1(state: &Path) -> Vec<Vec<Value>> {
    let database = connect(state);
    let read = |sql: &&str| {
        database.query_row(sql, [], |row| {
            (0..row.as_ref().column_count())
                .map(|column| row.get(column))
                .collect()
        })
    };
    SCHEMA_1_QUERIES
        .iter()
        .map(|sql| read(sql).unwrap())
        .collect()
}

fn version(state: &Path) -> u32 {
    connect(state)
        .pragma_query_value(None, "user_version", |row| row.get(0))
        .unwrap()
}

#[test]
fn the_released_schema_is_never_edited() {
    assert_eq!(
        digest(SCHEMA_1),
        "5bb5c59a6c92cb65cd842a47131774aa9e537fdacde7ff971d64cc1b06882b94"
    );
}

#[test]
fn every_value_of_schema_1_is_kept() {
    let state = folder_of_schema_1();
    let before = values_of_schema_1(state.path());
    Store::open(state.path())
        .unwrap()
        .check_integrity()
        .unwrap();
    assert_eq!(version(state.path()), 2);
    assert_eq!(values_of_schema_1(state.path()), before);
}

#[test]
fn a_sandbox_of_schema_1_is_stopped_and_has_no_owner_until_it_is_taken_over() {
    let state = folder_of_schema_1();
    let store = Store::open(state.path()).unwrap();
    let sandbox = store.sandboxes().unwrap().remove(0);
    assert_eq!(
        sandbox.state,
        SandboxState::Stopped(StopReason::ServerStopped)
    );
    assert_eq!(sandbox.owner, None);
    assert_eq!(sandbox.lifetime.expires, Time(2));

    let server = ServerId::random().unwrap();
    let start = || store.set_sandbox_state("sbx_1", &server, SandboxState::Starting, None);
    assert!(start().is_err());
    store.take_over_sandboxes(&server).unwrap();
    start().unwrap();
}

#[test]
fn an_unreadable_row_does_not_stop_the_migration() {
    let state = folder_of_schema_1();
    let damaged =
        "INSERT INTO sandboxes VALUES ('sbx_2', CAST(x'ff' AS TEXT), '', '{', 1, 2, -1, '')";
    connect(state.path()).execute_batch(damaged).unwrap();
    let store = Store::open(state.path()).unwrap();
    assert_eq!(store.sandboxes().unwrap().len(), 1);
    assert!(store.ids_with_files().unwrap().unwrap().contains("sbx_2"));
}

#[test]
fn several_may_migrate_at_once() {
    let state = folder_of_schema_1();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(
                    Store::open(state.path())
                        .unwrap()
                        .sandboxes()
                        .unwrap()
                        .len(),
                    1
                )
            });
        }
    });
    assert_eq!(version(state.path()), 2);
}
