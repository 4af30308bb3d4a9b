-- 1 while the run's caller has yet to ask for its answer. Such answers are the last to give up their room.
ALTER TABLE runs ADD COLUMN unread INTEGER NOT NULL DEFAULT 0;
DROP INDEX runs_by_tenant;
CREATE INDEX runs_by_tenant ON runs (tenant, unread, ended, bytes);
