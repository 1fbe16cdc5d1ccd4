#!lua
-- Ask to load a variant. KEYS: the name. ARGV: random bytes, then those of `claim`.
-- include _clock.lua
-- include _keep.lua
-- include _stamp.lua
-- include _claim.lua
return claim(KEYS[1], 2, ARGV[1], redis.call('TIME'))
