#!lua flags=no-cluster,allow-oom
-- Deletes handled messages of one claim, and releases the next message of each of their lanes.
--include queue claims

local queue, claim = open_queue(ARGS.queue), ARGS.claim
if not is_open(queue, claim) then return end

-- Messages without a key need no ownership check: while a claim is open, its entries are its own or
-- are gone.
local acked, unparked = ARGS.unkeyed, {}

-- `lanes` has the lane of each keyed message, by its id. An ack may be repeated, so only a message
-- that the claim still holds advances its lane.
local function advance_lanes()
  for _, held in ipairs(pending(queue, claim, '-', '+', STEP_ENTRIES)) do
    local id = held[1]
    if ARGS.lanes[id] then
      unparked[#unparked + 1] = unpark_next(queue, ARGS.lanes[id])
      acked[#acked + 1] = id
    end
  end
end

-- Even if one lane fails, the messages of those that have advanced must be deleted.
local is_ok, failure = true, nil
if next(ARGS.lanes) then is_ok, failure = pcall(advance_lanes) end
if #acked > 0 then delete(stream_of(queue, claim), unpack(acked)) end
if #unparked > 0 then
  call('XDEL', queue.parked, unpack(unparked))
  notify(queue)
end
close_if_empty(queue, claim)
if not is_ok then return redis.error_reply(failure) end
