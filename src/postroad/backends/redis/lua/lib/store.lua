-- The store's keys. None has a TTL, so only an allkeys-* eviction policy can delete them.

local STORE = 'postroad:{:store}'
local OWNERS, LOCKS, DONE = STORE .. ':owners', STORE .. ':locks', STORE .. ':done'

-- Whether a name in a sorted set of expiry times is there and has not expired.
local function is_live(set, name)
  return (tonumber(call('ZSCORE', set, name)) or 0) > NOW
end
