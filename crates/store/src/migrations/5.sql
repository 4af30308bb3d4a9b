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
-- The two events of every run are left out, so that a run pays nothing for this.
CREATE INDEX audit_by_event ON audit (event) WHERE event NOT IN ('run_started', 'run_finished');
