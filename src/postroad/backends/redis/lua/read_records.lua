#!lua flags=no-cluster,allow-oom
-- Returns the server's time, and the named records as stored. It stops early if they are large.
--include store records

local NAMES_PER_COMMAND = 50

local records, bytes = {}, 0
for first = 2, #ARGV, NAMES_PER_COMMAND do
  local last = math.min(first + NAMES_PER_COMMAND - 1, #ARGV)
  for i, record in ipairs(call('HMGET', RECORDS, unpack(ARGV, first, last))) do
    records[first + i - 2] = record
    if record then bytes = bytes + #record end
  end
  if bytes >= STEP_BYTES then break end
end
return { clock, records }
