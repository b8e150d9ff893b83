#!lua flags=no-cluster,allow-oom
-- Deletes handled messages of one claim, and releases the next message of each of their lanes.
--include queue claims

local queue, claim = open_queue(ARGS.queue), ARGS.claim
if not is_open(queue, claim) then return end

local stream, has_advanced = stream_of(queue, claim), false
-- No ownership check is needed here: while a claim is open, its entries are its own or are gone.
if #ARGS.unkeyed > 0 then delete(stream, unpack(ARGS.unkeyed)) end
for _, keyed in ipairs(ARGS.keyed) do
  local id, lane = unpack(keyed)
  if holds(queue, claim, id) then
    has_advanced = advance_lane(queue, lane) or has_advanced
    delete(stream, id)
  end
end
close_if_empty(queue, claim)
if has_advanced then notify(queue) end
