-- starting, running, paused or stopped. A sandbox that has been removed has no row.
ALTER TABLE sandboxes ADD COLUMN state TEXT NOT NULL DEFAULT 'stopped';
-- Null unless it is stopped.
ALTER TABLE sandboxes ADD COLUMN stop_reason TEXT;
-- The id of the server that may change it. Null until a server takes over a row of schema 1.
ALTER TABLE sandboxes ADD COLUMN owner TEXT;

UPDATE sandboxes SET stop_reason = 'server_stopped';
