#!lua flags=no-cluster,allow-oom
-- Writes that change existing records. Workers need them to drain a full server.
--include store records write_records
