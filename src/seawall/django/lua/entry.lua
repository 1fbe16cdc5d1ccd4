-- Change entries of the Django backend. A get is a plain HMGET, since Lua would copy a large value.
--
-- An entry's state is its value if that is an integer; otherwise field `v` has the value.
-- Actions: 's' set, 'w' write back, 'a' add, 't' touch, 'i' incr, 'd' delete.
-- ARGV[4]: the ttl or 0. ARGV[5]: the integer or '', or the change. ARGV[6]: any other value.
-- Replies: 'n' if the entry is absent or, for add, present.
-- A write-back is a set that replies 'y=' if it leaves the value as it was, and its ttl no shorter.
-- An incr has 'y' and the sum, 'v' if the value is no integer, or decline('o') on overflow.
local function change(KEYS, ARGV)
  local FORM = 'd1'
-- include ../../atomics/lua/_record.lua
-- include ../../atomics/lua/_integers.lua
  -- A refusal leaves a record too, or a copy of the call that was held up on its way could be granted later.
  local function decline(reply)
    redis.call('HDEL', key, '') -- after any write, a full server lets the script go on
    return save(reply, state or '', ends)
  end

  if action == 'w' then
    local new_ends = after(ARGV[4])
    local is_same = state == ARGV[5] and new_ends >= ends and redis.call('HGET', key, 'v') == ARGV[6]
    return save(is_same and 'y=' or 'y', ARGV[5], new_ends, 'v', ARGV[6])
  end
  if action == 's' or (action == 'a' and not state) then return save('y', ARGV[5], after(ARGV[4]), 'v', ARGV[6]) end
  if action == 'a' or not state then return decline('n') end

  if action == 't' then return save('y', state, after(ARGV[4])) end
  if action == 'd' then return remove() end
  if state == '' then return decline('v') end
  local sum = plus(state, ARGV[5])
  return sum and save('y' .. sum, sum, ends) or decline('o')
end

-- KEYS: the entries'. ARGV: the record's field, the ticket, and for each entry its action and three arguments.
-- Returns the reply, or for several entries a list of them.
local replies = {}
for i, key in ipairs(KEYS) do
  local at = 4 * i - 1
  local reply = change({key}, {ARGV[1], ARGV[2], unpack(ARGV, at, at + 3)})
  if type(reply) ~= 'string' then return reply end -- an error
  if not (reply == 'y=' or (ARGV[at] == 'a' and reply == 'n')) then invalidate() end
  replies[i] = reply
end
return #KEYS == 1 and replies[1] or replies
