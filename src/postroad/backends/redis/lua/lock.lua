#!lua flags=no-cluster,allow-oom
-- Takes or renews locks. Returns for each: 0 if it is ours, 1 if it is busy, 2 if its work is done.
--include store

local answers = {}
for i, wanted in ipairs(ARGS.leases) do
  local name, lease = wanted[1], wanted[2]
  if is_live(DONE, name) then
    answers[i] = 2
  elseif is_live(LOCKS, name) and call('HGET', OWNERS, name) ~= ARGS.owner then
    answers[i] = 1
  else
    call('ZADD', LOCKS, NOW + lease + 1, name)
    call('HSET', OWNERS, name, ARGS.owner)
    answers[i] = 0
  end
end
return answers
