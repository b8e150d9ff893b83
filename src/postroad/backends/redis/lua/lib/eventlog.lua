-- Reads the next page of a topic's event log, and returns two values. The first is the page's last
-- id, or false if nothing was left to read. The second is the page's entries that belong to these
-- events and are still within their retention.
local function read_events(topic, events, after, last)
  local oldest = {}
  for _, event in ipairs(events) do
    oldest[event.name] = NOW - (tonumber(call('HGET', topic.retention, event.name)) or 0)
  end
  local entries, found = read_page(topic.log, after, last), {}
  for _, entry in ipairs(entries) do
    local meta, body, lane, event = entry[2][2], entry[2][4], entry[2][6], entry[2][8]
    if oldest[event] and time_of(entry[1]) >= oldest[event] then
      found[#found + 1] = {meta = meta, body = body, lane = lane, at = tonumber(entry[2][10])}
    end
  end
  return #entries > 0 and entries[#entries][1], found
end
