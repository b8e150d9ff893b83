-- Returns the bytes in use and maxmemory, or nothing if the user may not run INFO.
local function read_memory()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return end
  local function bytes(field)
    return tonumber(string.match(info, '\n' .. field .. ':(%d+)')) or 0
  end
  return bytes('used_memory') - bytes('mem_not_counted_for_evict'), bytes('maxmemory')
end
