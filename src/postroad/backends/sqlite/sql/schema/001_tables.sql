-- Format version 1. The file may also hold the user's own tables. So every name has Postroad's
-- prefix, and the version is kept in a table instead of PRAGMA user_version.
-- Times are seconds since the epoch.

CREATE TABLE postroad_queues (
    name    TEXT PRIMARY KEY,
    spec    TEXT NOT NULL,
    ordered INTEGER NOT NULL,
    -- The last seq that a new subscription has copied from the log. NULL when it is not copying.
    copied  INTEGER
) WITHOUT ROWID;

CREATE TABLE postroad_events (
    name TEXT PRIMARY KEY,
    spec TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE postroad_subscriptions (
    event TEXT NOT NULL,
    queue TEXT NOT NULL,
    PRIMARY KEY (event, queue)
) WITHOUT ROWID;

CREATE TABLE postroad_consumers (
    id         INTEGER NOT NULL,
    queue      TEXT NOT NULL,
    expires_at REAL NOT NULL,
    PRIMARY KEY (id, queue)
) WITHOUT ROWID;

CREATE TABLE postroad_messages (
    seq          INTEGER PRIMARY KEY,
    queue        TEXT NOT NULL,
    -- 0 is ready, and may be claimed from the time in due.
    -- 1 is leased until the time in due.
    -- 2 is parked behind an earlier message of its lane.
    state        INTEGER NOT NULL DEFAULT 0,
    due          REAL NOT NULL,
    -- A token that changes with each claim, so that a former holder cannot settle the message.
    lease        INTEGER,
    -- The message's key, if the queue is ordered. Messages of one lane run one at a time, in order.
    lane         TEXT,
    attempt      INTEGER NOT NULL DEFAULT 1,
    crashes      INTEGER NOT NULL DEFAULT 0,
    redelivered  INTEGER NOT NULL DEFAULT 0,
    id           TEXT NOT NULL,
    name         TEXT NOT NULL,
    key          TEXT,
    tid          TEXT NOT NULL,
    parent_id    TEXT,
    published_at REAL NOT NULL,
    headers      TEXT,
    body         BLOB NOT NULL
);
CREATE INDEX postroad_messages_due ON postroad_messages (queue, state, due);
CREATE INDEX postroad_messages_lane ON postroad_messages (queue, lane) WHERE lane IS NOT NULL;

-- These two triggers implement key order. They keep every row of a lane parked, except the first.
CREATE TRIGGER postroad_park AFTER INSERT ON postroad_messages
WHEN new.lane IS NOT NULL AND EXISTS (
    SELECT 1 FROM postroad_messages WHERE queue = new.queue AND lane = new.lane AND seq < new.seq
)
BEGIN
    UPDATE postroad_messages SET state = 2 WHERE seq = new.seq;
END;

CREATE TRIGGER postroad_wake AFTER DELETE ON postroad_messages
WHEN old.lane IS NOT NULL AND old.state <> 2
BEGIN
    UPDATE postroad_messages SET state = 0
    WHERE seq = (SELECT min(seq) FROM postroad_messages WHERE queue = old.queue AND lane = old.lane);
END;

-- The log, dead letters and outbox use AUTOINCREMENT. Readers page through them by seq, and would
-- skip a row that reused an old number.
CREATE TABLE postroad_log (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    expires_at   REAL NOT NULL,
    id           TEXT NOT NULL,
    name         TEXT NOT NULL,
    key          TEXT,
    tid          TEXT NOT NULL,
    parent_id    TEXT,
    published_at REAL NOT NULL,
    headers      TEXT,
    body         BLOB NOT NULL
);
CREATE INDEX postroad_log_expiry ON postroad_log (expires_at);

CREATE TABLE postroad_dead (
    seq          INTEGER PRIMARY KEY AUTOINCREMENT,
    queue        TEXT NOT NULL,
    error        TEXT NOT NULL,
    traceback    TEXT NOT NULL,
    attempts     INTEGER NOT NULL,
    failed_at    REAL NOT NULL,
    id           TEXT NOT NULL,
    name         TEXT NOT NULL,
    key          TEXT,
    tid          TEXT NOT NULL,
    parent_id    TEXT,
    published_at REAL NOT NULL,
    headers      TEXT,
    body         BLOB NOT NULL
);
CREATE INDEX postroad_dead_queue ON postroad_dead (queue);

-- The store.
CREATE TABLE postroad_locks (
    name       TEXT PRIMARY KEY,
    owner      TEXT NOT NULL,
    expires_at REAL NOT NULL
) WITHOUT ROWID;

-- Dedup records. Each names work that has been done and must not run again.
CREATE TABLE postroad_done (
    name       TEXT PRIMARY KEY,
    -- Identifies the attempt that wrote this record in a user's transaction. Otherwise NULL.
    token      TEXT,
    expires_at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX postroad_done_expiry ON postroad_done (expires_at);

CREATE TABLE postroad_rates (
    name    TEXT PRIMARY KEY,
    next_at REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE postroad_marks (
    kind       TEXT NOT NULL,
    name       TEXT NOT NULL,
    value      TEXT NOT NULL,
    expires_at REAL,
    PRIMARY KEY (kind, name)
) WITHOUT ROWID;

CREATE TABLE postroad_outbox (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    backend TEXT NOT NULL,
    content BLOB NOT NULL
);
CREATE INDEX postroad_outbox_backend ON postroad_outbox (backend);

CREATE TABLE postroad_history (
    seq        INTEGER PRIMARY KEY,
    expires_at REAL NOT NULL,
    -- A JSON array. It is used to find this page's rows in the next table when the page expires.
    labels     TEXT NOT NULL,
    content    TEXT NOT NULL
);
CREATE INDEX postroad_history_expiry ON postroad_history (expires_at);

CREATE TABLE postroad_history_labels (
    label TEXT NOT NULL,
    page  INTEGER NOT NULL,
    PRIMARY KEY (label, page)
) WITHOUT ROWID;
