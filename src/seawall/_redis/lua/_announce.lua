-- Log an event, and return its ticket. The first three arguments are what `current` gave.
-- ARGV: writer, topic, packed names, their count, log length.
local function announce(epoch, position, settled, now)
  local writer, topic = ARGV[1], ARGV[2]
  -- Positions count names, so a reader sees a gap, and the log's size is bounded whatever the size of its events.
  position = position + ARGV[4]
  redis.call('HSET', state, 'position', whole(position))
  redis.call('XADD', log, 'MINID', '~', whole(position - ARGV[5]), whole(position) .. '-0',
    't', whole(now), 'w', writer, 'n', ARGV[3])

  local others = redis.call('ZCARD', readers) - (redis.call('ZSCORE', readers, writer) and 2 or 1)
  local awaited = topic ~= '' and others > 0
  if awaited then
    redis.call('ZADD', writers, whole(position), writer .. topic)
    confirm(epoch, now)
  end
  return {epoch, position, awaited and 1 or 0, math.min(math.max(settled - now, 0), 1000)}
end
