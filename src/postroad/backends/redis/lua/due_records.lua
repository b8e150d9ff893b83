#!lua flags=no-cluster,allow-oom
-- Returns the server's time, the names of an app's due records, and the time of the next one.
--include store records

local index, now = due_index(ARGS.app), string.format('%s.%06d', clock[1], clock[2])
local names = call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', 0, ARGS.limit)
local upcoming = call('ZRANGEBYSCORE', index, '(' .. now, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
return { clock, names, upcoming[2] or false }
