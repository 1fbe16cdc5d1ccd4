-- Delete a name. With a lag, leave a mark that says until when a replica may still show the old row. The mark
-- outlives that time, for loads that began before it and learn of the name only as they end.
local function erase(key, lag)
  if redis.call('TYPE', key).ok == 'hash' then
    local mark = redis.call('HGET', key, 'm')
    redis.call('UNLINK', key)
    if lag == 0 and mark then lag = math.max((tonumber(mark) or 0) - now_ms(), 0) end
  elseif lag == 0 or redis.call('EXISTS', key) == 1 then
    return -- absent, or not ours
  end
  if lag > 0 then
    redis.call('HSET', key, 'm', whole(now_ms() + lag))
    redis.call('PEXPIRE', key, whole(lag + 120000))
  end
end
