-- For finding dead letters by id or key. While these are built, no dead letter can be written. An
-- operator with very many can build them beforehand, with CREATE INDEX CONCURRENTLY.
CREATE INDEX IF NOT EXISTS dead_id ON postroad.dead (id COLLATE "C");
CREATE INDEX IF NOT EXISTS dead_key ON postroad.dead (key COLLATE "C", queue, seq)
WHERE key IS NOT NULL;
