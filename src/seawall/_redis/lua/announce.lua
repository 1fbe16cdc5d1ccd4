#!lua flags=allow-oom
-- Log names and delete them.
-- KEYS: the five shared keys, then the names' keys.
-- ARGV: writer, topic, packed names, their count, log length, lag, then the functions to void (':' for all).
-- include _clock.lua
-- include _notify.lua
-- include _readers.lua
-- include _announce.lua
-- include _erase.lua
local epoch, position, settled = current()
if not epoch then return redis.error_reply('NOEPOCH the namespace has no state') end
local lag, now = tonumber(ARGV[6]), now_ms()
local ticket = announce(epoch, position, settled, now)
ticket[5] = redis.call('HGET', functions, 'hiding')

for i = 6, #KEYS do erase(KEYS[i], lag) end
for i = 7, #ARGV do
  if ARGV[i] == ':' then redis.call('UNLINK', functions) else redis.call('HDEL', functions, 's' .. ARGV[i]) end
  if lag > 0 then redis.call('HSET', functions, 'm' .. ARGV[i], whole(now + lag)) end
end
return ticket
