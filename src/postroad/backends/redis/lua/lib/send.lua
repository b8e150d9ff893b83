-- Stores runs of messages, each run for one destination, and ends the script. Returns false and
-- stores nothing if the epoch has changed since the sender declared its subscriptions.

local epoch = current_epoch()
for _, known in ipairs(ARGS.epochs) do
  if known ~= epoch then return false end
end

local queues = {}
local function destination(name)
  queues[name] = queues[name] or open_queue(name)
  return queues[name]
end

local cursor = 2
local function next_message()
  cursor = cursor + 4
  return unpack(ARGV, cursor - 4, cursor - 1)
end

local function send_tasks(declared, count, tenants)
  local queue = destination(declared.name)
  if call('HEXISTS', QUEUES, queue.name) == 0 then save_queue(queue, declared) end
  -- A sender whose task has gained a key may be deployed before the workers are. Store its
  -- messages with their lanes anyway, because any worker keeps the order of a message that has one.
  if declared.ordered == 1 then queue.ordered = true end
  for n = 1, count do
    local meta, body, lane, delay = next_message()
    enqueue(queue, meta, body, lane, tonumber(delay), tenants and tenants[n])
  end
end

local function publish(event, count)
  save_event(event)
  local log, subscribers = open_topic(event.topic).log, call('SMEMBERS', SUBSCRIBERS .. event.name)
  for _ = 1, count do
    local meta, body, lane, published_at = next_message()
    call('XADD', log, '*',
      'meta', meta, 'body', body, 'lane', lane, 'event', event.name, 'published_at', published_at)
    for _, name in ipairs(subscribers) do enqueue(destination(name), meta, body, lane, 0) end
  end
end

for _, run in ipairs(ARGS.runs) do
  if run.event then
    publish(run.event, run.count)
  else
    send_tasks(run.queue, run.count, run.tenants)
  end
end
for _, queue in pairs(queues) do notify(queue) end
return true
