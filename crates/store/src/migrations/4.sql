-- An audit entry can be deleted only while the newest entry records that it is being trimmed.
DROP TRIGGER audit_is_never_cut;
CREATE TRIGGER audit_is_never_cut BEFORE DELETE ON audit
WHEN NOT EXISTS (
    SELECT 1 FROM audit WHERE seq = (SELECT max(seq) FROM audit)
    AND event = 'audit_trimmed' AND old.seq <= json_extract(details, '$.through')
)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE INDEX audit_trims ON audit (seq) WHERE event = 'audit_trimmed';
