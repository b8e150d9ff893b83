#!lua flags=no-cluster,allow-oom
-- Deletes a batch of expired dedup records, locks and history pages. Returns how many.
--include store history

local function expired(set, limit)
  return call('ZRANGEBYSCORE', set, '-inf', NOW, 'LIMIT', 0, limit or STEP_ENTRIES)
end

local records, locks = expired(DONE), expired(LOCKS)
if #records > 0 then
  call('ZREM', DONE, unpack(records))
end
if #locks > 0 then
  call('HDEL', OWNERS, unpack(locks))
  call('ZREM', LOCKS, unpack(locks))
end
local pages = expired(EXPIRY, 5)
for _, page in ipairs(pages) do drop_page(page) end
return #records + #locks + #pages
