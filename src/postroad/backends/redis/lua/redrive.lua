#!lua flags=no-cluster,allow-oom
-- Moves dead letters to the queue's end. Returns how many were still there.
--include queue page dead_index

local queue, moved = open_queue(ARGS.queue), 0
for _, letter in ipairs(ARGS.letters) do
  local id, lane = unpack(letter)
  local entry = call('XRANGE', queue.dead, id, id)[1]
  if entry then
    enqueue(queue, entry[2][2], entry[2][4], lane, 0)
    delete_letter(queue, entry)
    moved = moved + 1
  end
end
notify(queue)
return moved
