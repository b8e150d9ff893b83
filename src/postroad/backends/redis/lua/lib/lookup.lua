-- Picks messages by `ARGS.lookup`, so that a search does not send all the others to the client.

local wanted_ids = {}
for _, id in ipairs(ARGS.lookup and ARGS.lookup.ids or {}) do wanted_ids[id] = true end

local function is_wanted(meta)
  if not ARGS.lookup then return true end
  local is_json, fields = pcall(cjson.decode, meta)
  -- Only the client can tell the id of an entry that another program wrote.
  if not is_json or type(fields) ~= 'table' then return true end
  return wanted_ids[fields[1]] or (fields[3] ~= cjson.null and fields[3] == ARGS.lookup.key)
end
