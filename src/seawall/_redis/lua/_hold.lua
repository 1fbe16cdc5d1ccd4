-- List a holder for names, say which were marked after a position, and take the stamps of functions.
-- ARGV from `first`: the holder or '', that position, random bytes, how many names are functions to take a stamp of,
-- then the names.
-- Returns the epoch; the position; the floor of the marks; the broadcast's head; any pairs of a name's number and its
-- mark, which is -1 while a change is open; the stamps; how long any lag marks have left; and `claimed`.
local function hold(first, time, claimed)
  local holder, since, random = ARGV[first], tonumber(ARGV[first + 1]), ARGV[first + 2]
  local now, names = now_ms(time), {unpack(ARGV, first + 4)}
  local asked = {'epoch', 'position', 'floor', 'directory', 'directory began', 'broadcast', unpack(names)}
  for i = 7, #asked do asked[i] = 'o:' .. asked[i] end
  local fields = redis.call('HMGET', state, unpack(asked))
  if not fields[1] then return no_epoch() end
  local position, floor, generation = fields[2], fields[3], tonumber(fields[4])

  local marked, ended = {}, {}
  for i = 1, #names do
    if fields[6 + i] and is_any_open(fields[6 + i], now) then
      marked[#marked + 1] = {i, -1}
    elseif fields[6 + i] then
      ended[#ended + 1] = names[i]
    end
  end
  if #ended > 0 then
    position = run_out(ended, now)
    floor = redis.call('HGET', state, 'floor')
  end

  if since < tonumber(position) then
    local one = redis.call('HMGET', marks_of(0), INTACT, unpack(names))
    local other = redis.call('HMGET', marks_of(1), INTACT, unpack(names))
    if not (one[1] and other[1]) then -- they may forget, as long as they then answer "changed"
      start_generation(marks_of(0))
      start_generation(marks_of(1))
      floor = position
      redis.call('HSET', state, 'floor', floor)
    end
    for i = 1, #names do
      local at = math.max(tonumber(one[i + 1]) or 0, tonumber(other[i + 1]) or 0)
      if at > since then marked[#marked + 1] = {i, at} end
    end
  end

  if holder ~= '' then
    if now - fields[5] >= GENERATION then
      generation = generation + 1
      start_generation(directory_of(generation))
      redis.call('HSET', state, 'directory', generation, 'directory began', whole(now))
      -- Changes whose writers died, on names that nobody has asked for since.
      local all = redis.call('HGETALL', state)
      for i = 1, #all, 2 do
        if string.sub(all[i], 1, 2) == 'o:' and not is_any_open(all[i + 1], now) then
          run_out({string.sub(all[i], 3)}, now)
        end
      end
    end
    local directory, listing, update = directory_of(generation), holder .. ' ', {}
    local lists = redis.call('HMGET', directory, INTACT, unpack(names))
    if not lists[1] then return no_epoch() end
    for i = 1, #names do
      local name, list = names[i], lists[i + 1] or ''
      if string.byte(name) ~= 0 and not string.find(list, listing, 1, true) then -- all hear of a function's name anyway
        -- A popular name has a long list, where a plain search is far quicker than a pattern.
        if string.find(list, holder, 1, true) then list = string.gsub(list, holder .. ':%d+ ', '') end
        update[#update + 1] = name
        update[#update + 1] = list .. listing
      end
    end
    if #update > 0 then redis.call('HSET', directory, unpack(update)) end
  end

  local stamps, lag = {}, false
  for i = 1, math.min(tonumber(ARGV[first + 3]), #names) do
    local field = ':' .. string.sub(names[i], 2)
    local found = redis.call('HMGET', functions, 's' .. field, 'm' .. field, 'm:')
    stamps[i] = found[1] or new_stamp(random, time)
    if not found[1] then
      redis.call('HSET', functions, 's' .. field, stamps[i])
      if string.byte(field, 2) == 1 then -- the prefix of hidden names: see HIDING in names.py
        local hiding = redis.call('HGET', state, 'hiding') or ''
        if not string.find(hiding .. '\0', names[i] .. '\0', 1, true) then
          redis.call('HSET', state, 'hiding', hiding .. names[i])
        end
      end
    end
    if found[2] or found[3] then lag = math.max(lag or -math.huge, (found[2] or 0) - now, (found[3] or 0) - now) end
  end
  return {fields[1], position, floor, fields[6], #marked > 0 and marked, stamps, lag, claimed}
end
