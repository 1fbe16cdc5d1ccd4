-- Goes in front of each of Seawall's scripts during exploration. It takes real time and chance away from them:
-- the clock is the scheduler's, and keys go only when the schedule evicts them.
local server = redis
local function steadied(call)
  return function(command, ...)
    local arguments = {...}
    if command == 'TIME' then return server.call('HMGET', 'stage', 'seconds', 'micros') end
    if command == 'PEXPIRE' then return 1 end
    if command == 'SET' then return call('SET', arguments[1], arguments[2]) end
    if command == 'HRANDFIELD' and arguments[3] then return call('HGETALL', arguments[1]) end
    if command == 'ZRANDMEMBER' then return call('ZRANGE', arguments[1], 0, arguments[2] - 1) end
    if command == 'XADD' then
      server.call('HSET', 'stage', 'appended', 1)
      for i, argument in ipairs(arguments) do
        if argument == '*' then arguments[i] = server.call('HGET', 'stage', 'id') end
      end
    end
    return call(command, unpack(arguments))
  end
end
local redis = setmetatable({call = steadied(server.call), pcall = steadied(server.pcall)}, {__index = server})
