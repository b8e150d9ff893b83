#!lua flags=no-cluster,no-writes
-- Returns a page of a queue's tenants, each with the number of its filed messages.
--include queue

local queue, found = open_queue(ARGS.queue), {}
local first = ARGS.after and '(' .. ARGS.after or '-'
for n, tenant in ipairs(call('ZRANGEBYLEX', queue.tenants, first, '+', 'LIMIT', 0, STEP_ENTRIES)) do
  found[n] = {tenant, call('LLEN', queue.tenant .. tenant)}
end
return found
