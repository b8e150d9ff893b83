#!lua flags=no-cluster,allow-oom
-- Returns a page of the names of a queue's records that have no expiry.
--include store records

return call('ZRANGEBYLEX', queue_index(ARGS.queue), '(' .. ARGS.after, '+', 'LIMIT', 0, ARGS.limit)
