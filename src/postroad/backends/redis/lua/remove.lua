#!lua flags=no-cluster,allow-oom
-- Deletes a queue and all that is left in it. Purge it first, because this loops over every busy
-- lane.
--include queue catalog

local queue = open_queue(ARGS.queue)
for _, event in ipairs(call('HKEYS', EVENTS)) do call('SREM', SUBSCRIBERS .. event, queue.name) end
for _, lane in ipairs(call('SMEMBERS', queue.busy)) do call('UNLINK', queue.lane .. lane) end
for _, name in ipairs(call('ZRANGE', queue.tenants, 0, -1)) do
  call('UNLINK', queue.tenant .. name)
end
call('UNLINK', queue.settings, queue.back, queue.front, queue.leases, queue.delayed, queue.due,
  queue.parked, queue.busy, queue.dead, queue.dead_index, queue.filed, queue.tenants)
call('HDEL', QUEUES, queue.name)
notify(queue)
