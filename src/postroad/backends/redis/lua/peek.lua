#!lua flags=no-cluster,no-writes
-- Reads the next page of one of a queue's streams: its held entries if `is_held`, and otherwise
-- the others. Returns the stream's last id from when the read began, the id that this page has
-- reached, and the meta, body and marks of each message that is wanted.
--include queue backlog page lookup

local function is_before(id, other)
  if time_of(id) ~= time_of(other) then return time_of(id) < time_of(other) end
  return tonumber(string.match(id, '%d+$')) < tonumber(string.match(other, '%d+$'))
end

local stream = open_queue(ARGS.queue)[ARGS.part]
local after, last = ARGS.after, ARGS.last or last_id(stream)
-- A settled entry is deleted, so every entry up to the last one that was read is held.
local last_read = ARGS.part ~= 'parked' and ({count_entries(stream)})[3] or '0-0'
if ARGS.is_held then
  last = ARGS.last or last_read
elseif is_before(after, last_read) then
  after = last_read
end

local reached, messages = false, {}
for _, entry in ipairs(read_page(stream, after, last)) do
  local message = to_message(entry)
  reached = entry[1]
  if is_wanted(message.meta) then
    messages[#messages + 1] = {message.meta, message.body, message.marks}
  end
end
return {last, reached, messages}
