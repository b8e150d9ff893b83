#!lua flags=no-cluster,no-writes
-- Returns a page of the unread messages in each ready stream, for a consumer to find out their
-- tenants. Each is its stream, id, meta and body.
--include queue backlog page

local queue, found = open_queue(ARGS.queue), {}
for _, part in ipairs(READY_STREAMS) do
  local unread, _, last_read = count_entries(queue[part])
  for _, entry in ipairs(unread and unread > 0 and read_page(queue[part], last_read, '+') or {}) do
    local message = to_message(entry)
    found[#found + 1] = {part, entry[1], message.meta, message.body}
  end
end
return found
