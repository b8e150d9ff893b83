#!lua flags=no-cluster,no-writes
-- Returns the latest pages that have a label.
--include store history

local first, pages = ARGS.label .. '\0', {}
local members = call('ZRANGE', INDEX,
  '(' .. ARGS.label .. '\1', '[' .. first, 'BYLEX', 'REV', 'LIMIT', 0, ARGS.limit)
for _, member in ipairs(members) do
  local page = string.sub(member, #first + 1)
  if is_live(EXPIRY, page) then pages[#pages + 1] = call('HGET', HISTORY, page) end
end
return pages
