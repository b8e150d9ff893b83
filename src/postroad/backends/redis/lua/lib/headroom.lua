-- Ends the script with an out-of-memory error if the server is too far past maxmemory, or if the
-- user may not run INFO to find that out. The limit stops a handler that sends without end.

local HEADROOM_SHARE, MIN_HEADROOM = 0.1, 16 * 2 ^ 20

local function has_headroom()
  local used, limit = read_memory()
  return used and used < limit + math.max(limit * HEADROOM_SHARE, MIN_HEADROOM)
end

if not has_headroom() then return redis.error_reply('OOM no room is left past maxmemory') end
