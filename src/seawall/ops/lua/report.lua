#!lua flags=allow-oom
-- Add one process's report to the fleet's. A report that comes again, under the same number, adds nothing.
-- KEYS: totals, processes, when each was last heard of, then one list for each event.
-- ARGV: the process, the report's number, the time, its description or '' if it has ended, the events, then pairs of
-- a counter and its growth. Returns whether the process has reported before.
local totals, processes, heard = KEYS[1], KEYS[2], KEYS[3]
local id, number, now = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local week, minutes = 7 * 86400, 300

local last = tonumber(redis.call('HGET', processes, 'n' .. id))
if number > (last or 0) then
  redis.call('HSET', processes, 'n' .. id, number)
  for i = 4, #KEYS do
    redis.call('LPUSH', KEYS[i], ARGV[i + 1])
    redis.call('LTRIM', KEYS[i], 0, 49)
    redis.call('EXPIRE', KEYS[i], week)
  end
  for i = #KEYS + 2, #ARGV, 2 do redis.call('HINCRBYFLOAT', totals, ARGV[i], ARGV[i + 1]) end
end
if ARGV[4] == '' then redis.call('HDEL', processes, 'd' .. id) else redis.call('HSET', processes, 'd' .. id, ARGV[4]) end
redis.call('ZADD', heard, ARGV[3], id)

for _, gone in ipairs(redis.call('ZRANGE', heard, '-inf', now - minutes, 'BYSCORE', 'LIMIT', 0, 10)) do
  redis.call('ZREM', heard, gone)
  redis.call('HDEL', processes, 'd' .. gone, 'n' .. gone)
end
redis.call('EXPIRE', totals, week)
redis.call('EXPIRE', processes, minutes)
redis.call('EXPIRE', heard, minutes)
return last and 1 or 0
