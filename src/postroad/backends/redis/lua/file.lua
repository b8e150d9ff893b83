#!lua flags=no-cluster,allow-oom
-- Moves messages from the ready streams to their tenants. One that another worker has filed or
-- claimed since it was read is left as it is.
--include queue turns

local queue, has_filed = open_queue(ARGS.queue), false
for _, filing in ipairs(ARGS.filings) do
  local part, id, tenant = unpack(filing)
  local message = find(queue[part], id)
  if message and not is_held(queue[part], id) then
    file(queue, message, tenant)
    call('XDEL', queue[part], id)
    has_filed = true
  end
end
if has_filed then notify(queue) end
