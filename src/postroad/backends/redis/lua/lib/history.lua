-- The history of messages, which `postroad trace` reads. Pages are kept in a hash, by number. The
-- index is a sorted set whose members are a label, a NUL byte and a page number.

local HISTORY = STORE .. ':history'
local INDEX, EXPIRY = HISTORY .. ':index', HISTORY .. ':expiry'

-- Roughly the memory that a page takes, with its share of the index.
local function page_size(content, labels)
  return #content + 200 * (#labels + 1)
end

local function index_members(labels, page)
  local members = {}
  for i, label in ipairs(labels) do members[i] = label .. '\0' .. page end
  return members
end

-- Deletes a page. Returns the total size of the remaining pages.
local function drop_page(page)
  local stored = call('HMGET', HISTORY, page, page .. ':labels')
  local labels = cjson.decode(stored[2])
  call('ZREM', INDEX, unpack(index_members(labels, page)))
  call('HDEL', HISTORY, page, page .. ':labels')
  call('ZREM', EXPIRY, page)
  return call('HINCRBY', HISTORY, 'weight', -page_size(stored[1], labels))
end
