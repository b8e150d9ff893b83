#!lua flags=no-cluster
-- Writes that only add records. A full server refuses the whole script before it starts.
--include store records write_records
