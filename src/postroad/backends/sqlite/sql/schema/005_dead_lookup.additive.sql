-- For finding dead letters by id or key. Each index ends with the seq, as all do in SQLite.
CREATE INDEX postroad_dead_id ON postroad_dead (id, queue);
CREATE INDEX postroad_dead_key ON postroad_dead (key, queue) WHERE key IS NOT NULL;
