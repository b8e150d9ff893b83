#!lua flags=no-cluster,allow-oom
-- Returns the times of each queue (see queue_times). The script only reads, but it is not flagged
-- no-writes, so that a primary that has become a replica refuses it and the worker reconnects.
--include queue backlog catalog

local times = {}
for n, name in ipairs(ARGS.queues) do times[n] = queue_times(open_queue(name)) end
return times
