#!lua
-- Store an entry if the name's stamp still stands. Returns whether it did, and the processes that wait.
-- KEYS: the name. ARGV: variant, stamp, entry, how long to keep it in ms.
-- include _keep.lua
local key, variant = KEYS[1], ARGV[1]
local fields = redis.call('HMGET', key, 's', 'w' .. variant)
if fields[1] ~= ARGV[2] then return {0, false} end
local added = redis.call('HSET', key, 'e' .. variant, ARGV[3])
redis.call('HDEL', key, 'l' .. variant, 'w' .. variant)
keep(key, ARGV[4])

-- A name that is always in use never expires, and would collect the variants of every past deploy.
if added == 1 and redis.call('HLEN', key) > 64 then
  for _, field in ipairs(redis.call('HRANDFIELD', key, 8)) do
    if string.sub(field, 1, 1) == 'e' and field ~= 'e' .. variant then redis.call('HDEL', key, field) end
  end
end
return {1, fields[2]}
