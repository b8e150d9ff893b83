#!lua flags=no-cluster,allow-oom
-- Deletes a page of the waiting messages in one of a queue's streams. Returns the stream's last id
-- from when the purge began, and how many messages were deleted.
--include queue backlog page

local queue, part = open_queue(ARGS.queue), ARGS.part
local stream = queue[part]
local last = ARGS.last or last_id(stream)
local is_ready_stream = part == 'front' or part == 'back'
local last_read = is_ready_stream and ({count_entries(stream)})[3] or '0-0'

local entries = read_page(stream, last_read, last)
for _, entry in ipairs(entries) do
  local id, lane = entry[1], to_message(entry).lane
  if part == 'parked' then
    call('LREM', queue.lane .. lane, 1, id)
  else
    advance_lane(queue, lane)
  end
  if part == 'delayed' then call('ZREM', queue.due, id) end
  call('XDEL', stream, id)
end
return {last, #entries}
