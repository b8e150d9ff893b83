-- The catalog of declared queues and events, and the keys of the event logs. A queue's name cannot
-- contain ':', so these hash tags never collide with a queue's.

local LAYOUT = 1
local CATALOG = 'postroad:{:catalog}'             -- hash: layout, epoch
local QUEUES = CATALOG .. ':queues'               -- hash: specs by name
local EVENTS = CATALOG .. ':events'               -- hash: specs by name
local TOPICS = CATALOG .. ':topics'               -- set
local SUBSCRIBERS = CATALOG .. ':subscribers:'    -- a set of queues per event

local function open_topic(name)
  local root = 'postroad:{topic:' .. name .. '}'
  return {
    log = root .. ':log',              -- stream: meta, body, lane, event, published_at
    retention = root .. ':retention',  -- hash: milliseconds by event
  }
end

local stored_layout = tonumber(call('HGET', CATALOG, 'layout'))
if stored_layout and stored_layout > LAYOUT then
  local mismatch = 'layout ' .. stored_layout .. ', and this release knows ' .. LAYOUT
  return redis.error_reply('NEWER ' .. mismatch)
end

-- The epoch is set when Postroad first writes to a database. So it changes when the server has lost
-- all its data, which is how clients notice that.
local function current_epoch()
  if not stored_layout then
    stored_layout = LAYOUT
    call('HSET', CATALOG, 'layout', LAYOUT, 'epoch', clock[1] .. '.' .. clock[2])
  end
  return call('HGET', CATALOG, 'epoch')
end

local function save_queue(queue, declared)
  for _, part in ipairs(READY_STREAMS) do
    -- Start the group at id 0, because a send may have recreated the stream without its group.
    local made = redis.pcall('XGROUP', 'CREATE', queue[part], GROUP, 0, 'MKSTREAM')
    if made.err and not string.find(made.err, 'BUSYGROUP') then error(made) end
  end
  call('HSET', queue.settings, 'ordered', declared.ordered)
  call('HSET', QUEUES, queue.name, declared.spec)
end

-- A shorter retention also deletes events that are in the log already. So a sender, which may run
-- older code than the workers, leaves that change to them if the event has subscribers.
local function must_keep_retention(event)
  if not ARGS.by_sender or call('EXISTS', SUBSCRIBERS .. event.name) == 0 then return false end
  local stored = tonumber(call('HGET', open_topic(event.topic).retention, event.name))
  return stored and stored > event.retention
end

local function save_event(event)
  if call('HGET', EVENTS, event.name) ~= event.spec and not must_keep_retention(event) then
    call('SADD', TOPICS, event.topic)
    call('HSET', open_topic(event.topic).retention, event.name, event.retention)
    call('HSET', EVENTS, event.name, event.spec)
  end
end

local function subscribe(queue_name, events)
  for _, event in ipairs(events) do
    save_event(event)
    call('SADD', SUBSCRIBERS .. event.name, queue_name)
  end
end
