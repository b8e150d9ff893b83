-- All records are in one hash. Each is stored as its expiry time (0 for none) and its version, as
-- little-endian doubles, and then its value. A record that expires is listed only in RECORD_EXPIRY.
-- Any other is listed under its queue, and under its app if it has a due time.

local RECORDS = STORE .. ':records'
local RECORD_EXPIRY = RECORDS .. ':expiry'

local function queue_index(queue) return RECORDS .. ':queue:' .. queue end
local function due_index(app) return RECORDS .. ':due:' .. app end
