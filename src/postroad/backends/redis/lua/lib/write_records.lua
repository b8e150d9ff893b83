-- Makes each write whose expected version is current. Returns the name of each other write, and its
-- record as stored, or false.
--
-- ARGV[2] has a fixed-size entry for each write. Then come all the names, and then each new record
-- without its expiry time, which is empty for a deletion. Changes are collected, so that each key
-- takes one command.

local ENTRY, NONE = '<dddHB', -1
local count = (#ARGV - 2) / 2
local stored = call('HMGET', RECORDS, unpack(ARGV, 3, 2 + count))

local saved, deleted, expiring, not_expiring, notified, conflicts = {}, {}, {}, {}, {}, {}
local groups = {}
for i, group in ipairs(ARGS.groups) do
  groups[i] = { app = group[1], queue = group[2], listed = {}, unlisted = {}, due = {}, not_due = {} }
end

local function add(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end

-- Most writes of a batch keep their records equally long, so each expiry time is encoded once.
local headers, scores = { [NONE] = struct.pack('<d', 0) }, {}
local function header_for(keep)
  if not headers[keep] then
    headers[keep], scores[keep] = struct.pack('<d', NOW + keep), string.format('%.0f', NOW + keep)
  end
  return headers[keep]
end

local at = 1
for i = 1, count do
  local name, new, old = ARGV[2 + i], ARGV[2 + count + i], stored[i]
  local expected, keep, due, group, notifies
  expected, keep, due, group, notifies, at = struct.unpack(ENTRY, ARGV[2], at)
  local expires_at, version = nil, NONE
  if old then
    expires_at, version = struct.unpack('<dd', old)
    if expires_at > 0 and expires_at <= NOW then version = NONE end
  end

  if version ~= expected then
    add(conflicts, name, version ~= NONE and old)
  else
    group = groups[group]
    local is_saved = new ~= ''
    local was_listed, is_listed = expires_at == 0, is_saved and keep == NONE
    if is_saved then add(saved, name, header_for(keep) .. new) else add(deleted, name) end
    if is_saved and not is_listed then
      add(expiring, scores[keep], name)
    elseif old and not was_listed then
      add(not_expiring, name)
    end
    if is_listed and not was_listed then add(group.listed, '0', name) end
    if was_listed and not is_listed then add(group.unlisted, name) end
    if is_listed and due < math.huge then
      add(group.due, due, name)
    elseif was_listed then
      add(group.not_due, name)
    end
    if notifies == 1 then add(notified, name) end
  end
end

local function apply(command, key, arguments)
  if #arguments > 0 then call(command, key, unpack(arguments)) end
end

apply('HSET', RECORDS, saved)
apply('HDEL', RECORDS, deleted)
apply('ZADD', RECORD_EXPIRY, expiring)
apply('ZREM', RECORD_EXPIRY, not_expiring)
for _, group in ipairs(groups) do
  apply('ZADD', queue_index(group.queue), group.listed)
  apply('ZREM', queue_index(group.queue), group.unlisted)
  apply('ZADD', due_index(group.app), group.due)
  apply('ZREM', due_index(group.app), group.not_due)
end

-- A conflict may show the caller its own earlier write, which the disk or a replica has not
-- confirmed. WAIT and WAITAOF cover only what came before this connection's last write, so write.
if #conflicts > 0 and #saved == 0 then
  call('SET', RECORDS .. ':flush', '')
  call('DEL', RECORDS .. ':flush')
end

-- Errors are ignored: a user who may not publish relies on polling.
if #notified > 0 then
  redis.pcall('PUBLISH', RECORDS .. ':changes:' .. ARGS.database, table.concat(notified, '\0'))
end
return conflicts
