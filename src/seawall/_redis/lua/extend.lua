#!lua flags=allow-oom
-- Renew a fill lease that is still ours. KEYS: the name. ARGV: variant, token, lease in ms.
-- include _clock.lua
-- include _keep.lua
local key, field = KEYS[1], 'l' .. ARGV[1]
local rest, token = string.match(redis.call('HGET', key, field) or '', '^%d+(/%d+ (.+))$')
if token ~= ARGV[2] then return 0 end
redis.call('HSET', key, field, whole(now_ms() + ARGV[3]) .. rest)
keep(key, 10000)
return 1
