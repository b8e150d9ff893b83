#!lua flags=no-cluster,allow-oom
-- Gives back a claim whose reply never arrived. No handler ran, so this does not count as a crash.
--include queue claims

local queue = open_queue(ARGS.queue)
if is_open(queue, ARGS.claim) then release_claim(queue, ARGS.claim, 0) end
