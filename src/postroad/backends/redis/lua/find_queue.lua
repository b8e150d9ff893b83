#!lua flags=no-cluster,no-writes
-- Returns a queue's stored spec, if it has one.
--include queue catalog

return call('HGET', QUEUES, ARGS.queue)
