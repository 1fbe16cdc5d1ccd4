#!lua
-- Take one stamp. KEYS: its name. ARGV: random bytes, how long to keep the key in ms.
-- include _clock.lua
-- include _keep.lua
-- include _stamp.lua
-- include _take_stamp.lua
return {take_stamp(KEYS[1], ARGV[2], ARGV[1], redis.call('TIME'))}
