#!lua flags=no-cluster,allow-oom
-- Deletes a page of the messages that wait for their tenant's turn. Returns the stream's last id
-- from when the purge began, the id that this page reached, and how many messages were deleted.
--include queue page turns

local queue, reached, deleted = open_queue(ARGS.queue), false, 0
local last = ARGS.last or last_id(queue.filed)
for _, entry in ipairs(read_page(queue.filed, ARGS.after, last)) do
  reached = entry[1]
  if not is_held(queue.filed, reached) then
    local tenant = entry[2][10]
    advance_lane(queue, to_message(entry).lane)
    call('LREM', queue.tenant .. tenant, 1, reached)
    forget_if_empty(queue, tenant)
    deleted = deleted + call('XDEL', queue.filed, reached)
  end
end
return {last, reached, deleted}
