#!lua flags=allow-oom
-- Replace the switches, unless another process has done so first. KEYS: the state. ARGV: the old ones, the new.
local stored = redis.call('HGET', KEYS[1], 'switches') or ''
if stored == ARGV[1] then redis.call('HSET', KEYS[1], 'switches', ARGV[2]) end
return (stored == ARGV[1] or stored == ARGV[2]) and 1 or 0
