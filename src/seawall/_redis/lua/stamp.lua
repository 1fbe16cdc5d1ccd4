#!lua
-- Take a stamp, making it if it is missing. Returns it, and how long the name's lag mark has left, if it has one.
-- KEYS: the hash. ARGV: the fields' suffix, random bytes, how long to keep the key in ms or 0 for a function.
-- include _stamp.lua
local key = KEYS[1]
local fields = redis.call('HMGET', key, 's' .. ARGV[1], 'm' .. ARGV[1], 'm:')
local stamp = fields[1] or new_stamp(ARGV[2])
if not fields[1] then
  redis.call('HSET', key, 's' .. ARGV[1], stamp)
  -- The prefix of hidden names: see HIDING in names.py.
  if string.sub(ARGV[1], 1, 2) == ':\1' then
    redis.call('HSET', key, 'hiding', (redis.call('HGET', key, 'hiding') or '') .. ARGV[1])
  end
end
if ARGV[3] ~= '0' and redis.call('PTTL', key) < tonumber(ARGV[3]) then redis.call('PEXPIRE', key, ARGV[3]) end
if not (fields[2] or fields[3]) then return {stamp, false} end
-- include _clock.lua
return {stamp, math.max(tonumber(fields[2]) or 0, tonumber(fields[3]) or 0) - now_ms()}
