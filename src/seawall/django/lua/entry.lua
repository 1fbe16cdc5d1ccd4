-- Change entries of the Django backend. A get is a plain HMGET, since Lua would copy a large value.
--
-- An entry's state is its value if that is an integer; otherwise field `v` has the value.
-- Actions: 's' set, 'w' write back, 'a' add, 't' touch, 'i' incr, 'd' delete.
-- ARGV[4]: the life or 0. ARGV[5]: the integer or '', or the change. ARGV[6]: any other value.
-- Replies: 'n' if the entry is absent or, for add, present.
-- A write-back is a set that replies 'y=' if it leaves the value as it was, and its life no shorter.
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

if #KEYS == 1 then return change(KEYS, ARGV) end

-- With the log's keys too, change entries and log that in one step.
-- KEYS: the five shared keys, then the entries'. ARGV: the event, the record's field, the ticket, and four for each entry.
-- Returns the replies, and the event's ticket unless there were only refused adds and write-backs of the same.
-- include ../../tiers/lua/_clock.lua
-- include ../../tiers/lua/_ring.lua
-- include ../../tiers/lua/_readers.lua
-- include ../../tiers/lua/_announce.lua
local epoch, position, settled = current()
if not epoch then return redis.error_reply('NOEPOCH the namespace has no state') end

local replies, changed, failure, ticket = {}, false, nil, nil
for i = 1, #KEYS - 5 do
  local at = 4 + 4 * i
  -- Redis takes nothing back when a script fails, so the entries before must still be logged.
  local ok, reply = pcall(change, {KEYS[5 + i]}, {ARGV[6], ARGV[7], unpack(ARGV, at, at + 3)})
  if not ok or type(reply) == 'table' then
    failure = type(reply) == 'table' and reply or {err = reply}
    break
  end
  replies[i], changed = reply, changed or not (reply == 'y=' or (ARGV[at] == 'a' and reply == 'n'))
end
if changed then
  redis.call('HDEL', state, '') -- as above, for a call that was only replayed
  ticket = announce(epoch, position, settled, now_ms())
end
return failure or {replies, ticket}
