#!lua flags=allow-oom
-- Say how much of its inbox a process has applied, and wake the writers that wait for it.
-- KEYS: the holders, then the writers' wake-up streams. ARGV: the process, its holder, the position, then for each
-- writer its acknowledgements.
-- include _notify.lua
local stored = redis.call('HGET', KEYS[1], ARGV[2])
local record = stored and cmsgpack.unpack(stored)
local reader = record and record[2][ARGV[1]]
if reader and reader[2] < tonumber(ARGV[3]) then
  reader[2] = tonumber(ARGV[3])
  redis.call('HSET', KEYS[1], ARGV[2], cmsgpack.pack(record))
end
for i = 2, #KEYS do notify(KEYS[i], 'a', ARGV[2 + i]) end
return 1
