#!lua flags=no-cluster
-- An ordinary send. A full server refuses the whole script before it starts.
--include queue catalog send
