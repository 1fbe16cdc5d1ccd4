-- The clock is part of it: a script that is sent again must not bring back a stamp that was deleted in between.
local function new_stamp(random)
  local time = redis.call('TIME')
  return random .. struct.pack('>I4', time[1] % 4000 * 1000000 + time[2])
end
