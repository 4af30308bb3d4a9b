-- Times are milliseconds since 1970.

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    role TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER,
    revoked INTEGER,
    -- JSON: the sources that it may claim. Null for any.
    sources TEXT
) STRICT;

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    profile TEXT NOT NULL,
    -- JSON: the limits that its creator lowered.
    limits TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    idle_ms INTEGER NOT NULL,
    -- JSON: what a borrowed protocol knows it by.
    label TEXT NOT NULL
) STRICT;

-- Runs as a borrowed protocol lists them. They go with their sandbox.
CREATE TABLE history (
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    number INTEGER NOT NULL,
    run TEXT NOT NULL UNIQUE,
    -- JSON.
    entry TEXT NOT NULL,
    UNIQUE (sandbox, kind, number)
) STRICT;

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created INTEGER NOT NULL
) STRICT;

CREATE TABLE runs (
    id TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    sandbox TEXT,
    source TEXT,
    started INTEGER NOT NULL,
    -- The rest is null until the run ends.
    ended INTEGER,
    -- Or an error's code.
    outcome TEXT,
    exit_code INTEGER,
    bytes INTEGER,
    -- JSON: a result, or an error. A large result is in the file results/ID instead.
    answer TEXT
) STRICT;
CREATE INDEX runs_by_tenant ON runs (tenant, ended, bytes);

CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    run TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    -- The id of the token that asked.
    token TEXT NOT NULL,
    status TEXT NOT NULL,
    -- 1 once its run has started, or never will.
    settled INTEGER NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    decided INTEGER,
    decided_by TEXT,
    note TEXT,
    -- A salted digest of its profile, values of variables included.
    binding TEXT NOT NULL,
    -- JSON: what the person is shown beside the request.
    question TEXT NOT NULL,
    -- JSON. A large one is dropped once it is settled.
    request TEXT
) STRICT;
CREATE INDEX approvals_by_state ON approvals (settled, tenant, created);

CREATE TABLE audit (
    seq INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    event TEXT NOT NULL,
    tenant TEXT,
    token TEXT,
    details TEXT NOT NULL,
    hash TEXT NOT NULL
) STRICT;
CREATE TRIGGER audit_is_never_changed BEFORE UPDATE ON audit
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_is_never_cut BEFORE DELETE ON audit
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

-- The config that was last in force, to tell what the next one changes.
CREATE TABLE settings (
    key TEXT PRIMARY KEY,
    -- JSON. For a secret, a salted digest.
    value TEXT NOT NULL
) STRICT;
