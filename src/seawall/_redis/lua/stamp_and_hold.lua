#!lua
-- Stamp and hold: on one primary, all that comes before a load or its fill is one script.
-- KEYS: six home keys, the names to take a stamp of, then the name to claim, if there is one.
-- ARGV: how long to keep the stamps in ms; the three of `claim`, which may be empty; then those of `hold`.
-- Returns the reply of `hold`, with these stamps after its own.
-- include _clock.lua
-- include _keep.lua
-- include _stamp.lua
-- include _take_stamp.lua
-- include _claim.lua
-- include _state.lua
-- include _mark.lua
-- include _changes.lua
-- include _hold.lua
local random, time, stamps, lag = ARGV[7], redis.call('TIME'), {}, false
local claimed = ARGV[2] ~= '' and claim(KEYS[#KEYS], 2, random, time)
for i = 1, #KEYS - (claimed and 7 or 6) do
  local left
  stamps[i], left = take_stamp(KEYS[6 + i], ARGV[1], random, time)
  if left then lag = math.max(lag or left, left) end
end
-- After a write, even one that changes nothing, a full server lets the script go on, and a replica has refused it.
if not claimed or claimed[1] ~= 'won' then redis.call('HDEL', state, '') end

local reply = hold(5, time, claimed)
if reply.err then return reply end
for i = 1, #stamps do table.insert(reply[6], stamps[i]) end
if lag then reply[7] = math.max(reply[7] or lag, lag) end
return reply
