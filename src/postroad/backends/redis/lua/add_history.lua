#!lua flags=no-cluster
-- Adds a page of history. If history then exceeds its memory budget, the oldest pages are dropped,
-- so that it cannot crowd out the queues.
--include store history

local content, labels = ARGV[2], ARGS.labels
local page = string.format('%012x', call('HINCRBY', HISTORY, 'pages', 1))
call('HSET', HISTORY, page, content, page .. ':labels', cjson.encode(labels))
call('ZADD', EXPIRY, NOW + ARGS.keep, page)
local scored = {}
for i, member in ipairs(index_members(labels, page)) do
  scored[2 * i - 1], scored[2 * i] = '0', member
end
call('ZADD', INDEX, unpack(scored))

local info = redis.pcall('INFO', 'memory')
local maxmemory = type(info) == 'string' and tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
local budget = maxmemory > 0 and maxmemory / 10 or 64 * 2 ^ 20
local total = call('HINCRBY', HISTORY, 'weight', page_size(content, labels))
for _, oldest in ipairs(call('ZRANGE', EXPIRY, 0, total > budget and STEP_ENTRIES or 0)) do
  if total <= budget then break end
  total = drop_page(oldest)
end
