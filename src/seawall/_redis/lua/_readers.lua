local state, log, readers, writers, functions = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]

-- The readers hold the epoch as a member too, so that losing either key shows.
local function current()
  local fields = redis.call('HMGET', state, 'epoch', 'position', 'settled')
  if fields[1] and tonumber(fields[2]) and redis.call('ZSCORE', readers, fields[1]) then
    return fields[1], tonumber(fields[2]), tonumber(fields[3]) or 0
  end
end

local function dismiss(reader)
  redis.call('ZREM', readers, reader)
  redis.call('HDEL', state, 'r:' .. reader)
end

local function is_leased(reader, now)
  return (tonumber(redis.call('HGET', state, 'r:' .. reader)) or 0) > now
end

-- Notify each writer whose event is known to all readers that still hold a lease.
local function confirm(epoch, now)
  if redis.call('EXISTS', writers) == 0 then return end
  local slowest = redis.call('ZRANGE', readers, 0, 0, 'WITHSCORES')
  while slowest[1] ~= epoch and not is_leased(slowest[1], now) do
    dismiss(slowest[1])
    slowest = redis.call('ZRANGE', readers, 0, 0, 'WITHSCORES')
  end
  local done = redis.call('ZRANGE', writers, '-inf', slowest[2], 'BYSCORE')
  for _, writer in ipairs(done) do
    notify(string.sub(state, 1, -6) .. 'inbox:' .. string.sub(writer, 1, 16), string.sub(writer, 17))
  end
  if #done > 0 then redis.call('ZREMRANGEBYRANK', writers, 0, #done - 1) end
end
