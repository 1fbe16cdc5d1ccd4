#!lua flags=allow-oom
-- Log names and delete them.
-- KEYS: the five shared keys, then the names' keys.
-- ARGV: writer, bell, packed names, their count, log length, lag, then the functions to void (':' for all).
-- include _clock.lua
-- include _ring.lua
-- include _readers.lua
-- include _erase.lua
local epoch, position, settled = current()
if not epoch then return redis.error_reply('NOEPOCH the namespace has no state') end
local writer, bell, lag, now = ARGV[1], ARGV[2], tonumber(ARGV[6]), now_ms()

-- Positions count names, so a reader sees a gap, and the log's size is bounded whatever the size of its events.
position = position + ARGV[4]
redis.call('HSET', state, 'position', whole(position))
redis.call('XADD', log, 'MINID', '~', whole(position - ARGV[5]), whole(position) .. '-0',
  't', whole(now), 'w', writer, 'n', ARGV[3])

for i = 6, #KEYS do erase(KEYS[i], lag) end
for i = 7, #ARGV do
  if ARGV[i] == ':' then redis.call('UNLINK', functions) else redis.call('HDEL', functions, 's' .. ARGV[i]) end
  if lag > 0 then redis.call('HSET', functions, 'm' .. ARGV[i], whole(now + lag)) end
end

local others = redis.call('ZCARD', readers) - (redis.call('ZSCORE', readers, writer) and 2 or 1)
local awaited = bell ~= '' and others > 0
if awaited then
  redis.call('ZADD', writers, whole(position), writer .. bell)
  confirm(epoch, now)
end
return {epoch, position, awaited and 1 or 0, math.min(math.max(settled - now, 0), 1000)}
