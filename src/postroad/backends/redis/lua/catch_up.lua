#!lua flags=no-cluster
-- Copies the next page of the event log to a new subscription. Returns whether there is more.
--include queue catalog page eventlog

local queue = open_queue(ARGS.queue)
if call('HEXISTS', queue.settings, 'declared') == 0 then return false end

local start, is_behind = tonumber(call('HGET', queue.settings, 'history')), false
for _, name in ipairs(start and ARGS.topics or {}) do
  local topic, field = open_topic(name), 'copied:' .. name
  local after = call('HGET', queue.settings, field) or '0-0'
  local reached, events = read_events(topic, ARGS.events, after, '+')
  for _, event in ipairs(events) do
    if event.at >= start then enqueue(queue, event.meta, event.body, event.lane, 0) end
  end
  if reached then
    call('HSET', queue.settings, field, reached)
    is_behind = is_behind or reached ~= last_id(topic.log)
  end
end

-- Subscribe only once the copy is complete, so that no live event overtakes a past one.
if not is_behind then
  subscribe(queue.name, ARGS.events)
  call('HDEL', queue.settings, 'history')
end
notify(queue)
return is_behind
