#!lua flags=allow-oom
-- Close a change, which marks its names. Returns the position, and 1 if the change was still open on all of them.
-- KEYS: the home keys. ARGV: the change's token, then its names.
-- include _clock.lua
-- include _state.lua
-- include _mark.lua
-- include _changes.lua
local epoch, names, was_open = redis.call('HGET', state, 'epoch'), {unpack(ARGV, 2)}, 1
if not epoch then return no_epoch() end
for _, name in ipairs(names) do
  local others, found = string.gsub(redis.call('HGET', state, 'o:' .. name) or '', ARGV[1] .. '=%d+ ', '')
  if found == 0 then was_open = 0 else set_changes(name, others) end
end
return {epoch, mark(names, now_ms()), was_open}
