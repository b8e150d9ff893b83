#!lua flags=no-cluster,allow-oom
-- Frees locks. A name that comes with a time to keep is also recorded as done for that long.
--include store

for _, ended in ipairs(ARGS.names) do
  local name, keep = ended[1], ended[2]
  if keep > 0 and not is_live(DONE, name) then
    call('ZADD', DONE, NOW + keep + 1, name)
  end
  if call('HGET', OWNERS, name) == ARGS.owner then
    call('HDEL', OWNERS, name)
    call('ZREM', LOCKS, name)
  end
end
return 0
