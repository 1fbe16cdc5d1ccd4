#!lua flags=allow-oom
-- Give up a fill lease, leaving a pass mark if asked to. Returns the processes that wait, or nil if it is gone.
-- KEYS: the name. ARGV: variant, token, the mark's life in ms or 0.
-- include _clock.lua
local key, variant = KEYS[1], ARGV[1]
local fields = redis.call('HMGET', key, 'l' .. variant, 'w' .. variant)
if string.match(fields[1] or '', ' (.+)$') ~= ARGV[2] then return false end
redis.call('HDEL', key, 'l' .. variant, 'w' .. variant)
if ARGV[3] ~= '0' then redis.call('HSET', key, 'l' .. variant, whole(now_ms() + ARGV[3]) .. ' pass') end
return fields[2] or ''
