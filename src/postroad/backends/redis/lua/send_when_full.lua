#!lua flags=no-cluster,allow-oom
-- A handler's send to a full server. It may go a little past maxmemory.
--include headroom queue catalog send
