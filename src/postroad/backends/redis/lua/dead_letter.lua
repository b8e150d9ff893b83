#!lua flags=no-cluster,allow-oom
-- Writes a dead letter, and deletes the held message unless it was acked on receipt. This is
-- allowed on a full server. Otherwise failing messages would fill up the workers that should drain
-- it.
--include queue claims page dead_index

local queue, claim = open_queue(ARGS.queue), ARGS.claim
if claim and not holds(queue, claim, ARGS.id) then return end

local previous = last_id(queue.dead)
local id = call('XADD', queue.dead, '*', 'meta', ARGV[2], 'body', ARGV[3], 'failure', ARGV[4])
if claim then
  if advance_lane(queue, ARGS.lane) then notify(queue) end
  delete(stream_of(queue, claim), ARGS.id)
  close_if_empty(queue, claim)
end

-- An earlier release may have deleted all letters and left the index, or written some that it lacks.
if previous == '0-0' then call('UNLINK', queue.dead_index) end
if not is_before(indexed_until(queue), previous) then
  index_letters(queue, {{id, {'meta', ARGV[2]}}})
end
