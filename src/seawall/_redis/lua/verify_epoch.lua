#!lua flags=allow-oom
-- Record the primaries, and start a new epoch if a delete or a reader may have been lost. Returns the epoch, or
-- 0 if the roster is no longer the one that the verdict was reached on.
-- KEYS: the five shared keys. ARGV: that roster, the new one, the verdict, a random epoch, the reader lease in ms.
-- include _clock.lua
-- include _notify.lua
-- include _readers.lua
for i, expected in ipairs({'hash', 'stream', 'zset', 'zset', 'hash'}) do
  local actual = redis.call('TYPE', KEYS[i]).ok
  if actual ~= 'none' and actual ~= expected then
    return redis.error_reply('WRONGTYPE ' .. KEYS[i] .. ' is not from Seawall. Delete it, or use another namespace')
  end
end
if (redis.call('HGET', state, 'roster') or '') ~= ARGV[1] then return 0 end

local epoch, now = current(), now_ms()
if not epoch or ARGV[3] == 'lost' then
  epoch = ARGV[4]
  for _, field in ipairs(redis.call('HKEYS', state)) do
    if string.sub(field, 1, 2) == 'r:' then redis.call('HDEL', state, field) end
  end
  -- Every entry needs the stamp of its function, so this voids them all.
  redis.call('UNLINK', log, readers, writers, functions)
  redis.call('ZADD', readers, '+inf', epoch)
  -- Far past any position of an earlier epoch, so that its readers see a gap rather than their next event.
  redis.call('HSET', state, 'epoch', epoch, 'position', whole(now * 1000), 'settled', whole(now + ARGV[5]))
elseif ARGV[3] == 'handed over' then
  -- The deadlines were written by another machine's clock.
  redis.call('HSET', state, 'settled', whole(now + ARGV[5]))
end
redis.call('HSET', state, 'roster', ARGV[2])
return epoch
