-- Named values that are changed by compare-and-set.
CREATE TABLE postroad_records (
    name       TEXT PRIMARY KEY NOT NULL,
    version    INTEGER NOT NULL,
    app        TEXT NOT NULL,
    queue      TEXT NOT NULL,
    expires_at REAL,
    due        REAL,
    value      BLOB NOT NULL
);
CREATE INDEX postroad_records_expiry ON postroad_records (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX postroad_records_due ON postroad_records (app, due) WHERE due IS NOT NULL;
CREATE INDEX postroad_records_queue ON postroad_records (queue, name) WHERE expires_at IS NULL;
