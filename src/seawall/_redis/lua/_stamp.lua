-- Eight bytes. The clock is mixed in: a script that is sent again must not bring back a stamp that was deleted since.
local function new_stamp(random, time)
  local high, low = struct.unpack('>I4I4', random)
  return struct.pack('>I4I4', high, (low + time[1] % 4000 * 1000000 + time[2]) % 4294967296)
end
