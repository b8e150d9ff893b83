#!lua flags=no-cluster,no-writes
-- Reads the next page of dead letters. Returns their last id from when the read began, the id that
-- this page has reached, and those of its letters that are wanted.
--include queue page lookup

local dead = open_queue(ARGS.queue).dead
local last = ARGS.last or last_id(dead)
local reached, letters = false, {}
for _, entry in ipairs(read_page(dead, ARGS.after, last)) do
  reached = entry[1]
  if is_wanted(entry[2][2]) then letters[#letters + 1] = entry end
end
return {last, reached, letters}
