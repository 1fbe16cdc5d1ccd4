-- Let a key live at least this much longer. PEXPIRE GT would not do: it skips a key that has no expiry yet.
local function keep(key, ms)
  if redis.call('PTTL', key) < tonumber(ms) then redis.call('PEXPIRE', key, ms) end
end
