-- In the first release, senders and workers both declare a queue by replacing its row, so a sender
-- with old code could turn a subscription's key order off. Only an UPDATE may do that. This
-- trigger ignores a replacement that would, but still stores any events that it adds.
CREATE TRIGGER postroad_keep_order BEFORE INSERT ON postroad_queues
WHEN NOT new.ordered AND json_array_length(new.spec, '$.events') > 0 AND EXISTS (
    SELECT 1 FROM postroad_queues WHERE name = new.name AND ordered AND copied IS NULL
)
BEGIN
    UPDATE postroad_queues
    SET spec = json_set(spec, '$.events', json(json_extract(new.spec, '$.events')))
    WHERE name = new.name
      AND json_array_length(new.spec, '$.events') > json_array_length(spec, '$.events');
    SELECT RAISE(IGNORE);
END;
