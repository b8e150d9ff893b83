#!lua flags=no-cluster,allow-oom
-- A handler's send to a full server. It may go a little past maxmemory.
--include memory headroom queue catalog send
