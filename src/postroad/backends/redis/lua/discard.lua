#!lua flags=no-cluster,allow-oom
-- Deletes dead letters. Returns how many were still there.
--include queue page dead_index

local queue, deleted = open_queue(ARGS.queue), 0
for _, id in ipairs(ARGS.ids) do
  local entry = call('XRANGE', queue.dead, id, id)[1]
  if entry then
    delete_letter(queue, entry)
    deleted = deleted + 1
  end
end
return deleted
