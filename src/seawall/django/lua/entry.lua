-- An entry of the Django backend. Its state is its value if that is an integer; otherwise field `v` has the value.
-- Actions: 's' set, 'a' add, 't' touch, 'i' incr, 'd' delete. A get is a plain HMGET, since Lua would copy a large value.
-- ARGV[4]: the life or 0. ARGV[5]: the integer or '', or the change. ARGV[6]: any other value.
-- Replies: 'n' if the entry is absent or, for add, present.
-- An incr has 'y' and the sum, 'v' if the value is no integer, or 'o' on overflow.
local FORM = 'd1'
-- include ../../atomics/lua/_record.lua
-- include ../../atomics/lua/_integers.lua
if action == 's' or (action == 'a' and not state) then return save('y', ARGV[5], after(ARGV[4]), 'v', ARGV[6]) end
if action == 'a' or not state then return 'n' end

if action == 't' then return save('y', state, after(ARGV[4])) end
if action == 'd' then return remove() end
if state == '' then return 'v' end
local sum = plus(state, ARGV[5])
return sum and save('y' .. sum, sum, ends) or 'o'
