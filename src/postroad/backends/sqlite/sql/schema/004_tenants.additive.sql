-- A row with a negative due is filed under its tenant: see backends/shared/turns.py.
ALTER TABLE postroad_messages ADD COLUMN tenant TEXT;
CREATE INDEX postroad_messages_filed ON postroad_messages (queue, tenant, due)
WHERE due < 0 AND state = 0;

-- The next claim on a queue starts with the first tenant whose name is not below this one.
CREATE TABLE postroad_turns (
    queue       TEXT PRIMARY KEY,
    next_tenant TEXT NOT NULL
) WITHOUT ROWID;
