#!lua flags=no-cluster,no-writes
-- Returns the last id of a topic's log from when the read began, the last id of the next page, and
-- that page's events.
--include queue catalog page eventlog

local topic = open_topic(ARGS.topic)
local last = ARGS.last or last_id(topic.log)
local reached, events = read_events(topic, ARGS.events, ARGS.after, last)
for n, event in ipairs(events) do events[n] = {event.meta, event.body} end
return {last, reached, events}
