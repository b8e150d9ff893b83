-- The index that finds a queue's dead letters by id or key.
--
-- It is a sorted set that is ordered by its members. Each member is a short digest of an id or a
-- key, and then the letter's position: its entry id, padded so that it sorts as text. Two digests
-- may be equal, so the client checks what it gets.
--
-- Earlier releases write and delete dead letters without it. So one more member, the watermark,
-- says up to which position it is complete, and a member may outlive its letter.

local WATERMARK, DIGEST_LENGTH = '~', 8

local function to_position(id)
  local time, sequence = string.match(id, '^(%d+)-(%d+)$')
  return string.format('%013d%08d', time, sequence)
end

local function to_entry_id(position)
  return string.format('%d-%d', string.sub(position, 1, -9), string.sub(position, -8))
end

local function digest(kind, text)
  return string.sub(redis.sha1hex(kind .. text), 1, DIGEST_LENGTH)
end

-- The entry id up to which every dead letter is in the index.
local function indexed_until(queue)
  local member = call('ZRANGE', queue.dead_index, '[' .. WATERMARK, '+', 'BYLEX')[1]
  return member and to_entry_id(string.sub(member, 2)) or '0-0'
end

local function members_of(entry)
  local is_json, fields = pcall(cjson.decode, entry[2][2])
  if not is_json or type(fields) ~= 'table' or type(fields[1]) ~= 'string' then return {} end
  local position, key = to_position(entry[1]), fields[3]
  local by_key = type(key) == 'string' and digest('key ', key) .. position or nil
  return {digest('id ', fields[1]) .. position, by_key}
end

-- Adds the letters that come next after the watermark, and moves the watermark past them.
local function index_letters(queue, entries)
  if #entries == 0 then return end
  for _, entry in ipairs(entries) do
    for _, member in ipairs(members_of(entry)) do call('ZADD', queue.dead_index, 0, member) end
  end
  call('ZREMRANGEBYLEX', queue.dead_index, '[' .. WATERMARK, '+')
  call('ZADD', queue.dead_index, 0, WATERMARK .. to_position(entries[#entries][1]))
end

local function delete_letter(queue, entry)
  call('XDEL', queue.dead, entry[1])
  for _, member in ipairs(members_of(entry)) do call('ZREM', queue.dead_index, member) end
  if call('XLEN', queue.dead) == 0 then call('UNLINK', queue.dead_index) end
end

-- Like `read_page`, for the letters that a lookup asks for. Also returns the id that it has reached.
local function read_indexed_page(queue, lookup, after, last)
  local positions = {}
  local function collect(prefix)
    local from, to = '(' .. prefix .. to_position(after), '[' .. prefix .. to_position(last)
    local members = call('ZRANGE', queue.dead_index, from, to, 'BYLEX', 'LIMIT', 0, STEP_ENTRIES)
    for _, member in ipairs(members) do
      positions[#positions + 1] = string.sub(member, DIGEST_LENGTH + 1)
    end
  end
  for _, id in ipairs(lookup.ids) do collect(digest('id ', id)) end
  if lookup.key ~= cjson.null then collect(digest('key ', lookup.key)) end
  table.sort(positions)

  local entries, bytes = {}, 0
  for count, position in ipairs(positions) do
    local id = to_entry_id(position)
    local entry = position ~= positions[count - 1] and call('XRANGE', queue.dead, id, id)[1]
    if entry then entries[#entries + 1], bytes = entry, bytes + size_of(entry) end
    if count == STEP_ENTRIES or bytes >= STEP_BYTES then return entries, id end
  end
  return entries, last
end
