#!lua flags=allow-oom
-- Acknowledge a position, renew the reader lease, and return the events that come after.
-- KEYS: the five shared keys. ARGV: reader, its epoch, its position, lease in ms or 0, most events.
-- include _clock.lua
-- include _notify.lua
-- include _readers.lua
local epoch, head = current()
if not epoch then return redis.error_reply('NOEPOCH the namespace has no state') end
local reader, position, lease = ARGV[1], ARGV[3], tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if lease > 0 then
  if not is_leased(reader, now) then
    -- It will trust nothing before it has caught up to the head, so no writer need wait for it until then.
    redis.call('ZADD', readers, whole(head), reader)
    -- Where nobody writes, nothing else would clear dead readers away.
    for _, other in ipairs(redis.call('ZRANDMEMBER', readers, 4)) do
      if other ~= epoch and other ~= reader and not is_leased(other, now) then dismiss(other) end
    end
  end
  redis.call('HSET', state, 'r:' .. reader, whole(now + lease))
end

local events = {}
if ARGV[2] == epoch then
  redis.call('ZADD', readers, 'XX', 'GT', position, reader)
  if tonumber(position) < head then events = redis.call('XRANGE', log, '(' .. position .. '-0', '+', 'COUNT', ARGV[5]) end
end
confirm(epoch, now)
return {epoch, head, time[1] * 1000000 + time[2], events, redis.call('HGET', state, 'switches')}
