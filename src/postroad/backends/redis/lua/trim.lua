#!lua flags=no-cluster,allow-oom
-- Deletes a batch of log entries that are older than the longest retention of the topic's events.
-- Returns whether there is more. Subscriptions lose nothing, because each has its own copy.
--include queue catalog

local topic, longest = open_topic(ARGS.topic), 0
for _, retention in ipairs(call('HVALS', topic.retention)) do
  longest = math.max(longest, tonumber(retention))
end
local oldest = math.max(NOW - longest, 0)
-- Only an approximate trim accepts a LIMIT. It can leave part of one stream node, which the exact
-- trim below removes.
local dropped = call('XTRIM', topic.log, 'MINID', '~', oldest, 'LIMIT', 10 * STEP_ENTRIES)
if dropped > 0 then return true end
call('XTRIM', topic.log, 'MINID', oldest)
return false
