-- Counting what waits in a queue's two ready streams.

-- Returns the number of unread entries, the number of held ones, and the last id that was read.
-- Returns nil if the stream or its group is gone.
local function count_entries(stream)
  local length = call('XLEN', stream)
  if length == 0 then
    if call('EXISTS', stream) == 0 then return nil end
    return 0, 0, '0-0'
  end
  for _, group in ipairs(call('XINFO', 'GROUPS', stream)) do
    if group[2] == GROUP then return math.max(length - group[6], 0), group[6], group[8] end
  end
end

local function first_score(sorted_set)
  return tonumber(call('ZRANGE', sorted_set, 0, 0, 'WITHSCORES')[2])
end

local function time_until(moment)
  return moment and math.min(math.max(moment - NOW, 0), 2 ^ 50) or false
end

-- Returns the milliseconds until a message is ready and until a lease ends, each false for never.
-- The first leaves out filed messages, and a third value is the number of tenants that have some.
-- Returns false instead if the queue is gone or damaged, and must be declared again.
local function queue_times(queue)
  local front, back = count_entries(queue.front), (count_entries(queue.back))
  if not (front and back) or call('HEXISTS', queue.settings, 'declared') == 0 then return false end
  local ready_at = front + back > 0 and NOW or first_score(queue.due)
  local lease_ends = first_score(queue.leases)
  return {time_until(ready_at), time_until(lease_ends), call('ZCARD', queue.tenants)}
end
