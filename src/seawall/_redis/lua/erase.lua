#!lua flags=allow-oom
-- Delete one name. KEYS: its key. ARGV: the replica lag in ms.
-- include _clock.lua
-- include _erase.lua
erase(KEYS[1], tonumber(ARGV[1]))
return 1
