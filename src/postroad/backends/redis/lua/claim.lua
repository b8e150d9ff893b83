#!lua flags=no-cluster,allow-oom
-- Takes messages under a lease. With `ack_first`, it deletes them at once instead. Returns the
-- queue's times (see queue_times) and the claims that were made. Each claim is its name and a flat
-- list with five values for each message: id, meta, body, lane and marks.
--
-- With `by_tenant`, it takes only filed messages. Without, it takes those too, since a sender may
-- have `tenant` while the worker does not.
--include queue backlog claims turns

local MAX_RECLAIMS = 10
local queue = open_queue(ARGS.queue)
local count, bytes = math.min(ARGS.count, STEP_ENTRIES), math.min(ARGS.bytes, STEP_BYTES)

local function reclaim()
  local ended = call('ZRANGE', queue.leases, 0, NOW, 'BYSCORE', 'LIMIT', 0, MAX_RECLAIMS)
  for _, claim in ipairs(ended) do
    release_claim(queue, claim, 1)
  end
end

-- Moves delayed messages that have become due to the back of the queue.
local function promote_due()
  local bytes_left, most = STEP_BYTES, ARGS.by_tenant and STEP_ENTRIES or count
  for _, id in ipairs(call('ZRANGE', queue.due, 0, NOW, 'BYSCORE', 'LIMIT', 0, most)) do
    local message = find(queue.delayed, id)
    if message then
      append(queue.back, message)
      bytes_left = bytes_left - #message.body
    end
    call('ZREM', queue.due, id)
    call('XDEL', queue.delayed, id)
    if bytes_left <= 0 then break end
  end
end

local function add(taken, entry)
  local message, n = to_message(entry), #taken
  taken[n + 1], taken[n + 2], taken[n + 3] = entry[1], message.meta, message.body
  taken[n + 4], taken[n + 5] = message.lane, message.marks
  count, bytes = count - 1, bytes - #message.body
end

local function take_in_turn(claim)
  local taken = {}
  if count <= 0 or bytes <= 0 or call('EXISTS', queue.tenants) == 0 then return taken end
  local tenants = next_tenants(queue, count, ARGS.skip_tenants)
  if #tenants == 0 then return taken end
  call('ZADD', queue.leases, NOW + ARGS.lease + 1, claim)
  claim_in_turn(queue, claim, tenants, ARGS.per_tenant or count, function(entry)
    add(taken, entry)
    return count > 0 and bytes > 0
  end)
  return taken
end

local function take(stream, claim)
  local taken, unread = {}, count_entries(stream)
  while unread > 0 and count > 0 and bytes > 0 do
    local step = math.min(count, math.ceil(bytes / largest_body(queue)))
    local read = call('XREADGROUP', 'GROUP', GROUP, claim, 'COUNT', step, 'STREAMS', stream, '>')
    -- Even an empty read creates a consumer. The lease makes sure that it is cleaned up.
    call('ZADD', queue.leases, NOW + ARGS.lease + 1, claim)
    if not read then break end
    for _, entry in ipairs(read[1][2]) do add(taken, entry) end
    unread = unread - #read[1][2]
  end
  return taken
end

local function ack_at_once(stream, claim, taken)
  for n = 1, #taken, 5 do
    advance_lane(queue, taken[n + 3])
    delete(stream, taken[n])
  end
  close_if_empty(queue, claim)
end

if not queue_times(queue) then return {false, {}} end
if ARGS.may_reclaim then reclaim() end
promote_due()

local claims = {}
for _, claim in ipairs(ARGS.claims) do
  local stream = stream_of(queue, claim)
  local taken = stream == queue.filed and take_in_turn(claim) or take(stream, claim)
  if #taken > 0 then
    if ARGS.ack_first then ack_at_once(stream, claim, taken) end
    claims[#claims + 1] = {claim, taken}
  end
end

local times = queue_times(queue)
-- The queue is empty, so forget the size of its largest body.
if not (times[1] or times[2] or times[3] > 0) then call('HDEL', queue.settings, 'largest') end
return {times, claims}
