#!lua flags=no-cluster,allow-oom
-- Writes that only add records to a full server. They may go a little past maxmemory.
--include memory headroom store records write_records
