#!lua flags=no-cluster,no-writes
-- Reads the next page of dead letters. Returns their last id from when the read began, the id that
-- this page has reached, and those of its letters that are wanted.
--include queue page lookup dead_index

local queue = open_queue(ARGS.queue)
local last = ARGS.last or last_id(queue.dead)

-- Every page asks the index for each id. With very many ids, reading all letters is quicker.
if ARGS.lookup and #ARGS.lookup.ids <= STEP_ENTRIES then
  local indexed = indexed_until(queue)
  if is_before(last, indexed) then indexed = last end
  if is_before(ARGS.after, indexed) then
    local letters, reached = read_indexed_page(queue, ARGS.lookup, ARGS.after, indexed)
    return {last, reached, letters}
  end
end

local reached, letters = false, {}
for _, entry in ipairs(read_page(queue.dead, ARGS.after, last)) do
  reached = entry[1]
  if is_wanted(entry[2][2]) then letters[#letters + 1] = entry end
end
return {last, reached, letters}
