-- A queue's keys, and how a message moves between them.
--
-- A message is always one stream entry. Every move gives it a new id, so an entry is delivered only
-- once, and a former holder's id matches nothing.
--
-- Workers read the two ready streams, `front` and `back`. In an ordered queue, the messages with
-- one key form a lane. Only the first message of a lane can be delivered, and the others are
-- parked.

local GROUP = 'workers'
local READY_STREAMS = {'front', 'back'}
-- The `marks` field of an entry holds its attempt, its crashes, and 1 if it is a redelivery.
local FIRST_ATTEMPT = '1 0 0'
local SMALL_BODY = 4096

local function open_queue(name)
  local root = 'postroad:{' .. name .. '}'
  return {
    name = name,
    settings = root,               -- hash: ordered, declared, largest, history, copied:<topic>,
                                   -- last_tenant
    back = root .. ':back',        -- stream with a group: new messages and retries
    front = root .. ':front',      -- stream with a group: released and unparked messages
    leases = root .. ':leases',    -- sorted set: claims, by when they end
    delayed = root .. ':delayed',  -- stream: messages that are not due yet
    due = root .. ':due',          -- sorted set: ids in `delayed`, by when they are due
    parked = root .. ':parked',    -- stream: messages behind an earlier one of their lane
    busy = root .. ':busy',        -- set: lanes whose first message is under way
    lane = root .. ':lane:',       -- a list per lane: its ids in `parked`
    filed = root .. ':filed',      -- stream with a group: messages filed under their tenants
    tenants = root .. ':tenants',  -- sorted set: the names of tenants whose messages wait
    tenant = root .. ':tenant:',   -- a list per tenant: the ids of those messages in `filed`
    dead = root .. ':dead',        -- stream: dead letters
    dead_index = root .. ':dead:index',  -- sorted set: see dead_index.lua
    -- All databases share one set of Pub/Sub channels, so the name includes the database.
    channel = root .. ':bell:' .. ARGS.database,
  }
end

-- Wakes the queue's consumers. Errors are ignored: a user who may not publish relies on polling.
local function notify(queue)
  redis.pcall('PUBLISH', queue.channel, '')
end

local function to_message(entry)
  local fields = entry[2]
  if fields[1] == 'meta' and fields[5] == 'lane' and fields[7] == 'marks' then
    return {meta = fields[2], body = fields[4], lane = fields[6], marks = fields[8]}
  end
  -- Another program wrote this entry. Its first id takes the place of the metadata from here on.
  local named = {}
  for i = 1, #fields, 2 do named[fields[i]] = fields[i + 1] end
  local body = named.body or cjson.encode(named)
  return {meta = entry[1], body = body, lane = '', marks = FIRST_ATTEMPT}
end

local function find(stream, id)
  local entry = call('XRANGE', stream, id, id)[1]
  return entry and to_message(entry)
end

local function append(stream, message)
  return call('XADD', stream, '*',
    'meta', message.meta, 'body', message.body, 'lane', message.lane, 'marks', message.marks)
end

local function schedule(queue, message, delay)
  -- NOW is rounded down, so add a millisecond to make sure that a delay never ends early.
  call('ZADD', queue.due, NOW + delay + 1, append(queue.delayed, message))
end

local function is_ordered(queue)
  if queue.ordered == nil then queue.ordered = call('HGET', queue.settings, 'ordered') == '1' end
  return queue.ordered
end

-- An upper bound on the size of the queue's bodies. It tells a claim how many it can read at once.
local function largest_body(queue)
  queue.largest = queue.largest or tonumber(call('HGET', queue.settings, 'largest')) or SMALL_BODY
  return queue.largest
end

-- Puts a ready message at the end of its tenant's list. One that was given back goes first.
local function file(queue, message, tenant)
  local id = call('XADD', queue.filed, '*', 'meta', message.meta, 'body', message.body,
    'lane', message.lane, 'marks', message.marks, 'tenant', tenant)
  local push = string.sub(message.marks, -1) == '1' and 'LPUSH' or 'RPUSH'
  if call(push, queue.tenant .. tenant, id) == 1 then call('ZADD', queue.tenants, 0, tenant) end
end

-- Adds a message to a queue. It is parked here if its lane is busy, so that a claim never has to
-- read past the backlog of a stuck key.
local function enqueue(queue, meta, body, lane, delay, tenant)
  if #body > SMALL_BODY and #body > largest_body(queue) then
    queue.largest = #body
    call('HSET', queue.settings, 'largest', #body)
  end
  if lane ~= '' and not is_ordered(queue) then lane = '' end
  local message = {meta = meta, body = body, lane = lane, marks = FIRST_ATTEMPT}
  if lane ~= '' and call('SISMEMBER', queue.busy, lane) == 1 then
    call('RPUSH', queue.lane .. lane, append(queue.parked, message))
    return
  end
  if delay > 0 then
    schedule(queue, message, delay)
  elseif tenant then
    file(queue, message, tenant)
  else
    append(queue.back, message)
  end
  if lane ~= '' then call('SADD', queue.busy, lane) end
end

-- Copies a lane's next message to the front stream, or frees the lane if it has none. Returns the
-- message's id in the parked stream, from which the caller must delete it.
local function unpark_next(queue, lane)
  local list = queue.lane .. lane
  while true do
    local id = call('LINDEX', list, 0)
    if not id then break end
    local entry = call('XRANGE', queue.parked, id, id)[1]
    if entry then call('XADD', queue.front, '*', unpack(entry[2])) end
    call('LPOP', list)
    if entry then return id end
  end
  call('SREM', queue.busy, lane)
  return nil
end

-- Call this when a lane's first message is finished. It moves the lane's next message to the front
-- stream, and returns whether there was one.
local function advance_lane(queue, lane)
  local id = lane ~= '' and unpark_next(queue, lane)
  if id then call('XDEL', queue.parked, id) end
  return id and true or false
end
