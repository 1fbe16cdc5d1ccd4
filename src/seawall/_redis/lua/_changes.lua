-- The changes that are open on a name stand in the state's field 'o:NAME', each as "TOKEN=DEADLINE ".
local function set_changes(name, changes)
  if changes == '' then redis.call('HDEL', state, 'o:' .. name) else redis.call('HSET', state, 'o:' .. name, changes) end
end

local function is_any_open(changes, now)
  for deadline in string.gmatch(changes, '=(%d+)') do
    if tonumber(deadline) > now then return true end
  end
  return false
end

-- Close the changes that have run out on these names. That is a mark, as their writers may have committed.
local function run_out(names, now)
  for _, name in ipairs(names) do set_changes(name, '') end
  return mark(names, now)
end
