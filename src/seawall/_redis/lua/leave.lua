#!lua flags=allow-oom
-- Hand a reader lease back. KEYS: the holders, the inbox. ARGV: the process, its holder.
if ARGV[1] == ARGV[2] then
  redis.call('UNLINK', KEYS[2])
  return redis.call('HDEL', KEYS[1], ARGV[2])
end
-- A host's record stays, since its next worker can use what the host holds.
local stored = redis.call('HGET', KEYS[1], ARGV[2])
local record = stored and cmsgpack.unpack(stored)
if not (record and record[2][ARGV[1]]) then return 0 end
-- include _clock.lua
record[2][ARGV[1]][1] = now_ms()
return redis.call('HSET', KEYS[1], ARGV[2], cmsgpack.pack(record))
