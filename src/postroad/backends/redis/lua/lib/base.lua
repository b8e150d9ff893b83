-- Every script starts with this file. ARGV[1] holds the named arguments as JSON, and any further
-- arguments are raw bytes.
--
-- An error does not roll a script back. So a script that moves a message always writes the copy
-- before it deletes the original.

local call = redis.call
local ARGS = cjson.decode(ARGV[1])

-- Times are in milliseconds, because Lua prints only 14 digits of a number.
local clock = call('TIME')
local NOW = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- The server does nothing else while a script runs, so one call handles no more than this.
local STEP_ENTRIES, STEP_BYTES = 1000, 4 * 2 ^ 20

local function time_of(id)
  return tonumber(string.match(id, '^%d+'))
end
