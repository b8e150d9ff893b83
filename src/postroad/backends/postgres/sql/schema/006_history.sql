CREATE TABLE postroad.history (
    seq        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    expires_at float8 NOT NULL,
    labels     text[] COLLATE "C" NOT NULL,
    content    text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
-- Compressing would cost more time than the rest of a write.
ALTER TABLE postroad.history ALTER labels SET STORAGE EXTERNAL, ALTER content SET STORAGE EXTERNAL;
CREATE INDEX history_labels ON postroad.history USING gin (labels);
CREATE INDEX history_expiry ON postroad.history (expires_at);

CREATE FUNCTION postroad.add_history(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    INSERT INTO postroad.history (expires_at, labels, content)
    VALUES (postroad.now() + (request -> 'keep')::float8,
            ARRAY(SELECT jsonb_array_elements_text(request -> 'labels')), request ->> 'content');
END $$;

-- Deletes a batch of expired pages. Returns whether there may be more.
CREATE FUNCTION postroad.tidy_history(jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    tidied_at float8 := postroad.now();
BEGIN
    DELETE FROM postroad.history WHERE seq = ANY (ARRAY(
        SELECT seq FROM postroad.history WHERE expires_at <= tidied_at
        LIMIT 200 FOR UPDATE SKIP LOCKED));
    RETURN FOUND;
END $$;
