-- Taking turns among a queue's tenants: see backends/shared/turns.py.
--
-- A filed message stays in the `filed` stream while a worker holds it, and only leaves its tenant's
-- list. Nobody reads that stream in order. A claim takes single entries with XCLAIM instead.

local function forget_if_empty(queue, tenant)
  if call('EXISTS', queue.tenant .. tenant) == 0 then call('ZREM', queue.tenants, tenant) end
end

local function is_held(stream, id)
  return redis.pcall('XPENDING', stream, GROUP, id, id, 1)[1] ~= nil
end

-- The id after which the first entry comes that no worker holds. It gives up after 100 entries.
local function skip_held(stream)
  local after = '0-0'
  for _, held in ipairs(redis.pcall('XPENDING', stream, GROUP, '-', '+', 100)) do
    local entry = call('XRANGE', stream, '(' .. after, '+', 'COUNT', 1)[1]
    if not entry or entry[1] ~= held[1] then break end
    after = held[1]
  end
  return after
end

-- Up to `count` tenants whose turn is next, leaving out those in the list `skip`.
local function next_tenants(queue, count, skip)
  local found, is_skipped = {}, {}
  for _, tenant in ipairs(skip) do is_skipped[tenant] = true end
  local last = call('HGET', queue.settings, 'last_tenant')
  local ranges = last and {{'(' .. last, '+'}, {'-', '[' .. last}} or {{'-', '+'}}
  for _, range in ipairs(ranges) do
    local limit = count - #found + #skip
    local names = call('ZRANGEBYLEX', queue.tenants, range[1], range[2], 'LIMIT', 0, limit)
    for _, tenant in ipairs(names) do
      if #found < count and not is_skipped[tenant] then found[#found + 1] = tenant end
    end
  end
  return found
end

-- Claims the first message of each tenant in turn, then the second, and so on. It gives each entry
-- to `accept`, until that returns false.
local function claim_in_turn(queue, claim, tenants, rounds, accept)
  redis.pcall('XGROUP', 'CREATE', queue.filed, GROUP, 0, 'MKSTREAM')
  local last, wants_more = nil, true
  while wants_more and rounds > 0 and #tenants > 0 do
    local with_more = {}
    for _, tenant in ipairs(tenants) do
      local list = queue.tenant .. tenant
      local ids = call('LRANGE', list, 0, 1)
      local entry = ids[1] and call('XCLAIM', queue.filed, GROUP, claim, 0, ids[1], 'FORCE')[1]
      call('LPOP', list)
      if ids[2] then with_more[#with_more + 1] = tenant else call('ZREM', queue.tenants, tenant) end
      last, wants_more = tenant, not entry or accept(entry)
      if not wants_more then break end
    end
    tenants, rounds = with_more, rounds - 1
  end
  call('HSET', queue.settings, 'last_tenant', last)
end
