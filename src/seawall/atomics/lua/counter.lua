-- A counter. Lua's numbers hold 53 bits, so each integer is two of them: its high and its low 32 bits.
-- Actions: 'a' add, 's' set, 'g' get, 'r' reset. ARGV[4]: the life or 0, the amount, and the bound that it moves to.
-- Replies: 'y' or 'n', and the value.
local FORM = 'c1'
-- include _record.lua
if action == 'r' then return save('y', '', 0) end
local value = state or struct.pack('>dd', 0, 0)
if action == 'g' then return 'y' .. value end

local life, high, low, bound_high, bound_low = struct.unpack('>ddddd', ARGV[4])
if action == 'a' then
  local falls, old_high, old_low = high < 0, struct.unpack('>dd', value)
  high, low = high + old_high, low + old_low
  if low >= 2 ^ 32 then high, low = high + 1, low - 2 ^ 32 end
  local excess = (high - bound_high) * 2 ^ 32 + (low - bound_low) -- inexact when large, but never in its sign
  if (falls and excess < 0) or (not falls and excess > 0) then return refuse('n' .. value) end
end
value = struct.pack('>dd', high, low)
return save('y' .. value, value, state and ends or after(life))
