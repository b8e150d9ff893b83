#!lua flags=no-cluster,allow-oom
-- Deletes a batch of expired records. Returns 1 if there may be more.
--include store records

local names = call('ZRANGEBYSCORE', RECORD_EXPIRY, '-inf', NOW, 'LIMIT', 0, STEP_ENTRIES)
if #names > 0 then
  call('HDEL', RECORDS, unpack(names))
  call('ZREMRANGEBYRANK', RECORD_EXPIRY, 0, #names - 1)
end
return #names == STEP_ENTRIES
