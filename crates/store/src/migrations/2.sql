-- starting, running, paused or stopped. A sandbox that has been removed has no row.
ALTER TABLE sandboxes ADD COLUMN state TEXT NOT NULL DEFAULT 'stopped';
-- Null unless it is stopped.
ALTER TABLE sandboxes ADD COLUMN stop_reason TEXT;
-- The id of the server that may change it. Null until a server takes over a row of schema 1.
ALTER TABLE sandboxes ADD COLUMN owner TEXT;
-- The image that it keeps for life, and the back end that holds that. Both are null if it follows its profile.
ALTER TABLE sandboxes ADD COLUMN image TEXT;
ALTER TABLE sandboxes ADD COLUMN backend TEXT;
-- What happens at `expires`, unless it is paused: remove, pause or pause_files.
ALTER TABLE sandboxes ADD COLUMN on_expiry TEXT NOT NULL DEFAULT 'remove';
ALTER TABLE sandboxes ADD COLUMN resume_on_use INTEGER NOT NULL DEFAULT 0;
-- Null unless it is paused, with or without its processes. It is then the life that a resume gives back.
ALTER TABLE sandboxes ADD COLUMN paused_with_ms INTEGER;
-- JSON: what it has given up of its profile's allow-list. Null if it has given up nothing.
ALTER TABLE sandboxes ADD COLUMN network TEXT;
-- JSON: the layers, archive and image that its folders lie on or were copied from. Null if it has none.
ALTER TABLE sandboxes ADD COLUMN files TEXT;
-- JSON: its layers, archive and image. Null for one of schema 1, which is the archive that has its id.
ALTER TABLE snapshots ADD COLUMN files TEXT;
-- JSON: what a compatibility protocol knows it by. Null if it was taken through /v1.
ALTER TABLE snapshots ADD COLUMN label TEXT;

UPDATE sandboxes SET stop_reason = 'server_stopped';

-- A template is a name that has builds. A build that has a tag keeps a snapshot.
CREATE TABLE template_builds (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    template TEXT NOT NULL,
    -- waiting, building, ready or error.
    status TEXT NOT NULL,
    created INTEGER NOT NULL,
    snapshot TEXT,
    -- JSON: what its sandboxes are made with, apart from the snapshot.
    settings TEXT NOT NULL,
    -- JSON. Null unless it failed.
    failure TEXT
) STRICT;
CREATE INDEX template_builds_by_name ON template_builds (tenant, template);
CREATE TABLE template_tags (
    tenant TEXT NOT NULL,
    template TEXT NOT NULL,
    tag TEXT NOT NULL,
    build TEXT NOT NULL,
    created INTEGER NOT NULL,
    PRIMARY KEY (tenant, template, tag)
) STRICT;
CREATE TABLE template_logs (
    build TEXT NOT NULL,
    -- JSON.
    entry TEXT NOT NULL
) STRICT;
CREATE INDEX template_logs_by_build ON template_logs (build);

-- 1 while the run's caller has yet to ask for its answer. Such answers are the last to give up their room.
ALTER TABLE runs ADD COLUMN unread INTEGER NOT NULL DEFAULT 0;
-- The id of the token that asked for the run, and the run's profile.
ALTER TABLE runs ADD COLUMN token TEXT;
ALTER TABLE runs ADD COLUMN profile TEXT;
-- A language, `command` or `message`. It and the next three are null unless the run's code is kept.
ALTER TABLE runs ADD COLUMN code_kind TEXT;
ALTER TABLE runs ADD COLUMN code_is_cut INTEGER;
ALTER TABLE runs ADD COLUMN code_arguments TEXT;
ALTER TABLE runs ADD COLUMN code TEXT;
ALTER TABLE runs ADD COLUMN code_bytes INTEGER NOT NULL DEFAULT 0;

DROP INDEX runs_by_tenant;
CREATE INDEX runs_by_tenant ON runs (tenant, unread, ended, bytes, code_bytes);
-- It has every column that a search or a chart looks at, so that neither reads the results.
CREATE INDEX runs_by_start ON runs (started, tenant, sandbox, outcome, exit_code, ended);

-- An audit entry can be deleted only while the newest entry records that it is being trimmed.
DROP TRIGGER audit_is_never_cut;
CREATE TRIGGER audit_is_never_cut BEFORE DELETE ON audit
WHEN NOT EXISTS (
    SELECT 1 FROM audit WHERE seq = (SELECT max(seq) FROM audit)
    AND event = 'audit_trimmed' AND old.seq <= json_extract(details, '$.through')
)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE INDEX audit_trims ON audit (seq) WHERE event = 'audit_trimmed';
-- The two events of every run are left out, so that a run pays nothing for this.
CREATE INDEX audit_by_event ON audit (event) WHERE event NOT IN ('run_started', 'run_finished');
