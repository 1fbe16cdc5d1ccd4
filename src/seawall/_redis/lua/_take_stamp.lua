-- Take a name's stamp, or make one, and keep its key for `ms`. Also returns how long a lag mark has left.
local function take_stamp(key, ms, random, time)
  local fields = redis.call('HMGET', key, 's', 'm')
  local stamp = fields[1] or new_stamp(random, time)
  if not fields[1] then redis.call('HSET', key, 's', stamp) end
  keep(key, ms)
  return stamp, tonumber(fields[2]) and fields[2] - now_ms(time) or false
end
