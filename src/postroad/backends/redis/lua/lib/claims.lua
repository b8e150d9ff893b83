-- A claim is the batch of messages that one read took from one of a queue's ready streams. It has
-- one lease. Each claim is a separate consumer in the stream's group, named <stream>:<token>. That
-- consumer is deleted with its last message, so crashed workers leave no consumers behind.

local function stream_of(queue, claim)
  return queue[string.match(claim, '^%a+')]
end

local function is_open(queue, claim)
  return call('ZSCORE', queue.leases, claim) ~= false
end

-- The entries that a claim holds. If someone has deleted the stream, there are none.
local function pending(queue, claim, first, last, count)
  local found = redis.pcall('XPENDING', stream_of(queue, claim), GROUP, first, last, count, claim)
  if found.err and not string.find(found.err, 'NOGROUP') then error(found) end
  return found
end

-- Whether the claim still holds the entry. Redis itself lets any client ack any entry.
local function holds(queue, claim, id)
  return #pending(queue, claim, id, id, 1) == 1
end

local function delete(stream, ...)
  call('XDEL', stream, ...)
  call('XACK', stream, GROUP, ...)
end

local function close_if_empty(queue, claim)
  if #pending(queue, claim, '-', '+', 1) == 0 then
    redis.pcall('XGROUP', 'DELCONSUMER', stream_of(queue, claim), GROUP, claim)
    call('ZREM', queue.leases, claim)
  end
end

-- Moves a claim's messages to the front stream, and adds `more_crashes` to their crash counts.
local function release_claim(queue, claim, more_crashes)
  local stream = stream_of(queue, claim)
  for _, held in ipairs(pending(queue, claim, '-', '+', STEP_ENTRIES)) do
    local message = find(stream, held[1])
    if message then
      local attempt, crashes = string.match(message.marks, '^(%d+) (%d+)')
      message.marks = (attempt or 1) .. ' ' .. ((crashes or 0) + more_crashes) .. ' 1'
      append(queue.front, message)
    end
    delete(stream, held[1])
  end
  close_if_empty(queue, claim)
  notify(queue)
end
