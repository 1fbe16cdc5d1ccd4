#!lua
-- Take a name's stamp, making it if it is missing. Returns it, and how long its lag mark has left, if it has one.
-- KEYS: the name. ARGV: random bytes, how long to keep the key in ms.
-- include _clock.lua
-- include _keep.lua
-- include _stamp.lua
local key = KEYS[1]
local fields = redis.call('HMGET', key, 's', 'm')
local stamp = fields[1] or new_stamp(ARGV[1])
if not fields[1] then redis.call('HSET', key, 's', stamp) end
keep(key, ARGV[2])
return {stamp, tonumber(fields[2]) and fields[2] - now_ms() or false}
