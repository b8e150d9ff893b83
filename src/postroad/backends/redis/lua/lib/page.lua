local function is_before(id, other)
  if time_of(id) ~= time_of(other) then return time_of(id) < time_of(other) end
  return tonumber(string.match(id, '%d+$')) < tonumber(string.match(other, '%d+$'))
end

local function size_of(entry)
  local bytes = 0
  for _, text in ipairs(entry[2]) do bytes = bytes + #text end
  return bytes
end

-- Reads a bounded page of a stream: the entries after the id `after`, up to the id `last`.
local function read_page(stream, after, last)
  local entries, bytes = {}, 0
  while #entries < STEP_ENTRIES and bytes < STEP_BYTES do
    -- Read one entry at a time, because any of them may be huge.
    local entry = call('XRANGE', stream, '(' .. after, last, 'COUNT', 1)[1]
    if not entry then break end
    entries[#entries + 1], after = entry, entry[1]
    bytes = bytes + size_of(entry)
  end
  return entries
end

local function last_id(stream)
  local entry = call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  return entry and entry[1] or '0-0'
end
