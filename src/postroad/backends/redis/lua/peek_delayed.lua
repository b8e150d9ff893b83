#!lua flags=no-cluster,no-writes
-- Reads the next page of the delayed messages that are due already if `is_due`, and otherwise of
-- the others. The page starts at the due time `start`, after the `skip` messages of that time that
-- earlier pages had. Returns those two values for the next page, or false if this one is empty,
-- and the meta, body, marks and due time of each message that is wanted.
--include queue lookup

local queue, start, skip = open_queue(ARGS.queue), ARGS.start, ARGS.skip
if not ARGS.is_due and start <= NOW then start, skip = NOW + 1, 0 end
local found = call('ZRANGE', queue.due, start, ARGS.is_due and NOW or '+inf',
  'BYSCORE', 'LIMIT', skip, STEP_ENTRIES, 'WITHSCORES')

local messages, bytes = {}, 0
for n = 1, #found, 2 do
  local message, due = find(queue.delayed, found[n]), tonumber(found[n + 1])
  start, skip = due, due == start and skip + 1 or 1
  if message and is_wanted(message.meta) then
    messages[#messages + 1] = {message.meta, message.body, message.marks, due}
  end
  bytes = bytes + (message and #message.body or 0)
  if bytes >= STEP_BYTES then break end
end
return {#found > 0 and {start, skip}, messages}
