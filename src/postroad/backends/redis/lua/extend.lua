#!lua flags=no-cluster,allow-oom
-- Renews the leases of claims. Returns the claims that no longer exist.
--include queue claims

local queue, lost = open_queue(ARGS.queue), {}
for _, claim in ipairs(ARGS.claims) do
  if is_open(queue, claim) then
    call('ZADD', queue.leases, NOW + ARGS.lease + 1, claim)
  else
    lost[#lost + 1] = claim
  end
end
return lost
