#!lua flags=no-cluster,allow-oom
-- Sets or deletes a mark. It is stored as "<expiry time> <value>", where a time of 0 means never.
--include store

local marks = STORE .. ':marks:' .. ARGS.kind
if not ARGS.value then
  return call('HDEL', marks, ARGS.name)
end
local expires_at = ARGS.keep and NOW + ARGS.keep or 0
return call('HSET', marks, ARGS.name, string.format('%.0f ', expires_at) .. ARGS.value)
