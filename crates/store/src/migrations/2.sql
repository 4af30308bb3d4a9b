-- starting, running, paused or stopped. A sandbox that has been removed has no row.
ALTER TABLE sandboxes ADD COLUMN state TEXT NOT NULL DEFAULT 'stopped';
-- Null unless it is stopped.
ALTER TABLE sandboxes ADD COLUMN stop_reason TEXT;
-- The id of the server that may change it. Null until a server takes over a row of schema 1.
ALTER TABLE sandboxes ADD COLUMN owner TEXT;

UPDATE sandboxes SET stop_reason = 'server_stopped';

-- 1 while the run's caller has yet to ask for its answer. Such answers are the last to give up their room.
ALTER TABLE runs ADD COLUMN unread INTEGER NOT NULL DEFAULT 0;
DROP INDEX runs_by_tenant;
CREATE INDEX runs_by_tenant ON runs (tenant, unread, ended, bytes);
