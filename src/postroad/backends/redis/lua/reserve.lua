#!lua flags=no-cluster,allow-oom
-- Reserves slots under a rate limit. Returns how many were granted, and the wait. Slots can be
-- microseconds apart, so times here are fractional seconds, passed as text.
--include store

local rates, now = STORE .. ':rates', clock[1] + clock[2] / 1e6
local next_at = tonumber(call('HGET', rates, ARGS.name)) or now
-- Cap the wait, so that slots reserved under an earlier, stricter rate do not linger.
local wait = math.min(math.max(next_at - now, 0), ARGS.horizon + ARGS.interval)
local available = math.floor((ARGS.horizon - wait) / ARGS.interval) + 1
local granted = math.max(0, math.min(ARGS.count, available))
call('HSET', rates, ARGS.name, string.format('%.6f', now + wait + granted * ARGS.interval))
return { granted, string.format('%.6f', granted > 0 and wait or wait - ARGS.horizon) }
