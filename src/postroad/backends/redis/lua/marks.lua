#!lua flags=no-cluster,allow-oom
-- Returns the server's time, and the marks of one kind as pairs. Deletes expired marks.
--include store

local marks, live = STORE .. ':marks:' .. ARGS.kind, {}
local fields = call('HGETALL', marks)
for i = 1, #fields, 2 do
  local expires_at, value = string.match(fields[i + 1], '^(%d+) (.*)$')
  if expires_at == '0' or tonumber(expires_at) > NOW then
    live[#live + 1] = { fields[i], value }
  else
    call('HDEL', marks, fields[i])
  end
end
return { NOW, live }
