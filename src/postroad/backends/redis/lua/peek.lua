#!lua flags=no-cluster,no-writes
-- Reads the next page of one of a queue's streams: its held entries if `is_held`, and otherwise
-- the others. Returns the stream's last id from when the read began, the id that this page has
-- reached, and the meta, body and marks of each message that is wanted.
--include queue backlog page lookup turns

local stream = open_queue(ARGS.queue)[ARGS.part]
local after, last = ARGS.after, ARGS.last or last_id(stream)
-- A settled entry is deleted, so every entry up to the last one that was read is held.
local last_read = ARGS.part ~= 'parked' and ({count_entries(stream)})[3] or '0-0'
local is_filed = ARGS.part == 'filed'  -- Claims take these in any order, so each is looked up.
if ARGS.is_held and not is_filed then
  last = ARGS.last or last_read
elseif is_before(after, last_read) then
  after = last_read
end

local function held_page()
  local entries, bytes = {}, 0
  for _, held in ipairs(redis.pcall('XPENDING', stream, GROUP, '(' .. after, last, STEP_ENTRIES)) do
    local entry = call('XRANGE', stream, held[1], held[1])[1]
    entries[#entries + 1], bytes = entry, bytes + (entry and #to_message(entry).body or 0)
    if bytes >= STEP_BYTES then break end
  end
  return entries
end

local reached, messages = false, {}
local page = is_filed and ARGS.is_held and held_page() or read_page(stream, after, last)
for _, entry in ipairs(page) do
  local message = to_message(entry)
  reached = entry[1]
  local is_in_state = not is_filed or is_held(stream, reached) == ARGS.is_held
  if is_in_state and is_wanted(message.meta) then
    messages[#messages + 1] = {message.meta, message.body, message.marks}
  end
end
return {last, reached, messages}
