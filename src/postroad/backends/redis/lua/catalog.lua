#!lua flags=no-cluster,no-writes
-- Returns the specs of all queues and of all events, and the names of all topics.
--include queue catalog

return {call('HVALS', QUEUES), call('HVALS', EVENTS), call('SMEMBERS', TOPICS)}
