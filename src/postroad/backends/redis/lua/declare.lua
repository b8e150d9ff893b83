#!lua flags=no-cluster,allow-oom
-- Creates or updates a queue. Returns false if its stored spec has changed since the caller read
-- it. Otherwise returns the epoch, and whether past events must be copied before it subscribes.
--include queue backlog catalog page

-- If someone deletes a stream, some lanes lose their first message. This releases the next message
-- of those lanes, which would otherwise stay parked for ever.
local function free_stranded_lanes(queue)
  local has_head = {}
  for _, stream in ipairs({queue.front, queue.back, queue.delayed, queue.filed}) do
    local entries = read_page(stream, '0-0', '+')
    while #entries > 0 do
      for _, entry in ipairs(entries) do has_head[to_message(entry).lane] = true end
      entries = read_page(stream, entries[#entries][1], '+')
    end
  end
  for _, lane in ipairs(call('SMEMBERS', queue.busy)) do
    if not has_head[lane] then advance_lane(queue, lane) end
  end
end

local queue, epoch = open_queue(ARGS.queue.name), current_epoch()
local known = call('HGET', QUEUES, queue.name)
if known ~= ARGS.known then return false end

if not known then
  -- If the server lost its data, every event now in the log was published after this subscription
  -- was first made. So the subscription gets all of them.
  local was_lost = ARGS.epoch and ARGS.epoch ~= epoch
  local start = ARGS.start or (was_lost and '0')
  if start then call('HSET', queue.settings, 'history', start) end
end
local is_damaged = not (count_entries(queue.front) and count_entries(queue.back))
if is_damaged and call('EXISTS', queue.busy) == 1 then free_stranded_lanes(queue) end
save_queue(queue, ARGS.queue)
call('HSET', queue.settings, 'declared', 1)

local is_behind = call('HEXISTS', queue.settings, 'history') == 1
if not is_behind then subscribe(queue.name, ARGS.events) end
return {epoch, is_behind}
