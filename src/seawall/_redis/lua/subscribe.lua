#!lua flags=allow-oom
-- Have every name with a prefix broadcast, until the epoch ends. KEYS: the home keys. ARGV: the prefix.
-- include _state.lua
local fields = redis.call('HMGET', state, 'epoch', 'prefixes')
if not fields[1] then return no_epoch() end
local prefixes = fields[2] and cmsgpack.unpack(fields[2]) or {}
for _, prefix in ipairs(prefixes) do
  if prefix == ARGV[1] then return fields[1] end
end
prefixes[#prefixes + 1] = ARGV[1]
redis.call('HSET', state, 'prefixes', cmsgpack.pack(prefixes))
return fields[1]
