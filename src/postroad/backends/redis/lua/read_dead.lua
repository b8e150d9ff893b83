#!lua flags=no-cluster,no-writes
-- Returns the last id of the dead letters from when the read began, and the next page of them.
--include queue page

local dead = open_queue(ARGS.queue).dead
local last = ARGS.last or last_id(dead)
return {last, read_page(dead, ARGS.after, last)}
