#!lua flags=allow-oom
-- Wake the processes that wait for a fill. KEYS: their wake-up streams. ARGV: the entry's key.
-- include _notify.lua
for _, stream in ipairs(KEYS) do notify(stream, 'f', ARGV[1]) end
return 1
