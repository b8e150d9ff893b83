#!lua flags=no-cluster,allow-oom
-- Moves messages of one claim to a ready stream or into a delay, with new marks. Their lanes stay
-- busy, so that no later message overtakes them.
--include queue claims

local queue, claim = open_queue(ARGS.queue), ARGS.claim
local stream = stream_of(queue, claim)
for _, move in ipairs(ARGS.moves) do
  local message = holds(queue, claim, move.id) and find(stream, move.id)
  if message then
    message.marks = move.marks
    if move.delay > 0 then
      schedule(queue, message, move.delay)
    else
      append(queue[move.stream], message)
    end
    delete(stream, move.id)
  end
end
close_if_empty(queue, claim)
notify(queue)
