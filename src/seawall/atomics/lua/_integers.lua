-- Lua's numbers hold 53 bits, so a 64-bit integer is two of them: its high and its low 32 bits.
-- `change` is the amount and the bound that it moves towards. Returns the sum, or nil if that is past the bound.
local function plus(value, change)
  local high, low, bound_high, bound_low = struct.unpack('>dddd', change)
  local falls, old_high, old_low = high < 0, struct.unpack('>dd', value)
  high, low = high + old_high, low + old_low
  if low >= 2 ^ 32 then high, low = high + 1, low - 2 ^ 32 end
  local excess = (high - bound_high) * 2 ^ 32 + (low - bound_low) -- inexact when large, but never in its sign
  if (falls and excess < 0) or (not falls and excess > 0) then return nil end
  return struct.pack('>dd', high, low)
end
