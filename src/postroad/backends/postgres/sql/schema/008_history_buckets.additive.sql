-- Vacuum never removes a key from a GIN index, and most labels are ids that are used once. So an
-- index of labels grows for ever. This step hashes each label into one of a fixed number of
-- buckets, and indexes those. Existing pages get the bucket -1, which every search reads.
ALTER TABLE postroad.history ADD buckets integer[] NOT NULL DEFAULT '{-1}';
ALTER TABLE postroad.history ALTER buckets SET STORAGE EXTERNAL;
DROP INDEX postroad.history_labels;
CREATE INDEX history_buckets ON postroad.history USING gin (buckets);

CREATE OR REPLACE FUNCTION postroad.add_history(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    INSERT INTO postroad.history (expires_at, labels, buckets, content)
    SELECT postroad.now() + (request -> 'keep')::float8, coalesce(array_agg(label), '{}'),
           coalesce(array_agg(hashtext(label) & 262143), '{}'), request ->> 'content'
    FROM jsonb_array_elements_text(request -> 'labels') AS label;
END $$;
