#!lua flags=allow-oom
-- Take or keep the turn at a purge, and record how far it has got. Returns the SCAN cursor, which is 'done' after the
-- last key, and the purge's age in ms. Returns nothing while another process has the turn.
-- KEYS: the purge's record. ARGV: the process, the length of a turn in ms, the record's life in ms, a new cursor or ''.
-- include _clock.lua
local key, now = KEYS[1], now_ms()
local fields = redis.call('HMGET', key, 'process', 'until', 'cursor', 'began')
if fields[1] and fields[1] ~= ARGV[1] and tonumber(fields[2]) > now then return false end
local cursor, began = ARGV[4] ~= '' and ARGV[4] or fields[3] or '0', fields[4] or whole(now)
redis.call('HSET', key, 'process', ARGV[1], 'until', whole(now + ARGV[2]), 'cursor', cursor, 'began', began)
redis.call('PEXPIRE', key, ARGV[3])
return {cursor, now - began}
