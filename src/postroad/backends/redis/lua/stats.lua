#!lua flags=no-cluster,no-writes
-- Returns the numbers of ready, unacked, delayed and dead messages, the number of consumers, and
-- the age of the oldest ready message. The cost does not grow with the queue.
--include queue backlog turns

local queue = open_queue(ARGS.queue)
local due = call('ZCOUNT', queue.due, 0, NOW)
local ready, unacked = due, 0
local oldest = due > 0 and first_score(queue.due)

local function add_waiting(stream, count, after)
  local first = count > 0 and call('XRANGE', stream, '(' .. after, '+', 'COUNT', 1)[1]
  if first then oldest = math.min(oldest or NOW, time_of(first[1])) end
  ready = ready + count
end

add_waiting(queue.parked, call('XLEN', queue.parked), '0-0')
for _, part in ipairs(READY_STREAMS) do
  local unread, held, last_read = count_entries(queue[part])
  add_waiting(queue[part], unread or call('XLEN', queue[part]), last_read or '0-0')
  unacked = unacked + (held or 0)
end

local filed, held = count_entries(queue.filed)
filed, unacked = filed or call('XLEN', queue.filed), unacked + (held or 0)
add_waiting(queue.filed, filed, filed > 0 and skip_held(queue.filed))

local delayed, dead = call('ZCARD', queue.due) - due, call('XLEN', queue.dead)
local consumers = redis.pcall('PUBSUB', 'NUMSUB', queue.channel)[2] or false
return {ready, unacked, delayed, dead, consumers, oldest and NOW - oldest}
