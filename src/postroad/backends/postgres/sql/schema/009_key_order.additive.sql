-- In the first release, senders and workers both call declare_queues, so a sender with old code
-- could turn a subscription's key order off. Only a call of declare_for_worker may do that.
CREATE FUNCTION postroad.keep_order() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('postroad.by_worker', true) IS DISTINCT FROM 'on' THEN
        NEW.ordered := true;
        NEW.spec := jsonb_set(NEW.spec::jsonb, '{ordered}', 'true');
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER keep_order BEFORE UPDATE ON postroad.queues FOR EACH ROW
WHEN (OLD.ordered AND NOT NEW.ordered AND NEW.spec::jsonb -> 'events' <> '[]')
EXECUTE FUNCTION postroad.keep_order();

CREATE FUNCTION postroad.declare_for_worker(declared jsonb) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('postroad.by_worker', 'on', true);
    RETURN postroad.declare_queues(declared);
END $$;

-- For a subscription that becomes ordered, this puts a batch of its waiting events in lanes.
-- Returns the seq to continue after, which is the given one if no rows are left.
CREATE FUNCTION postroad.order_backlog(request jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    after_seq bigint := request -> 'after';
    seqs bigint[];
BEGIN
    PERFORM postroad.lock_lanes(request ->> 'queue');
    SELECT coalesce(max(seq), after_seq), array_agg(seq) FILTER (WHERE queue = request ->> 'queue')
    INTO after_seq, seqs
    FROM (SELECT seq, queue FROM postroad.messages WHERE seq > after_seq ORDER BY seq LIMIT 5000)
         AS batch;
    -- "lease IS NULL" leaves out running messages. A condition on the state would do that too, but
    -- could make the planner choose another index than the one on seq.
    UPDATE postroad.messages SET lane = key
    WHERE seq = ANY (seqs) AND lease IS NULL AND lane IS NULL AND key IS NOT NULL;
    RETURN after_seq;
END $$;
