#!lua flags=no-cluster
-- Indexes a page of the dead letters that an earlier release has written. Returns how many.
--include queue page memory dead_index

-- A search must not take the memory that sends need.
local MAX_MEMORY_SHARE = 0.75

local queue = open_queue(ARGS.queue)
local entries = read_page(queue.dead, indexed_until(queue), '+')
if #entries == 0 then return 0 end
local used, limit = read_memory()
if not used or (limit > 0 and used > limit * MAX_MEMORY_SHARE) then return 0 end
index_letters(queue, entries)
return #entries
