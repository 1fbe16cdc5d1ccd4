-- Give each name the next position as its mark, and return that position.
local function mark(names, now)
  local fields = redis.call('HMGET', state, 'position', 'marks', 'marks began', 'marks from', 'floor')
  local generation, since = tonumber(fields[2]), fields[1] - fields[4]
  local position = whole(fields[1] + math.max(#names, 1))
  -- Forget the older generation once the newer is old or large enough to answer for any load that is still running.
  if since >= 400000 or (since >= 10000 and now - fields[3] >= GENERATION) then
    generation = generation + 1
    start_generation(marks_of(generation))
    local floor = whole(math.max(fields[4], fields[5]))
    redis.call('HSET', state, 'marks', generation, 'marks began', whole(now), 'marks from', fields[1], 'floor', floor)
  end
  local update = {}
  for _, name in ipairs(names) do
    if name == '\0' then
      redis.call('HSET', state, 'floor', position)
    elseif string.sub(name, 1, 2) ~= '\0\0' then
      update[#update + 1] = name
      update[#update + 1] = position
    end
  end
  if #update > 0 then redis.call('HSET', marks_of(generation), unpack(update)) end
  redis.call('HSET', state, 'position', position)
  return position
end
